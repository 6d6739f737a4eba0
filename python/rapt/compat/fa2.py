"""FlashAttention-2's interface, the module `flash_attn`, on Rapt."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import rapt
from rapt._buffers import may_drop

from . import _conventions as flash
from ._conventions import Options, Window
from ._fa2_passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    _get_block_size_n,
    common_options,
    signed_probabilities,
    softmax_lse,
    varlen_options,
)

__version__ = "2.8.4"
USE_TRITON_ROCM = False
__all__ = [
    "USE_TRITON_ROCM",
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_get_block_size_n",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# The original's names for its passes as operators. Rapt's can be compiled as they are.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _attend(q: Tensor, k: Tensor, v: Tensor, return_attn_probs: bool, options: Options) -> Any:
    if not return_attn_probs:
        return rapt.attention(q, k, v, **options)
    if not may_drop(options):
        out, lse = rapt.attention(q, k, v, return_lse=True, **options)
        return out, softmax_lse(lse), q.new_empty(0)
    out, lse, probs, kept = rapt.attention(
        q, k, v, return_lse=True, return_probs=True, return_dropout_mask=True, **options
    )
    return out, softmax_lse(lse), signed_probabilities(probs, kept, q.dtype, options)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on (batch, tokens, heads, dim): `out`, or `(out, lse, S_dmask)`."""
    options = common_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return _attend(q, k, v, return_attn_probs, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `kv` of shape (batch, tokens, 2, KV heads, dim)."""
    k, v = flash.unbind(kv, "kv", 2)
    options = common_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return _attend(q, k, v, return_attn_probs, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` of shape (batch, tokens, 3, heads, dim)."""
    q, k, v = flash.unbind(qkv, "qkv", 3)
    options = common_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return _attend(q, k, v, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on packed (tokens, heads, dim) sequences; with `block_table`, k and v are pages."""
    options = common_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    options |= varlen_options(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table)
    return _attend(q, k, v, return_attn_probs, options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `kv` of shape (tokens, 2, KV heads, dim)."""
    k, v = flash.unbind(kv, "kv", 2)
    options = common_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    options |= flash.packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend(q, k, v, return_attn_probs, options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `qkv` of shape (tokens, 3, heads, dim)."""
    q, k, v = flash.unbind(qkv, "qkv", 3)
    options = common_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    options |= flash.packing(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _attend(q, k, v, return_attn_probs, options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches, if given, and attends to them: `out`, or `(out, lse)`."""
    k_cache, v_cache, options = flash.cached_keys(
        q.shape[0], k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table, k
    )
    options |= common_options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= flash.rotary(rotary_cos, rotary_sin, rotary_interleaved, options)
    options |= {"k_new": k, "v_new": v, "splits": flash.splits(num_splits)}
    if not return_softmax_lse:
        return rapt.attention(q, k_cache, v_cache, **options)
    out, lse = rapt.attention(q, k_cache, v_cache, return_lse=True, **options)
    return out, softmax_lse(lse)
