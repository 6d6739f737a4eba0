"""torch.vmap over the operators."""

from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rapt.torch import _operators, _tangent_operators


def _folds(tensors: tuple[Any, ...], dims: Any, inputs: int, settings: dict[str, Any]) -> bool:
    """Whether the mapped axis can join the batch: only q, k, v and a pass's own rows are given."""
    if settings.get("dropout") or "faults" in (settings.get("results") or ""):
        return False
    if any(x is not None for x in tensors[inputs:]):
        return False
    if "_mod" in (settings.get("settings") or ""):  # a function is told its sequence's number
        return False
    last = slice(inputs - 3, inputs)
    pairs = zip(tensors[last], dims[last], strict=True)
    return all(x.ndim - (dim is not None) == 4 for x, dim in pairs)


def _first(x: Tensor, dim: int | None, size: int) -> Tensor:
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


def _mapped(x: Any, dim: Any, size: int) -> Any:
    if isinstance(x, list):
        return [_first(*pair, size) for pair in zip(x, dim, strict=True)]
    return x if x is None else _first(x, dim, size)


def _attention_rule(
    operator: Any, inputs: int, info: Any, dims: Any, *tensors: Any, **settings: Any
) -> tuple[list[Tensor], list[int]]:
    size = info.batch_size
    mapped = [_mapped(x, dim, size) for x, dim in zip(tensors, dims, strict=True)]
    if _folds(tensors, dims, inputs, settings):
        joined = operator(*(x if x is None else x.flatten(0, 1) for x in mapped), **settings)
        results = [x.unflatten(0, mapped[0].shape[:2]) for x in joined]
    else:
        calls = [
            operator(*tree_map_only(Tensor, itemgetter(n), mapped), **settings) for n in range(size)
        ]
        results = [torch.stack(parts) for parts in zip(*calls, strict=True)]
    return results, [0] * len(results)


def _merge_rule(info: Any, dims: Any, outs: Tensor, lses: Tensor, **settings: Any) -> Any:
    """Rows are merged one by one, so every axis before the tokens can serve as the batch."""
    outs = _first(outs, dims[0], info.batch_size).movedim(0, 1)
    lses = _first(lses, dims[1], info.batch_size).movedim(0, 1)
    results = _operators.merge(outs.flatten(1, -4), lses.flatten(1, -3), **settings)
    return tuple(x.unflatten(0, outs.shape[1:-3]) for x in results), (0, 0)


def register() -> None:
    backward_inputs = len(_operators.BACKWARD_INPUTS) + 3
    for operator, inputs in (
        (_operators.attention, 3),
        (_operators.attention_backward, backward_inputs),
        (_tangent_operators.attention_tangent, len(_tangent_operators.FORWARD_INPUTS)),
        (_tangent_operators.attention_backward_tangent, len(_tangent_operators.BACKWARD_INPUTS)),
    ):
        rule = partial(_attention_rule, operator, inputs)
        torch.library.register_vmap(operator, rule, lib=_operators.registry)
    torch.library.register_vmap(_operators.merge, _merge_rule, lib=_operators.registry)
