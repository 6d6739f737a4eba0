"""FlashAttention-3's single passes, which context-parallel code calls, and the rules that its
public functions share with them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rapt

from . import _conventions as flash
from ._conventions import Options, Window


def masks(causal: bool, window_size: Window | None, attention_chunk: int | None) -> Options:
    return {**flash.band(causal, window_size), "chunk": attention_chunk or None}


def descales(q: Tensor | None, k: Tensor | None, v: Tensor | None) -> Options:
    return {"q_descale": q, "k_descale": k, "v_descale": v}


def execution(num_splits: int, sm_margin: int) -> Options:
    return {"splits": flash.splits(num_splits), "reserved_sms": sm_margin}


def used_lengths(seqused_q: Tensor | None, seqused_k: Tensor | None) -> Options:
    return {"q_lengths": flash.index_array(seqused_q), "k_lengths": flash.index_array(seqused_k)}


def appending(
    k_new: Tensor | None,
    v_new: Tensor | None,
    cu_seqlens_k_new: Tensor | None,
    rotary: Options,
    rotary_seqlens: Tensor | None,
) -> Options:
    """Offsets without new keys describe nothing. SGLang passes them in most calls."""
    options = {"k_new": k_new, "v_new": v_new, **rotary}
    if k_new is not None:
        options["new_offsets"] = flash.index_array(cu_seqlens_k_new)
    if rotary:
        options["rotary_positions"] = flash.index_array(rotary_seqlens)
    return options


def softmax_lse(lse: Tensor, k: Tensor, sinks: Tensor | None = None) -> Tensor:
    if sinks is None and k.shape[:-2].numel() == 0:  # the original's mark for no keys at all
        lse = torch.full_like(lse, torch.inf)
    return flash.heads_first(lse)


def with_scratch(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The original also returns the partial results of its splits. Here they are empty."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`(out, lse, out_accum, lse_accum)`, without autograd."""
    options: Options = flash.packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options |= used_lengths(seqused_q, None) | flash.key_span(seqused_k, leftpad_k)
    options["page_table"] = flash.index_array(page_table)
    options["cache_index"] = flash.index_array(kv_batch_idx)
    options |= masks(causal, (window_size_left, window_size_right), attention_chunk)
    options |= flash.scores(softmax_scale, softcap, False)
    options |= descales(q_descale, k_descale, v_descale) | execution(num_splits, sm_margin)
    rotary = flash.rotary(rotary_cos, rotary_sin, rotary_interleaved, options)
    options |= appending(k_new, v_new, cu_seqlens_k_new, rotary, seqlens_rotary)
    out: Any = True if out_ is None else out_
    result = rapt.forward(q, k, v, out=out, lse=True, qv=qv, **options)
    return with_scratch(result.out, softmax_lse(result.lse, k))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # the original's spelling
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Overwrites dq, dk and dv, and returns the rows' sums of dout * out, shaped as the LSE."""
    options = flash.packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options |= used_lengths(sequed_q, sequed_k)
    options |= flash.band(is_causal, (window_size_left, window_size_right))
    options |= flash.scores(softmax_scale, softcap, deterministic)
    options["reserved_sms"] = sm_margin
    return flash.backward((dout, q, k, v, out), softmax_lse, (dq, dk, dv), options)
