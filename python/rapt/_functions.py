"""Turns `score_mod`, `mask_mod` and `captured` into the options that the extension takes.

Those are texts, a tensor in each of `captured_0` and so on, and `captured_names`. So every path
that carries a tensor option, such as autograd or an operator, carries a captured tensor too.
"""

import numbers
from collections.abc import Mapping
from typing import Any

from rapt import _native
from rapt._types import Array, Named

MOST_TENSORS = sum(name.removeprefix("captured_").isdigit() for name in _native.options)


def has_any(options: Named) -> bool:
    return "score_mod" in options or "mask_mod" in options or "captured" in options


def has_callable(options: Named) -> bool:
    return callable(options.get("score_mod")) or callable(options.get("mask_mod"))


def _captured(options: Named) -> Mapping[str, Any]:
    captured = options.get("captured")
    if captured is not None and not isinstance(captured, Mapping):
        raise TypeError(f"captured must be a dict, not {type(captured).__name__}")
    return captured or {}


def _number(value: Any) -> str | None:
    """Its text, unless the value is an array."""
    if type(value) in (bool, int) or isinstance(value, numbers.Integral):
        return str(int(value))
    return str(float(value)) if type(value) is float or isinstance(value, numbers.Real) else None


def with_traced(options: Named, traced: Named) -> Named:
    """`traced` has texts in place of the callables, and what those capture."""
    if shared := [name for name in _captured(options) if name in traced["captured"]]:
        raise ValueError(f"captured has {shared[0]!r}, which a traced function needs as a name")
    return {**options, **traced, "captured": {**_captured(options), **traced["captured"]}}


def expanded(q: Array, options: Named) -> Named:
    if not has_any(options):
        return options
    if has_callable(options):
        if not hasattr(q, "requires_grad"):
            raise TypeError("a Python function needs PyTorch tensors; with NumPy, give its C text")
        from rapt.torch import _mods

        options = with_traced(options, _mods.traced(q, options))
    flat = {name: x for name, x in options.items() if name != "captured"}
    names: list[str] = []
    values = []
    for name, value in _captured(options).items():
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"captured has the key {name!r}, which is not a name")
        if (text := _number(value)) is not None:
            values.append(f"{name}={text}")
        elif not hasattr(value, "ndim"):
            raise TypeError(
                f"captured has a {type(value).__name__} as {name!r}, not an array or a number"
            )
        elif len(names) == MOST_TENSORS:
            raise ValueError(f"functions may capture at most {MOST_TENSORS} tensors")
        else:
            flat[f"captured_{len(names)}"] = value
            names.append(name)
    if names or values:
        flat["captured_names"] = " ".join(names + values)
    return flat


def gradient_requests(d_captured: Mapping[str, Array] | None, options: Named) -> Named:
    """Name backward's buffers as the extension does. The options have been expanded."""
    names = options.get("captured_names", "").split()
    for name, buffer in (d_captured or {}).items():
        if name not in names:
            raise ValueError(f"d_captured has {name!r}, which is no captured tensor")
        if not hasattr(buffer, "ndim"):
            raise TypeError(f"d_captured must have an array to overwrite as {name!r}")
    return {f"d_captured_{names.index(name)}": x for name, x in (d_captured or {}).items()}
