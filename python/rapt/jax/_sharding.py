"""Runs a pass on each device's own sequences and heads. Any other axis is gathered."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from rapt import _axes
from rapt._types import Array
from rapt.jax._call import Pass, result_outlines
from rapt.jax._mapping import run_locally

_NO_MESH = jax.sharding.AbstractMesh((), ())

Shape = tuple[int, ...]
# For each letter that is sharded, the mesh's axes that it lies over.
Split = dict[str, tuple[str, ...]]


def _letters(call: Pass, names: Sequence[str], shapes: Sequence[Shape]) -> list[str]:
    pairs = zip(names, shapes, strict=True)
    return [_axes.varying(call.letters(name, len(shape)), shape) for name, shape in pairs]


class _Layout:
    def __init__(self, call: Pass, arrays: Sequence[Array]) -> None:
        mapped = jnp.broadcast_shapes(*(x.shape[: call.mapped] for x in arrays))
        self.call, self.shapes = call, [x.shape for x in arrays]
        self.inputs = _letters(call, call.inputs, self.shapes)
        shapes = [mapped + x.shape for x in result_outlines(call, arrays)]
        self.results = _letters(call, call.results, shapes)

    def _divides(self, letter: str, parts: int) -> bool:
        pairs = zip(self.inputs, self.shapes, strict=True)
        return all(shape[own.index(letter)] % parts == 0 for own, shape in pairs if letter in own)

    def split(self, mesh: Any, specs: Sequence[PartitionSpec]) -> Split:
        """Follow the first array that has each letter, as far as all the arrays divide."""
        split: Split = {}
        for letters, spec in zip(self.inputs, specs, strict=True):
            for letter, entry in zip(letters, spec, strict=False):
                if letter == _axes.WHOLE or entry is None or split.get(letter):
                    continue
                split[letter] = ()
                for axis in entry if isinstance(entry, tuple) else (entry,):
                    parts = math.prod(mesh.shape[x] for x in (*split[letter], axis))
                    if any(axis in x for x in split.values()) or not self._divides(letter, parts):
                        break
                    split[letter] += (axis,)
        return {letter: axes for letter, axes in split.items() if axes}

    def specs(self, split: Split) -> list[tuple[PartitionSpec, ...]]:
        """The inputs' and the results'."""
        return [
            tuple(PartitionSpec(*map(split.get, letters)) for letters in side)
            for side in (self.inputs, self.results)
        ]

    def rule(self) -> str:
        """For XLA's propagation of shardings. Each whole axis has a name of its own."""
        sides = [
            ", ".join(
                " ".join(
                    f"{side}{n}_{axis}" if letter == _axes.WHOLE else f"f{letter}"
                    for axis, letter in enumerate(letters)
                )
                for n, letters in enumerate(arrays)
            )
            for side, arrays in (("in", self.inputs), ("out", self.results))
        ]
        return " -> ".join(sides)

    def _origin(self, split: Split, q: Array) -> Array:
        """The numbers of this device's first sequence and head."""
        firsts = [
            jax.lax.axis_index(split[x]) * q.shape[self.inputs[0].index(x)] if x in split else 0
            for x in (_axes.BATCH, _axes.HEADS)
        ]
        return jnp.array(firsts, jnp.int32).reshape(*[1] * self.call.mapped, 2)

    def run_part(self, split: Split, *arrays: Array) -> tuple[Array, ...]:
        own = list(arrays)
        if "shard_origin" in self.call.inputs:
            own[self.call.inputs.index("shard_origin")] += self._origin(split, arrays[0])
        results = list(run_locally(self.call, *own))
        for n, (name, letters) in enumerate(zip(self.call.results, self.results, strict=True)):
            shared = tuple(x for letter in split if letter not in letters for x in split[letter])
            if shared and name == "faults":
                results[n] = jnp.bitwise_or.reduce(jax.lax.all_gather(results[n], shared))
            elif shared:  # the gradient of an input that these devices share
                results[n] = jax.lax.psum(results[n], shared)
        return tuple(results)


def _run_partitioned(call: Pass, *arrays: Array) -> tuple[Array, ...]:
    """For the mesh's automatic axes, on which XLA chooses the shardings while it compiles."""
    if jax.sharding.get_abstract_mesh().manual_axes:  # JAX has no partitioner inside shard_map
        return tuple(run_locally(call, *arrays))
    layout = _Layout(call, arrays)

    def partition(mesh: Any, inputs: Any, results: Any) -> Any:
        split = layout.split(mesh, [x.sharding.spec for x in inputs])
        given, made = (tuple(NamedSharding(mesh, x) for x in side) for side in layout.specs(split))

        def run_part(*own: Array) -> tuple[Array, ...]:
            with jax.sharding.use_abstract_mesh(_NO_MESH):  # the caller's may have explicit axes
                return layout.run_part(split, *own)

        return mesh, run_part, made, given

    run = custom_partitioning(lambda *own: tuple(run_locally(call, *own)))
    run.def_partition(partition, sharding_rule=layout.rule())
    return run(*arrays)  # type: ignore[no-any-return]


def run_sharded(call: Pass, *arrays: Array) -> tuple[Array, ...]:
    shardings = [jax.typeof(x).sharding for x in arrays]
    mesh = next((x.mesh for x in shardings if x.mesh.explicit_axes), None)
    if mesh is None:
        return _run_partitioned(call, *arrays)
    layout = _Layout(call, arrays)
    split = layout.split(mesh, [x.spec for x in shardings])
    given, made = layout.specs(split)
    if mesh.auto_axes:
        out_sharding = tuple(NamedSharding(mesh, x) for x in made)
        run = jax.sharding.auto_axes(partial(_run_partitioned, call), out_sharding=out_sharding)
        return tuple(run(*arrays))
    run = jax.shard_map(
        partial(layout.run_part, split),
        mesh=mesh,
        # Left empty, it means all but those that an outer vmap has taken.
        axis_names=set(mesh.explicit_axes if mesh.manual_axes else ()),
        in_specs=given,
        out_specs=made,
        check_vma=False,
    )
    return tuple(run(*map(jax.reshard, arrays, [NamedSharding(mesh, x) for x in given])))
