"""FlashAttention-3's interface, the module `flash_attn_interface`, on Rapt.

`pack_gqa` and `scheduler_metadata` only tune the original's kernels. Rapt makes those choices
itself, so they are accepted and change nothing. The keyword-only arguments are those of vLLM's and
SGLang's forks.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rapt

from . import _conventions as flash
from . import _fa3_passes as passes
from . import _forks as forks
from ._conventions import Window
from ._fa3_passes import _flash_attn_backward, _flash_attn_forward

__version__ = "3.0.0"
__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, return_lse: bool, out: Tensor | None = None, **options: Any
) -> Any:
    lse: Any
    inputs = (q, k, v, out, *options.values())
    if out is None or (torch.is_grad_enabled() and any(_needs_gradient(x) for x in inputs)):
        result = rapt.attention(q, k, v, return_lse=return_lse, **options)
        result, lse = result if return_lse else (result, None)
        out = result if out is None else _copied(result, out)
    else:
        lse = rapt.forward(q, k, v, out=out, lse=bool(return_lse), **options).lse
    return (out, passes.softmax_lse(lse, k, options.get("sinks"))) if return_lse else out


def _needs_gradient(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _copied(result: Tensor, out: Tensor) -> Tensor:
    if out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must be {tuple(result.shape)}")
    return out.copy_(result)


def _latent_only(v: Tensor, qv: Tensor | None) -> tuple[Tensor, Tensor, None]:
    """The q, k and qv that give the scores qv . v alone."""
    if qv is None:
        raise ValueError("only_qv needs qv")
    return qv, v, None


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Any:
    """Attention on (batch, tokens, heads, dim): `out`, or `(out, lse)`.

    transformers passes it the options that it finds in `flash_attn_varlen_func`'s signature.
    """
    options = passes.masks(causal, window_size, attention_chunk)
    options |= flash.scores(softmax_scale, softcap, deterministic)
    options |= passes.descales(q_descale, k_descale, v_descale) | passes.execution(
        num_splits, sm_margin
    )
    options |= {"sinks": forks.either(sinks=sinks, s_aux=s_aux), "dropout": dropout_p}
    return _attend(q, k, v, return_attn_probs, out, qv=qv, **options)


def _split_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """One split, unlike three slices, has one gradient to fill."""
    parts = flash.qkv_parts(qkv, num_heads_q)
    sizes = [part.stop - part.start for part in parts if isinstance(part, slice)]
    return torch.split(qkv, sizes, dim=2) if sizes else qkv.unbind(2)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with q, k and v stacked, or joined along the heads."""
    q, k, v = _split_heads(qkv, num_heads_q)
    options = passes.masks(causal, window_size, attention_chunk)
    options |= flash.scores(softmax_scale, softcap, deterministic)
    options |= passes.descales(q_descale, k_descale, v_descale) | passes.execution(1, sm_margin)
    return _attend(q, k, v, return_attn_probs, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    page_table: Tensor | None = None,
    block_table: Tensor | None = None,
    q_v: Tensor | None = None,
    only_qv: bool = False,
    dropout_p: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax_lse: bool = False,
    **fork_keywords: Any,
) -> Any:
    """Attention on packed (tokens, heads, dim) sequences: `out`, or `(out, lse)`.

    With a table, k and v are pages. vLLM orders the lengths otherwise, so name them as it does.
    """
    forks.check_keywords("flash_attn_varlen_func", fork_keywords)
    if isinstance(cu_seqlens_q, int):
        raise TypeError("cu_seqlens_q must be a tensor; pass vLLM's arguments after v by name")
    table = forks.either(page_table=page_table, block_table=block_table)
    qv = forks.either(qv=qv, q_v=q_v)
    if only_qv:
        (q, k, qv), k_descale = _latent_only(v, qv), v_descale
    if cu_seqlens_k is None and seqused_k is None and (table is not None or k.ndim == 3):
        raise ValueError("cu_seqlens_k or seqused_k must give the keys' lengths")
    options = flash.packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options |= passes.used_lengths(seqused_q, seqused_k)
    if table is not None:  # the keys are not packed, and their offsets only give lengths
        sums = options.pop("k_offsets")
        options["k_length_sums"] = sums if seqused_k is None else None
        options["page_table"] = flash.index_array(table)
    if "fa_version" in fork_keywords or block_table is not None:
        # vLLM gives a layer's factors whatever the cache's type, and a mere ceiling on the splits.
        factors = ((q_descale, q), (k_descale, k), (v_descale, v))
        q_descale, k_descale, v_descale = (f if x.element_size() == 1 else None for f, x in factors)
        num_splits = 1 if num_splits == 1 else 0
    options |= passes.masks(causal, window_size, attention_chunk)
    options |= flash.scores(softmax_scale, softcap, deterministic)
    options |= passes.descales(q_descale, k_descale, v_descale)
    options |= passes.execution(num_splits, sm_margin)
    options |= {"qv": qv, "sinks": forks.either(sinks=sinks, s_aux=s_aux)}
    options |= {"dropout": dropout_p, "alibi_slopes": alibi_slopes}
    return _attend(q, k, v, return_attn_probs or return_softmax_lse, out, **options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    only_qv: bool = False,
    max_seqlen_k: int | None = None,
    **fork_keywords: Any,
) -> Any:
    """Appends k and v to the caches, if given, and attends to them.

    Returns `out`, or `(out, lse, out_accum, lse_accum)`. The last two are the original's scratch
    space, and are empty here.
    """
    forks.check_keywords("flash_attn_with_kvcache", fork_keywords)
    if only_qv:
        if v is not None:
            raise rapt.UnsupportedError("only_qv is not supported with new keys and values")
        (q, k_cache, qv), k_descale = _latent_only(v_cache, qv), v_descale
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    k_cache, v_cache, options = flash.cached_keys(
        batch, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table, k
    )
    options |= flash.packing(cu_seqlens_q, None, max_seqlen_q, max_seqlen_k)
    options |= passes.masks(causal, window_size, attention_chunk)
    options |= flash.scores(softmax_scale, softcap, False)
    options |= passes.descales(q_descale, k_descale, v_descale)
    options |= passes.execution(num_splits, sm_margin)
    rotary = flash.rotary(rotary_cos, rotary_sin, rotary_interleaved, options)
    options |= passes.appending(k, v, cu_seqlens_k_new, rotary, rotary_seqlens)
    options |= {"qv": qv, "sinks": forks.either(sinks=sinks, s_aux=s_aux)}
    result = _attend(q, k_cache, v_cache, return_softmax_lse, out, **options)
    return passes.with_scratch(*result) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges (parts, batch, tokens, heads, dim) results. LSE has the heads last, in and out."""
    merged, lse = rapt.merge(out_partial, lse_partial, out=out, out_dtype=out_dtype)
    return merged, lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window | None = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An opaque tensor for `scheduler_metadata`. Rapt schedules in each call, so it is a zero."""
    return cache_seqlens.new_zeros(1, dtype=torch.int32)
