"""Stand-ins for a function's arguments, and the values made from them, each a line of C."""

from __future__ import annotations

from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from rapt._native import UnsupportedError

BOOL, INT, FLOAT = range(3)
TYPE_NAMES = ("bool", "int", "float")


def refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"a score or mask function cannot {what}")


class Traced:
    """Takes over every PyTorch operation that it is an argument of; _meanings.py adds them."""

    def __bool__(self) -> NoReturn:  # noqa: PLE0304
        refuse("use its arguments in `if`, `and`, `or` or `not`; use torch.where, &, | and ~")

    def __index__(self) -> NoReturn:  # noqa: PLE0305
        refuse("use its arguments as Python numbers, or index anything but a tensor with them")

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        refuse("give its arguments to NumPy")

    __int__ = __float__ = __iter__ = __index__


class Symbol(Traced):
    """One value. `template` is its C, with a {} for each symbol, tensor or number in it."""

    shape, ndim, requires_grad = torch.Size(), 0, False

    def __init__(self, kind: int, template: str, *operands: Any, natural: bool = False) -> None:
        self.kind, self.template, self.operands = kind, template, operands
        self.natural = natural or kind == BOOL  # as an index, it does not count from the end
        self.width: torch.dtype | None = None  # an int's type, unless Python numbers made it
        self.in_grad_mode: bool = any(x.in_grad_mode for x in operands if isinstance(x, Symbol))
        if kind == FLOAT and self.in_grad_mode and not torch.is_grad_enabled():
            refuse("use torch.no_grad or an autograd.Function, as Rapt derives its gradient")

    @property
    def dtype(self) -> torch.dtype:
        return (torch.bool, self.width or torch.int64, torch.float32)[self.kind]

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")  # where a constant that the function makes costs least


class Rows(Traced):
    """A tensor that has been given only its first indices."""

    def __init__(self, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.tensor, self.indices = tensor, indices


class Vector(Traced):
    """A short row of values. Operations on it are unrolled."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items


def kind_of(dtype: torch.dtype) -> int:
    if dtype.is_complex:
        refuse("use complex numbers")
    return BOOL if dtype == torch.bool else FLOAT if dtype.is_floating_point else INT


def typed(x: Symbol, width: torch.dtype | None) -> Symbol:
    copy = Symbol(x.kind, x.template, *x.operands, natural=x.natural)
    copy.width = width if x.kind == INT else None
    copy.in_grad_mode = x.in_grad_mode
    return copy


def symbol(x: Any) -> Symbol:
    if isinstance(x, Symbol):
        return x
    if isinstance(x, (Tensor, Rows)):
        rows = x if isinstance(x, Rows) else Rows(x, ())
        rest = rows.tensor.shape[len(rows.indices) :]
        if rest.numel() != 1:
            refuse(f"use a tensor of shape {tuple(rest)} as one value; index all of its axes")
        return read(rows.tensor, (*rows.indices, *[0] * len(rest)))
    if isinstance(x, Vector):
        refuse(f"use a row of {len(x.items)} values as one value")
    if isinstance(x, (torch.SymInt, torch.SymFloat)):
        dtype = torch.int64 if isinstance(x, torch.SymInt) else torch.float32
        return symbol(torch.full((), cast(float, x), dtype=dtype))
    x = x.item() if hasattr(x, "item") and getattr(x, "ndim", None) == 0 else x
    if not isinstance(x, (bool, int, float)):
        refuse(f"use a {type(x).__name__} as a value")
    kind = BOOL if isinstance(x, bool) else INT if isinstance(x, int) else FLOAT
    return Symbol(kind, "{}", x, natural=x >= 0)


def read(tensor: Tensor, indices: tuple[Any, ...]) -> Symbol:
    template, operands = "{}", [tensor]
    for axis, index in enumerate(map(symbol, indices)):
        if index.kind != INT:
            refuse(f"index a tensor with a {TYPE_NAMES[index.kind]}")
        template += "[{}]" if index.natural else f"[from_end({{}}, size({{}}, {axis}))]"
        operands += [index] if index.natural else [index, tensor]  # type: ignore[list-item]
    return typed(Symbol(kind_of(tensor.dtype), template, *operands), tensor.dtype)
