"""Allocates the results that a call asks for, from either array library.

A request is True to allocate, an array to overwrite, or None or False to leave the result out.
The extension checks every shape afterwards, so these functions only have to get that far. Names in
`left` stay True, for the extension to allocate.
"""

import sys
from collections.abc import Container
from typing import Any, Protocol

from rapt import _native
from rapt._types import Array, Named

GRADIENTS = tuple(
    name for name, roles in _native.fields.items() if name[:2] == "d_" and roles[2] == "written"
)
FP8_ROW_VALUE_DIM = 512  # of DeepSeek's rows, which are given as bytes


class Library(Protocol):
    """What differs between PyTorch and NumPy. `swapped` stores `axis` after the next one."""

    def dtype(self, name: str) -> Any: ...
    def empty(self, like: Array, shape: tuple[int, ...], dtype: Any) -> Array: ...
    def swapped(self, like: Array, shape: tuple[int, ...], dtype: Any, axis: int) -> Array: ...
    def strides(self, array: Array) -> tuple[int, ...]: ...
    def draw_seed(self, like: Array) -> Array | int: ...


def check_axes(name: str, array: Array, allowed: tuple[int, ...] | None = None) -> None:
    if not hasattr(array, "ndim"):
        kind = type(array).__name__
        raise TypeError(f"{name} must be a PyTorch tensor or a NumPy array, not {kind}")
    if allowed and array.ndim not in allowed:
        counts = " or ".join(str(count) for count in allowed)
        raise ValueError(f"{name} has shape {tuple(array.shape)}; it must have {counts} axes")


def check_inputs(q: Array, k: Array, v: Array) -> None:
    check_axes("q", q, (3, 4))
    check_axes("k", k, (3, 4))
    check_axes("v", v, (3, 4))


def may_drop(options: Named) -> bool:
    """Whether dropout may be on. A rate in an array has no value yet while it is being compiled."""
    rate = options.get("dropout")
    if rate is None or isinstance(rate, (int, float)):
        return bool(rate)
    torch = sys.modules.get("torch")
    return (torch is not None and torch.compiler.is_compiling()) or bool(rate)


def seeded(library: Library, q: Array, options: Named) -> Named:
    """Return the options, with a seed if dropout needs one."""
    if "dropout" in options and options.get("seed") is None and may_drop(options):
        return {**options, "seed": library.draw_seed(q)}
    return options


def _rows(library: Library, like: Array, dim: int, dtype: Any, heads_first: bool) -> Array:
    """Contiguous, except that a heads-first array which is stored by token gets the same order."""
    shape = (*like.shape[:-1], dim)
    strides = library.strides(like)
    if heads_first and 0 < strides[-3] < strides[-2]:
        return library.swapped(like, shape, dtype, like.ndim - 3)
    return library.empty(like, shape, dtype)


def _out(library: Library, q: Array, v: Array, options: Named) -> Array:
    dtype = options.get("out_dtype")
    if dtype is None:
        dtype = library.dtype("bfloat16") if q.dtype.itemsize == 1 else q.dtype
    dim = FP8_ROW_VALUE_DIM if v.dtype == library.dtype("uint8") else v.shape[-1]
    return _rows(library, q, dim, dtype, bool(options.get("heads_first")))


def _row_values(library: Library, q: Array, heads_first: bool, last: tuple[int, ...]) -> Array:
    """fp32 values for each row, stored head-major."""
    shape, dtype = (*q.shape[:-1], *last), library.dtype("float32")
    if heads_first:
        return library.empty(q, shape, dtype)
    return library.swapped(q, shape, dtype, q.ndim - 3)


def _side_result(library: Library, name: str, q: Array, k: Array, options: Named) -> Array:
    heads_first = bool(options.get("heads_first"))
    if name in ("lse", "stats"):
        return _row_values(library, q, heads_first, (2,) if name == "stats" else ())
    if name == "dropout_state":
        return library.empty(q, (2,), library.dtype("int64"))

    heads, tokens = (-3, -2) if heads_first else (-2, -3)
    if name == "max_logit":
        batch = q.shape[0] if q.ndim == 4 else 1
        if options.get("q_offsets") is not None:
            check_axes("q_offsets", options["q_offsets"], (1,))
            batch = options["q_offsets"].shape[0] - 1
        return library.empty(q, (batch, q.shape[heads]), library.dtype("float32"))

    keys = k.shape[tokens]
    if options.get("page_table") is not None:
        check_axes("page_table", options["page_table"], (2,))
        keys = keys * options["page_table"].shape[1]
    shape = (*q.shape[:-3], q.shape[heads], q.shape[tokens], keys)
    return library.empty(q, shape, library.dtype("float32" if name == "probs" else "bool"))


def check_out(out: Array, out_dtype: Any) -> None:
    if out is None or out is False:
        raise ValueError("out cannot be left out: it must be True or an array")
    if out_dtype is not None and getattr(out, "dtype", out_dtype) != out_dtype:
        raise ValueError(f"out_dtype is {out_dtype}, but out has type {out.dtype}")


def _given(requests: Named) -> Named:
    return {name: x for name, x in requests.items() if x is not None and x is not False}


def for_forward(
    library: Library,
    q: Array,
    k: Array,
    v: Array,
    requests: Named,
    options: Named,
    left: Container[str] = (),
) -> Named:
    buffers = _given(requests)
    for name, request in buffers.items():
        if request is not True or name in left or name == "workspace":
            continue
        check_inputs(q, k, v)
        if name == "out":
            buffers[name] = _out(library, q, v, options)
        else:
            buffers[name] = _side_result(library, name, q, k, options)
    check_out(buffers.get("out"), options.get("out_dtype"))
    return buffers


def _gradient(library: Library, name: str, inputs: Named, dtype: Any) -> Array:
    like = inputs.get(name)
    if like is None:
        raise ValueError(f"d_{name} needs {name}")
    rows = name in ("q", "k", "v")
    check_axes(name, like, (3, 4) if rows else None)
    dtype = like.dtype if dtype is None else dtype
    if rows:
        return _rows(library, like, like.shape[-1], dtype, bool(inputs.get("heads_first")))
    return library.empty(inputs["q"], like.shape, dtype)


def for_backward(
    library: Library,
    q: Array,
    k: Array,
    v: Array,
    requests: Named,
    options: Named,
    dtype: Any,
    left: Container[str] = (),
) -> Named:
    """`requests` also holds backward's inputs, which pass through."""
    buffers = _given(requests)
    if options.get("dropout") and "dropout_state" not in buffers and options.get("seed") is None:
        raise ValueError("backward with dropout needs forward's dropout_state, or its seed")
    for name, request in buffers.items():
        if request is True and name not in left and name in GRADIENTS:
            buffers[name] = _gradient(library, name[2:], {**options, "q": q, "k": k, "v": v}, dtype)
    return buffers


def for_merge(
    library: Library, outs: Array, lses: Array, out: Array, lse: Array, out_dtype: Any
) -> tuple[Array, Array]:
    check_axes("outs", outs, (4, 5))
    check_axes("lses", lses)
    if out is None:
        out = library.empty(outs, outs.shape[1:], outs.dtype if out_dtype is None else out_dtype)
    check_out(out, out_dtype)
    if lse is None:
        lse = library.swapped(outs, outs.shape[1:-1], library.dtype("float32"), outs.ndim - 4)
    return out, lse
