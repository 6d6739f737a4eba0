"""Sharding rules for DTensor: each rank runs its own sequences and heads.

Rapt's functions import this when they meet a DTensor. A program that calls the `rapt::` operators
itself must import it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from rapt import _axes, _buffers
from rapt._types import Named
from rapt.torch import _operators, _schema, _tangent_operators

_RESULTS = {
    _operators.attention: _operators.forward_results,
    _operators.attention_backward: _operators.backward_results,
    _tangent_operators.attention_tangent: _tangent_operators.forward_results,
    _tangent_operators.attention_backward_tangent: _operators.backward_results,
}


class _Split:
    """Which letter each axis of the mesh shards, if any. It follows q, where all can divide so."""

    def __init__(self, tensors: Named, options: Named) -> None:
        self.tensors, self.options = tensors, options
        leader = next(x for x in (tensors["q"], *tensors.values()) if isinstance(x, DTensor))
        self.mesh = leader.device_mesh
        q = self.as_dtensor(tensors["q"])
        letters = self.letters("q", q.shape)
        self.sizes = dict(zip(letters, q.shape, strict=True))
        # This rank's first sequence and head, and how many it has.
        self.parts = {letter: (0, size) for letter, size in self.sizes.items()}
        self.sharded: list[str] = []
        for axis, placement in enumerate(q.placements):
            letter = letters[placement.dim] if type(placement) is Shard else _axes.WHOLE
            if letter == _axes.HEADS and not self._heads_divide(axis):
                letter = _axes.WHOLE
            self.sharded.append(letter)
            first, count = self.parts[letter]
            step = -(-count // self.mesh.size(axis))
            skipped = min(step * self.mesh.get_local_rank(axis), count)
            self.parts[letter] = (first + skipped, min(step, count - skipped))

    def _heads_divide(self, axis: int) -> bool:
        ranks = self.mesh.size(axis)
        for earlier, letter in enumerate(self.sharded):
            ranks *= self.mesh.size(earlier) if letter == _axes.HEADS else 1
        return all(
            size % ranks == 0
            for name, x in self.tensors.items()
            for letter, size in zip(self.letters(name, x.shape), x.shape, strict=True)
            if letter == _axes.HEADS
        )

    def letters(self, name: str, shape: Sequence[int]) -> str:
        return _axes.varying(_axes.letters(name, len(shape), self.options), shape)

    def as_dtensor(self, x: Tensor, placement: Any = None) -> DTensor:
        if isinstance(x, DTensor):
            return x
        return DTensor.from_local(x, self.mesh, [placement or Replicate()] * self.mesh.ndim)

    def placements(self, letters: str, if_shared: Any) -> list[Any]:
        return [
            Replicate()
            if x == _axes.WHOLE
            else Shard(letters.index(x))
            if x in letters
            else if_shared
            for x in self.sharded
        ]

    def local(self, name: str, x: Tensor) -> Tensor:
        """A plain tensor counts as replicated, except that the ranks must agree on a seed."""
        whole = self.as_dtensor(x.detach(), Partial("max") if name == "seed" else None)
        if whole.device_mesh != self.mesh:
            raise ValueError(f"{name} is on {whole.device_mesh}, but q is on {self.mesh}")
        wanted = self.placements(self.letters(name, x.shape), Replicate())
        return whole.redistribute(placements=wanted).to_local()

    def whole(self, name: str, x: Tensor) -> Tensor:
        if name == "faults":  # each rank's own
            return x
        like = self.tensors.get(name[2:]) if name in _buffers.GRADIENTS else None
        own = _axes.letters(name, x.ndim, self.options)
        shape = (
            like.shape
            if like is not None
            else torch.Size(
                [
                    n if a == _axes.WHOLE else self.sizes.get(a, n)
                    for a, n in zip(own, x.shape, strict=True)
                ]
            )
        )
        strides, step = [0] * x.ndim, 1
        for axis in reversed(x.dim_order()):
            strides[axis], step = step, step * shape[axis]
        # Ranks that share an input each have a part of its gradient.
        placements = self.placements(
            self.letters(name, shape), Replicate() if like is None else Partial()
        )
        result = DTensor.from_local(x, self.mesh, placements, shape=shape, stride=tuple(strides))
        return result if like is None or isinstance(like, DTensor) else result.full_tensor()


def _run(operator: Any, arguments: Sequence[Any], settings: Named) -> list[Tensor]:
    named, options = _schema.named(operator, arguments, settings)
    given = named | options
    tensors = {n: x for n, x in given.items() if n in named or n in _schema.TENSORS}
    tensors = {n: x for n, x in tensors.items() if isinstance(x, Tensor)}
    split = _Split(tensors, options)
    local = given | {name: split.local(name, x) for name, x in tensors.items()}
    own = {name: local[name] for name in options}
    for name, letter in (("first_batch", _axes.BATCH), ("first_head", _axes.HEADS)):
        if "dropout" in own and letter in split.sharded:
            own[name] = own.get(name, 0) + split.parts[letter][0]
    kinds = (
        _schema.FORWARD_ARGUMENTS
        if operator is _operators.attention
        else _schema.BACKWARD_ARGUMENTS
    )
    kept = {name: settings[name] for name in ("results", "grad_dtype") if name in settings}
    keywords = _schema.to_operator(own, kinds, local["q"].device) | kept
    results = operator(*[local[name] for name in named], **keywords)
    return [split.whole(*pair) for pair in zip(_RESULTS[operator](settings), results, strict=True)]


def _rule(subclass: Any, operator: Any, types: Any, arguments: Any, settings: Any) -> Any:
    with torch.no_grad():
        return _run(operator, arguments, settings or {})


for _operator in _RESULTS:
    torch.library.register_torch_dispatch(_operator, DTensor, _rule, lib=_operators.registry)
