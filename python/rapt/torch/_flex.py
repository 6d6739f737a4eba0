"""FlexAttention's call and its BlockMask, in Rapt's terms."""

import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.attention.flex_attention import AuxOutput

from rapt._lists import marked, within_counts
from rapt._memo import MaskMemo
from rapt._native import UnsupportedError
from rapt.torch import _calls
from rapt.torch._closures import Fixed

_PARTIAL, _FULL = 1, 2
_NO_BLOCKS = 1 << 30  # the block size of a BlockMask that PyTorch makes for "no mask"
_SMALL_BLOCKS = 64  # Rapt chooses narrower tiles for a block_mask of this size

_Tables = tuple[Tensor, Tensor]
_tables: weakref.WeakKeyDictionary[Any, tuple[Any, Any, _Tables]] = weakref.WeakKeyDictionary()
_memos: weakref.WeakKeyDictionary[Any, MaskMemo] = weakref.WeakKeyDictionary()


def _table_of(lists: tuple[Any, ...], columns: int) -> _Tables:
    """For each block, whether it is hidden (0), partial or full; and whether it is not hidden."""
    columns = max(columns, lists[1].size(-1))
    table: Tensor = lists[1].new_zeros((*lists[1].shape[:-1], columns), dtype=torch.int32)
    for kind, (counts, indices) in ((_PARTIAL, lists[:2]), (_FULL, lists[2:])):
        if counts is not None:
            # PyTorch's PagedAttention lists a missing page as -1.
            listed = within_counts(counts, indices) & (indices >= 0)
            table = table.masked_fill(marked(indices, listed, columns), kind)
    table = table[(None,) * (4 - table.ndim)]
    return table, table != 0


def _kept_table(mask: Any, columns: int) -> _Tables:
    """All layers share a BlockMask, so its table is kept until one of its lists is written."""
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    given = [x for x in lists if x is not None]
    if (
        is_compiling()
        or any(type(x) is not Tensor or x.is_inference() for x in given)
        or torch.is_inference_mode_enabled()
        or (given[0].is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return _table_of(lists, columns)
    state = columns, *[(id(x), x._version) for x in given]
    if _tables.get(mask, (None,))[0] != state:
        _tables[mask] = state, lists, _table_of(lists, columns)  # the lists keep their ids taken
    return _tables[mask][2]


def _blocks_of(size: int) -> Callable[[Any], Any]:
    """Knowing the size, a kernel reads the table once for a run of scores."""
    fixed = int if is_compiling() else Fixed
    divisor, shift = fixed(size), fixed(size.bit_length() - 1)
    return (lambda index: index // divisor) if size & (size - 1) else (lambda index: index >> shift)


def _mask_options(mask: Any, query: Tensor, key: Tensor) -> dict[str, Any]:
    mask_mod, (height, width) = mask.mask_mod, mask.BLOCK_SIZE
    if height == width == _NO_BLOCKS:
        return {"mask_mod": mask_mod}
    lengths = query.size(2), key.size(2)
    if tuple(mask.seq_lengths) != lengths:
        raise ValueError(
            f"block_mask was created for lengths {tuple(mask.seq_lengths)}, "
            f"but query and key have {lengths}"
        )
    rows, columns = -(-lengths[0] // height), -(-lengths[1] // width)
    table, shown = _kept_table(mask, columns)
    if table.size(0) not in (1, query.size(0)) or table.size(1) not in (1, query.size(1)):
        raise ValueError(
            f"block_mask was created for a batch and heads of {tuple(table.shape[:2])}, "
            f"but query has {tuple(query.shape[:2])}"
        )
    by_batch, by_head = table.size(0) > 1, table.size(1) > 1
    row_of, column_of = _blocks_of(height), _blocks_of(width)

    def keeps(b: Any, h: Any, i: Any, j: Any) -> Any:
        kind = table[b if by_batch else 0, h if by_head else 0, row_of(i), column_of(j)]
        return (kind > _PARTIAL) | ((kind == _PARTIAL) & mask_mod(b, h, i, j))

    if min(height, width) > _SMALL_BLOCKS or shown.shape[2:] != (rows, columns):
        return {"mask_mod": keeps}
    return {"mask_mod": keeps, "block_mask": shown, "block_size": (height, width)}


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Any,
    return_aux: Any,
) -> Any:
    if query.ndim != 4 or key.ndim != 4 or value.ndim != 4:
        raise ValueError("query, key and value must be (batch, heads, tokens, dim)")
    if not enable_gqa and query.size(1) != key.size(1):
        raise ValueError(
            f"query has {query.size(1)} heads and key has {key.size(1)}; set enable_gqa=True"
        )
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux cannot both be given")
    if kernel_options and not is_compiling():
        logging.getLogger("rapt").info(
            "kernel_options tune PyTorch's kernels, and Rapt has no use for %s", kernel_options
        )
    if key.size(0) == 1:
        key, value = (x.expand(query.size(0), -1, -1, -1) for x in (key, value))

    options = {"heads_first": True, "align": "top_left", "scale": scale, "score_mod": score_mod}
    if block_mask is not None:
        options |= _mask_options(block_mask, query, key)
        if not is_compiling():
            options["mask_memo"] = _memos.setdefault(block_mask, MaskMemo())
    extras: tuple[str, ...] = ("lse",) if return_lse or (return_aux and return_aux.lse) else ()
    if return_aux and return_aux.max_scores:
        if query.element_size() == 1:
            raise UnsupportedError("max_scores cannot be given for fp8 queries")
        extras += ("stats", "max_logit")  # with the second, a row's reference is its largest score
    results = _calls.attention_with_functions(query, key, value, extras, options)
    out, *rest = results if extras else (results,)
    out, named = _calls.in_order_of(query, out), dict(zip(extras, rest, strict=True))
    if return_aux is not None:
        return out, AuxOutput(
            named.get("lse"), named["stats"][..., 0] if "stats" in named else None
        )
    return (out, named["lse"]) if return_lse else out
