"""The masks and score changes of the set `modern`, as functions and as Rapt's options."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._cases import Case
from ._modern import BLOCKS_KEPT, GRID, NEIGHBOURS, PREFIX, SOFTCAP


@dataclass
class Pattern:
    """The functions take a head, a row and a column, which broadcast."""

    sees: Callable[..., Tensor] | None = None
    score: Callable[..., Tensor] | None = None  # takes the score first
    options: Callable[[], dict[str, Any]] = dict  # Rapt's, which are prepared once


def _prefix(case: Case, device: torch.device) -> Pattern:
    places = torch.tensor([*itertools.chain(*map(range, case.lens))], device=device)
    # Rapt packs the documents, so its positions count from each one's start.
    options = {"mask_mod": lambda b, h, i, j: (j <= i) | (j < PREFIX)}
    return Pattern(lambda h, i, j: (j <= i) | (places[j] < PREFIX), options=options.copy)


def _neighbours(case: Case, device: torch.device) -> Pattern:
    def near(own: Tensor, other: Tensor, size: int) -> Tensor:
        first = (own - NEIGHBOURS // 2).clamp(0, max(size - NEIGHBOURS, 0))
        return (other >= first) & (other < first + NEIGHBOURS)

    rows = case.len_q // GRID

    def sees(h: Any, i: Tensor, j: Tensor) -> Tensor:
        return near(i // GRID, j // GRID, rows) & near(i % GRID, j % GRID, GRID)

    return Pattern(sees, options={"mask_mod": lambda b, h, i, j: sees(h, i, j)}.copy)


def _blocks(size: int, case: Case, device: torch.device) -> Pattern:
    count = case.len_q // size
    ranks = torch.rand(case.heads_q, count, count, device=device).argsort(-1)
    kept = ranks < count // BLOCKS_KEPT
    return Pattern(
        lambda h, i, j: kept[h, i // size, j // size],
        options=lambda: {"block_mask": kept, "block_size": size},
    )


def _softcap(case: Case, device: torch.device) -> Pattern:
    return Pattern(
        score=lambda score, h, i, j: SOFTCAP * torch.tanh(score / SOFTCAP),
        options=lambda: {"softcap": SOFTCAP},
    )


def _alibi(case: Case, device: torch.device) -> Pattern:
    slopes = torch.exp2(-8 * torch.arange(1, case.heads_q + 1, device=device) / case.heads_q)
    return Pattern(
        score=lambda score, h, i, j: score - slopes[h] * (i - j).abs(),
        options=lambda: {"alibi_slopes": slopes},
    )


def make_pattern(case: Case, device: torch.device) -> Pattern:
    makers: dict[str, Callable[[Case, torch.device], Pattern]] = {
        "prefix": _prefix,
        "neighbours": _neighbours,
        "blocks-64": functools.partial(_blocks, 64),
        "blocks-128": functools.partial(_blocks, 128),
        "softcap": _softcap,
        "alibi": _alibi,
    }
    # A table's pattern is in how its bias is read.
    return Pattern() if case.pattern in ("", "table") else makers[case.pattern](case, device)


def bias_at(case: Case, bias: Tensor, head: Any, row: Tensor, column: Tensor) -> Tensor:
    """`bias` is (heads, queries, keys), or a table of (heads, distances)."""
    if case.pattern == "table":
        return bias[head, row - column + case.len_k - 1]
    return bias[head, row, column]
