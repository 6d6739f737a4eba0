"""FlashAttention-4's lists of blocks, as Rapt's masks.

Without a mask_mod, the partial and the full blocks are alike: both are seen whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rapt._lists import marked, within_counts

from ._conventions import Options

_FIRST_ROWS, _FIRST_ENTRIES, _BLOCK_SIZE = 4, 5, 6  # places in the named tuple
_PACKED_MASK = """int row = (q_idx - shifts[b]) / {};
return seen[h % size(seen, 0)][firsts[b] + row * widths[b] + kv_idx / {}];"""


def are_packed(lists: Sequence[Any]) -> bool:
    return len(lists) > _FIRST_ROWS and lists[_FIRST_ROWS] is not None


def _block_size(lists: Sequence[Any]) -> tuple[int, int]:
    if len(lists) <= _BLOCK_SIZE or lists[_BLOCK_SIZE] is None:
        raise ValueError("block_sparse_tensors.block_size must be given, as (queries, keys)")
    height, width = lists[_BLOCK_SIZE]
    return int(height), int(width)


def _counts_and_indices(lists: Sequence[Any]) -> Iterator[Sequence[Tensor]]:
    return (pair for pair in (lists[:2], lists[2:4]) if pair[0] is not None)


def of_batch(lists: Sequence[Any], keys: int) -> Options:
    """The counts are (batch, heads, rows of blocks)."""
    size = _block_size(lists)
    blocks, seen = -(-keys // size[1]), lists[0].new_zeros((), dtype=torch.bool)
    for counts, indices in _counts_and_indices(lists):
        seen = seen | marked(indices, within_counts(counts, indices), blocks)
    return {"block_mask": seen, "block_size": size}


def of_packed(lists: Sequence[Any], q_lengths: Tensor, k_lengths: Tensor) -> Options:
    """The counts are (heads, all rows of blocks). Each row has an index for each block of its own
    sequence's keys, and the rows lie end to end."""
    height, width = _block_size(lists)
    first_rows, firsts = lists[_FIRST_ROWS], lists[_FIRST_ENTRIES]
    widths = (k_lengths + (width - 1)) // width
    firsts = first_rows[:-1] * widths if firsts is None else firsts[:-1]
    entries = torch.arange(lists[1].shape[-1], device=firsts.device)
    owners = torch.searchsorted(firsts, entries, right=True) - 1
    inside, own_widths = entries - firsts[owners], widths[owners].clamp(min=1)
    rows, columns = first_rows[owners] + inside // own_widths, inside % own_widths
    in_use = rows < first_rows[owners + 1]
    seen = lists[0].new_zeros((), dtype=torch.bool)
    for counts, indices in _counts_and_indices(lists):
        listed = in_use & (columns < counts[:, rows * in_use]) & (indices < own_widths)
        seen = seen | marked(entries - columns + indices, listed, len(entries))
    captured = {"seen": seen, "firsts": firsts, "widths": widths, "shifts": k_lengths - q_lengths}
    return {"mask_mod": _PACKED_MASK.format(height, width), "captured": captured}
