"""Runs a pass over the axes that vmap has added: as one larger batch, or else in a loop."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from rapt import _axes, _native
from rapt._types import Array, Named
from rapt.jax._call import Pass, primitive, result_outlines


def _with_batch(name: str, shape: tuple[int, ...], options: Named) -> tuple[int, ...] | None:
    """The shape with all of the argument's axes, if the first of them is the batch."""
    axes = len(_native.axes[name][0])
    has_batch = _axes.letters(name, axes, options)[:1] == _axes.BATCH
    return (1,) * (axes - len(shape)) + shape if has_batch else None


def _run_as_one_batch(call: Pass, arrays: Sequence[Array], count: int) -> list[Array] | None:
    """Join the one mapped axis to the batch, unless that changes the result or copies a mask."""
    options, outlines = call.options, result_outlines(call, arrays)
    batch = arrays[0].shape[1] if arrays[0].ndim == 5 else 1
    shapes = [_with_batch(n, x.shape, options) for n, x in zip(call.results, outlines, strict=True)]
    if options.get("dropout") or any(not shape or shape[0] != batch for shape in shapes):
        return None  # a result that lacks the batch is a sum over it
    joined = []
    for name, x in zip(call.inputs, arrays, strict=True):
        axes, has_rows = _native.axes[name]
        shape = _with_batch(name, x.shape[1:], options)
        is_linear = has_rows or len(axes) < 3
        if x.shape[0] == 1 and (not shape or (shape[0] == 1 and not is_linear)):
            joined.append(x[0])
        elif shape and (is_linear or (x.shape[0], shape[0]) == (count, batch)):
            whole = jnp.broadcast_to(x.reshape(x.shape[0], *shape), (count, batch, *shape[1:]))
            joined.append(whole.reshape(count * batch, *shape[1:]))
        else:
            return None
    results = primitive.bind(*joined, call=replace(call, mapped=0))
    return [x.reshape(count, *own.shape) for x, own in zip(results, outlines, strict=True)]


def run_locally(call: Pass, *arrays: Array) -> Sequence[Array]:
    """A mapped axis has size 1 in an array that lacks it, and its full size in each result."""
    if not call.mapped:
        return primitive.bind(*arrays, call=call)  # type: ignore[no-any-return]
    (count,) = jnp.broadcast_shapes(*(x.shape[:1] for x in arrays))
    inner = replace(call, mapped=call.mapped - 1)
    if inner.mapped and all(x.shape[:2] in ((1, 1), arrays[0].shape[:2]) for x in arrays):
        joined = (x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for x in arrays)
        return [x.reshape(arrays[0].shape[:2] + x.shape[1:]) for x in run_locally(inner, *joined)]
    if not inner.mapped and (results := _run_as_one_batch(call, arrays, count)):
        return results

    def one(parts: list[Array]) -> Sequence[Array]:
        own = (x[0] if part is None else part for x, part in zip(arrays, parts, strict=True))
        return run_locally(inner, *own)

    return jax.lax.map(one, [x if x.shape[0] == count else None for x in arrays])  # type: ignore[no-any-return]
