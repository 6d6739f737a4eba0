"""Reads the structure of a transformers mask function by calling it on symbolic indices.

A mask function is a formula in (batch, head, query, key), such as `key > query - window`. The
symbols here know only the formulas that Rapt has a structured path for, and raise on any other,
so a mask is never misread. Unlike looking into closures, this also traces under torch.compile.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import causal_mask_function


class _UnstructuredError(TypeError):
    """The formula is not a band, a chunking or a packing."""


def _require(condition: bool) -> None:
    if not condition:
        raise _UnstructuredError


def _tighter(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


def _only(a: Any, b: Any) -> Any:
    _require(a is None or b is None)
    return b if a is None else a


class Pattern:
    """The keys that a query sees: all of the given conditions at once."""

    device = None  # and_masks moves each term to the result's device

    def __init__(
        self,
        left: int | None = None,
        right: int | None = None,
        chunks: tuple[int, Tensor] | None = None,
        documents: Tensor | None = None,
        counts_in_documents: bool = False,
    ) -> None:
        self.left = left
        self.right = right
        self.chunks = chunks  # their size, and the (batch) indices that they are counted from
        self.documents = documents  # (batch, tokens): a number that rises at each new document
        self.counts_in_documents = counts_in_documents  # the band compares position ids

    def to(self, device: object) -> Pattern:
        return self

    def __and__(self, other: Pattern) -> Pattern:
        return Pattern(
            _tighter(self.left, other.left),
            _tighter(self.right, other.right),
            _only(self.chunks, other.chunks),
            _only(self.documents, other.documents),
            self.counts_in_documents or other.counts_in_documents,
        )


class _Token:
    """`index + shift` for a query or a key, or with a table, `table[batch, index] + shift`."""

    def __init__(self, is_query: bool, shift: int = 0, table: Tensor | None = None) -> None:
        self.is_query = is_query
        self.shift = shift
        self.table = table

    def _faces(self, other: object) -> bool:
        return (
            isinstance(other, _Token)
            and other.is_query != self.is_query
            and other.table is self.table
        )

    def new_ones(self, *args: object, **kwargs: object) -> Pattern:
        return Pattern()

    def new_zeros(self, *args: object, **kwargs: object) -> NoReturn:
        raise _UnstructuredError  # the start of a union of masks

    def __add__(self, amount: int) -> _Token:
        _require(isinstance(amount, int))
        return _Token(self.is_query, self.shift + amount, self.table)

    def __sub__(self, other: int | _Token | _PerBatch) -> _Token | _Difference | _Chunk:
        if isinstance(other, _Token):
            _require(self._faces(other) and self.shift == other.shift)
            return _Difference(self, other)
        if isinstance(other, _PerBatch):
            _require(self.table is None and self.shift == 0)
            return _Chunk(self.is_query, other.values, 1)
        return self + -other

    def __le__(self, other: _Token) -> Pattern:
        _require(self._faces(other))
        reach, looked_up = other.shift - self.shift, self.table is not None
        if self.is_query:
            return Pattern(left=reach, counts_in_documents=looked_up)
        return Pattern(right=reach, counts_in_documents=looked_up)

    def __lt__(self, other: _Token) -> Pattern:
        return self + 1 <= other

    def __ge__(self, other: _Token | int) -> Pattern:
        if isinstance(other, _Token):
            return other <= self
        _require(other <= self.shift)  # `query >= 0` spells "everything"
        return Pattern(counts_in_documents=self.table is not None)

    def __gt__(self, other: _Token) -> Pattern:
        return other + 1 <= self

    def __eq__(self, other: object) -> Pattern:  # type: ignore[override]
        _require(isinstance(other, _Token) and self._faces(other) and self.shift == other.shift)
        _require(self.table is not None)
        return Pattern(documents=self.table)

    __hash__ = object.__hash__


class _Difference:
    """`first - second`, or its magnitude."""

    def __init__(self, first: _Token, second: _Token, absolute: bool = False) -> None:
        self.first = first
        self.second = second
        self.absolute = absolute

    def __abs__(self) -> _Difference:
        return _Difference(self.first, self.second, absolute=True)

    def __le__(self, bound: int) -> Pattern:
        ahead = self.first <= self.second + bound
        return ahead & (self.second <= self.first + bound) if self.absolute else ahead

    def __lt__(self, bound: int) -> Pattern:
        return self <= bound - 1


class _PerBatch:
    """`values[batch]`."""

    def __init__(self, values: Tensor) -> None:
        self.values = values


class _Chunk:
    """`(index - origins[batch]) // size`."""

    def __init__(self, is_query: bool, origins: Tensor, size: int) -> None:
        self.is_query = is_query
        self.origins = origins
        self.size = size

    def __floordiv__(self, size: int) -> _Chunk:
        _require(isinstance(size, int) and size > 0)
        return _Chunk(self.is_query, self.origins, self.size * size)

    def __eq__(self, other: object) -> Pattern:  # type: ignore[override]
        if not isinstance(other, _Chunk) or other.is_query == self.is_query:
            raise _UnstructuredError
        _require(other.origins is self.origins and other.size == self.size)
        return Pattern(chunks=(self.size, self.origins))

    __hash__ = object.__hash__


class _Batch:
    """The batch index."""


class _Head:
    """The head index, on which no structured mask depends."""


class _Lookups(TorchFunctionMode):
    """Turns the indexing of a real tensor by symbols into a symbol."""

    def __init__(self, allowed: bool) -> None:
        super().__init__()
        self.allowed = allowed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _require(self.allowed and func is Tensor.__getitem__)
        table, index = args
        if isinstance(index, _Batch):
            return _PerBatch(table)
        batch, token = index
        _require(isinstance(batch, _Batch) and token.table is None and token.shift == 0)
        return _Token(token.is_query, table=table)


def read_pattern(mask_function: Callable[..., Any], has_overlays: bool) -> Pattern | None:
    """The function's structure, or None if it has none that Rapt can use.

    A model's own overlays may look up anything, so only the stock functions' tables are trusted
    to be document numbers, position ids and left paddings.
    """
    if mask_function is causal_mask_function:
        return Pattern(right=0)
    if has_overlays and torch.compiler.is_compiling():
        return None  # an operator that the symbols lack would break the graph, not raise
    with _Lookups(allowed=not has_overlays):
        try:
            pattern = mask_function(_Batch(), _Head(), _Token(True), _Token(False))
        except (TypeError, AttributeError, ValueError, IndexError):
            return None
    if not isinstance(pattern, Pattern):
        return None
    # Position ids rise by one, as indices do, only inside a document.
    return None if pattern.documents is None and pattern.counts_in_documents else pattern
