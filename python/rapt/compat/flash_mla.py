"""FlashMLA's decoding and sparse prefill, on Rapt. As in the original, neither has a gradient.

The scheduler's metadata only tunes the original's kernels, so it is accepted and changes nothing.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rapt

from . import _conventions as flash
from ._conventions import Options

__version__ = "1.0.0"
__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]


class FlashMLASchedMeta:
    """It holds nothing, since Rapt schedules each call on the device."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def _keys_and_values(cache: Tensor, dim_v: int, is_fp8: bool) -> tuple[Tensor, Tensor]:
    if is_fp8 != (cache.element_size() == 1):
        raise ValueError(f"is_fp8_kvcache is {is_fp8}, but the cache has type {cache.dtype}")
    if not is_fp8:
        if not 0 < dim_v <= cache.shape[-1]:
            raise ValueError(f"the values have {dim_v} dims, but the keys only {cache.shape[-1]}")
        return cache, cache[..., :dim_v]
    if dim_v != rapt._buffers.FP8_ROW_VALUE_DIM:
        raise ValueError(f"head_dim_v is {dim_v}, but with an fp8 cache it must be 512")
    rows = cache.view(torch.uint8)
    return rows, rows


def _cut(indices: Tensor, lengths: Tensor | None) -> Tensor:
    """Drops what lies past the length of each entry of the first axis."""
    if lengths is None:
        return indices
    places = torch.arange(indices.shape[-1], device=indices.device)
    return indices.masked_fill(places >= lengths[:, None, None], -1)


def _over_slots(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, options: Options) -> Any:
    """Every sequence has all the cache's slots as its keys."""
    batch, pages = len(q), len(k)
    if k.shape[-1] != 584 and k.stride(0) == k.shape[1] * k.stride(1):
        k, v = (x.flatten(0, 1).expand(batch, -1, -1, -1) for x in (k, v))
    else:
        table = torch.arange(pages, dtype=torch.int32, device=q.device)
        options = {**options, "page_table": table.expand(batch, -1)}
    return rapt.forward(q, k, v, key_indices=indices[:, :, None], **options)


def _finish(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """FlashMLA's LSE leaves the sink out, and is +inf for a query that has no key."""
    if sinks is not None:
        out *= torch.sigmoid(lse - sinks).nan_to_num(0.0)[..., None]
    return out, lse.masked_fill_(lse == -torch.inf, torch.inf)


@torch.no_grad()
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the LSE as (batch, heads, queries).

    `indices`, (batch, queries, k), number the cache's slots, and then `block_table` and
    `cache_seqlens` do not apply.
    """
    options: Options = {"scale": softmax_scale, "lse": True}
    k, v = _keys_and_values(k_cache, head_dim_v, is_fp8_kvcache)
    extra = (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    if indices is None:
        if block_table is None or cache_seqlens is None:
            raise ValueError("without indices, block_table and cache_seqlens must be given")
        if any(x is not None for x in (topk_length, *extra)):
            raise ValueError("topk_length and the extra cache's arguments need indices")
        options |= {"page_table": flash.index_array(block_table), "causal": causal}
        made = rapt.forward(q, k, v, k_lengths=flash.index_array(cache_seqlens), **options)
    elif causal:
        raise ValueError("causal must be False with indices: a slot has no position")
    else:
        made = _over_slots(q, k, v, _cut(indices, topk_length), options)
    out, lse = made.out, made.lse
    if any(x is not None for x in extra):
        if extra_k_cache is None or extra_indices_in_kvcache is None:
            raise ValueError("extra_k_cache and extra_indices_in_kvcache must be given together")
        k, v = _keys_and_values(extra_k_cache, head_dim_v, is_fp8_kvcache)
        more = _over_slots(q, k, v, _cut(extra_indices_in_kvcache, extra_topk_length), options)
        out, lse = rapt.merge([out, more.out], [lse, more.lse])
    out, lse = _finish(out, lse, attn_sink)
    return out, flash.heads_first(lse)


@torch.no_grad()
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and each row's largest score and LSE as (queries, heads).

    `indices` is (queries, KV heads, k). An index that is negative or too large means none.
    """
    # Each query is a sequence of its own, which gives it its own largest score.
    k, v = (x.expand(len(q), -1, -1, -1) for x in _keys_and_values(kv, d_v, False))
    made = rapt.forward(
        q[:, None],
        k,
        v,
        key_indices=_cut(indices, topk_length)[:, None],
        scale=sm_scale,
        lse=True,
        max_logit=True,
        faults=indices.new_empty(1),
    )
    out, lse = _finish(made.out[:, 0], made.lse[:, 0], attn_sink)
    return out, made.max_logit, lse.contiguous()
