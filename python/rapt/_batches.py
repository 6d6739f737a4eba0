"""Runs a call that has several batch axes, and never repeats a bias or a mask along one of them.

The kernels have one batch axis, over which a bias either varies or is shared. So where it varies
over some axes and is shared over others, only the others make the batch. The *outer* ones, over
which it varies, are taken in a loop or joined to the heads.
"""

import math
from collections.abc import Sequence
from typing import Any

from rapt import _axes, _buffers, _native
from rapt._types import Array, Named

# Joining the heads may copy q, k and v, which up to here costs more than the further calls.
_MOST_CALLS = 8
_SCORES = ("bias", "mask")
_UNTAKEN = ("q_offsets", "k_offsets", "page_table", "cache_index", "k_new")

Shape = tuple[int, ...]


def _own_axes(name: str) -> int:
    return len(_native.axes[name][0]) - 1


def _with_batch_axes(calls: Any, name: str, x: Array, batch: Shape) -> Array:
    """With an axis for each of the batch's. One that a mask is expanded along gets size 1."""
    _buffers.check_axes(name, x)
    missing = len(batch) + _own_axes(name) - x.ndim
    sizes = ((1,) * missing + tuple(x.shape))[: len(batch)]
    fits = all(size in (1, whole) for size, whole in zip(sizes, batch, strict=False))
    if missing < 0 or not fits or (name in ("k", "v") and sizes != batch):
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but q's batch axes are {batch}")
    x = x[(None,) * missing] if missing else x
    if name in _SCORES and not (getattr(x, "requires_grad", False) and x.is_leaf):
        steps = calls.library.strides(x)[: len(batch)]
        if 0 in steps:
            x = x[tuple(slice(None if step else 1) for step in steps)]
    return x


def _outer_axes(arrays: Named, batch: Shape) -> list[int]:
    for name in _SCORES:
        x = arrays.get(name)
        if x is not None and x.shape[-1] > 1 and x.shape[-2] > 1:
            varying = [axis for axis in range(len(batch)) if x.shape[axis] > 1]
            if varying and len(varying) < len([size for size in batch if size > 1]):
                return varying
    return []


def _grouped(calls: Any, x: Array, batch: Shape, groups: Sequence[list[int]], is_full: bool) -> Any:
    """With one axis for each group of batch axes. A group that it is shared over keeps size 1."""
    sizes, joined = list(x.shape), []
    for group in groups:
        if is_full or any(x.shape[axis] != 1 for axis in group):
            for axis in group:
                sizes[axis] = batch[axis]
        joined.append(math.prod([sizes[axis] for axis in group]))
    order = [axis for group in groups for axis in group] + list(range(len(batch), x.ndim))
    whole = calls.permute(calls.expand(x, tuple(sizes)), order)
    return whole.reshape(*joined, *x.shape[len(batch) :])


def _call(calls: Any, arrays: Named, extras: tuple[str, ...], options: Named) -> Sequence[Array]:
    others = {name: x for name, x in arrays.items() if name not in ("q", "k", "v")}
    results = calls.attention(arrays["q"], arrays["k"], arrays["v"], extras, options | others)
    return results if extras else [results]  # type: ignore[no-any-return]


def _in_a_loop(calls: Any, arrays: Named, extras: tuple[str, ...], options: Named) -> list[Array]:
    count, inner = arrays["q"].shape[:2]
    parts = {name: list(x) if len(x) == count else [x[0]] * count for name, x in arrays.items()}
    each = []
    for n in range(count):
        own = dict(options)
        if n and _buffers.may_drop(options):
            own["first_batch"] = (options.get("first_batch") or 0) + n * inner
        each.append(_call(calls, {name: x[n] for name, x in parts.items()}, extras, own))
    return [calls.stack(results) for results in zip(*each, strict=True)]


def _as_heads(calls: Any, arrays: Named, extras: tuple[str, ...], options: Named) -> list[Array]:
    swaps = not options.get("heads_first")
    count = arrays["q"].shape[0]
    heads = arrays["q"].shape[3 if swaps else 2]
    joined = {}
    for name, given in arrays.items():
        x = (given.swapaxes(2, 3) if swaps and name not in _SCORES else given).swapaxes(0, 1)
        if name in _SCORES and (x.shape[1] > 1 or x.shape[2] > 1):
            x = calls.expand(x, (x.shape[0], count, heads, *x.shape[3:]))
        joined[name] = x.reshape(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])
    results = _call(calls, joined, extras, options | {"heads_first": True})
    parted = [x.reshape(x.shape[0], count, heads, *x.shape[2:]).swapaxes(0, 1) for x in results]
    return [x.swapaxes(2, 3) if swaps else x for x in parted]


def _check_taken(extras: tuple[str, ...], options: Named) -> None:
    refused = [f"return_{name}" for name in extras if name != "lse"]
    refused += [name for name in _UNTAKEN if options.get(name) is not None]
    if refused or _axes.BATCH not in _axes.splittable(options):
        what = refused[0] if refused else "a function of b, and length sums,"
        raise ValueError(f"q has several batch axes, but {what} can have only one")


def attention(
    calls: Any, q: Array, k: Array, v: Array, extras: tuple[str, ...], options: Named
) -> Any:
    _check_taken(extras, options)
    batch = tuple(q.shape[:-3])
    arrays, settings = {}, {}
    for name, x in ({"q": q, "k": k, "v": v} | options).items():
        if x is not None and name in _native.axes and _native.axes[name][0][:1] in ("b", "e"):
            arrays[name] = _with_batch_axes(calls, name, x, batch)
        else:
            settings[name] = x
    outer = _outer_axes(arrays, batch) if math.prod(batch) else []
    inner = [axis for axis in range(len(batch)) if axis not in outer]
    for name in list(arrays):
        is_full = _native.axes[name][1] or not _own_axes(name)
        groups = [outer, inner] if outer else [inner]
        arrays[name] = _grouped(calls, arrays[name], batch, groups, is_full)

    plain = len(arrays) - 3 == len([name for name in _SCORES if name in arrays])
    if not outer:
        results = _call(calls, arrays, extras, settings)
    elif len(arrays["q"]) > _MOST_CALLS and plain and _axes.HEADS in _axes.splittable(options):
        results = _as_heads(calls, arrays, extras, settings)
    else:
        results = _in_a_loop(calls, arrays, extras, settings)

    order, restored = outer + inner, []
    for x in results:
        x = x.reshape(*[batch[axis] for axis in order], *x.shape[2 if outer else 1 :])
        back = [order.index(axis) for axis in range(len(batch))] + list(range(len(batch), x.ndim))
        restored.append(calls.permute(x, back))
    return tuple(restored) if extras else restored[0]
