"""The public functions on NumPy arrays. rapt/torch/_calls.py has the same names for tensors."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rapt import _batches, _buffers, _functions, _native
from rapt._types import Array, Named


class _NumPy:
    def dtype(self, name: str) -> Any:
        if name == "bfloat16":
            import ml_dtypes  # whoever made the fp8 input has it

            return ml_dtypes.bfloat16
        return np.dtype(name)

    def empty(self, like: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.empty(shape, dtype)

    def swapped(self, like: Array, shape: tuple[int, ...], dtype: Any, axis: int) -> Array:
        stored = (*shape[:axis], shape[axis + 1], shape[axis], *shape[axis + 2 :])
        return np.empty(stored, dtype).swapaxes(axis, axis + 1)

    def strides(self, array: Array) -> tuple[int, ...]:
        return tuple(array.strides)

    def draw_seed(self, like: Array) -> int:
        return int(np.random.randint(2**63 - 1, dtype=np.int64))


library = _NumPy()


def stack(parts: Sequence[Array]) -> Array:
    return np.stack(parts)


def backward_options(options: Named) -> Named:
    return options


def forward(q: Array, k: Array, v: Array, requests: Named, options: Named) -> Named:
    buffers = _buffers.for_forward(library, q, k, v, requests, options)
    kernels = _native.run(False, q, k, v, buffers, _buffers.seeded(library, q, options))
    return {**buffers, "kernels": kernels}


def backward(q: Array, k: Array, v: Array, requests: Named, options: Named, dtype: Any) -> Named:
    buffers = _buffers.for_backward(library, q, k, v, requests, options, dtype)
    return {**buffers, "kernels": _native.run(True, q, k, v, buffers, options)}


def attention(q: Array, k: Array, v: Array, extras: tuple[str, ...], options: Named) -> Any:
    if q.ndim > 4:
        return _batches.attention(sys.modules[__name__], q, k, v, extras, options)
    names = ("out", *extras)
    results = forward(q, k, v, dict.fromkeys(names, True), options)
    return tuple(results[name] for name in names) if extras else results["out"]


def attention_with_functions(
    q: Array, k: Array, v: Array, extras: tuple[str, ...], options: Named
) -> Any:
    return attention(q, k, v, extras, _functions.expanded(q, options))


def merge(outs: Array, lses: Array, out: Array, lse: Array, dtype: Any) -> tuple[Array, Array]:
    out, lse = _buffers.for_merge(library, outs, lses, out, lse, dtype)
    _native.merge(outs, lses, out, lse)
    return out, lse


def expand(array: Array, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(array, shape)


def permute(array: Array, order: list[int]) -> Array:
    return array.transpose(order)


def in_order_of(query: Array, out: Array) -> Array:
    """NumPy reshapes an array in any order, so none is worth a copy."""
    return out


def mask_options(mask: Array) -> Named:
    _buffers.check_axes("attn_mask", mask)
    return {"mask" if mask.dtype == np.bool_ else "bias": mask}
