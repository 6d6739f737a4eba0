"""Conventions that the flash-attention versions share, in terms of Rapt's options."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rapt

Options = dict[str, Any]
Window = tuple[int, int]


def _side(size: Any) -> int | None:
    size = int(size) if isinstance(size, Tensor) else size
    return None if size is None or size < 0 else size


def band(causal: bool, window_size: Window | None) -> Options:
    """A negative side is unbounded, and `causal` overrides the right side."""
    left, right = (None, None) if window_size is None else (_side(size) for size in window_size)
    causal = bool(causal) or right == 0
    window = (left, None if causal else right)
    return {"causal": causal, "window": None if window == (None, None) else window}


def scores(softmax_scale: float | None, softcap: float | None, deterministic: bool) -> Options:
    # Leaving `deterministic` unset defers to torch.use_deterministic_algorithms.
    return {
        "scale": softmax_scale,
        "softcap": softcap,
        "deterministic": bool(deterministic) or None,
    }


def splits(num_splits: int) -> int | None:
    """Any count under 1 leaves the choice to Rapt."""
    return num_splits if num_splits > 0 else None


def index_array(array: Tensor | None) -> Tensor | None:
    return None if array is None else array.contiguous()


def length_hint(length: int | Tensor | None) -> int | None:
    """A maximum length. One on a GPU is not worth waiting for, since it changes no result."""
    if isinstance(length, Tensor):
        return int(length) if length.is_cpu and not torch.compiler.is_compiling() else None
    return length


def packing(
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
) -> Options:
    return {
        "q_offsets": index_array(cu_seqlens_q),
        "k_offsets": index_array(cu_seqlens_k),
        "max_q_length": length_hint(max_seqlen_q),
        "max_k_length": length_hint(max_seqlen_k),
    }


def key_span(ends: Tensor | None, leftpad: Tensor | None) -> Options:
    """Flash-attention's key lengths count the left padding, and Rapt's do not."""
    lengths = ends if ends is None or leftpad is None else ends - leftpad
    return {"k_starts": index_array(leftpad), "k_lengths": index_array(lengths)}


def cached_keys(
    batch: int,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    page_table: Tensor | None,
    appended: Tensor | None,
) -> tuple[Tensor, Tensor, Options]:
    """The caches and the options that find each sequence in them."""
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        capacity = k_cache.shape[1] * (1 if page_table is None else page_table.shape[-1])
        new = appended.shape[1] if appended is not None and appended.ndim == 4 else 0
        if not 0 <= cache_seqlens <= capacity - new:
            raise ValueError(
                f"cache_seqlens is {cache_seqlens}, with {new} to append, but the cache holds "
                f"0 to {capacity} tokens"
            )
        cache_seqlens = torch.full(
            (batch,), cache_seqlens, dtype=torch.int32, device=k_cache.device
        )
    if cache_batch_idx is None and page_table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]  # allocated for the largest batch
    options = {
        **key_span(cache_seqlens, cache_leftpad),
        "cache_index": index_array(cache_batch_idx),
        "page_table": index_array(page_table),
    }
    return k_cache, v_cache, options


def rotary(cos: Tensor | None, sin: Tensor | None, interleaved: bool, masks: Options) -> Options:
    """Queries take successive positions only under a causal, window or chunk mask."""
    if cos is None and sin is None:
        return {}
    if cos is not None and sin is not None and cos.element_size() == 1:  # fp8, to match q
        cos, sin = cos.bfloat16(), sin.bfloat16()
    return {
        "rotary_cos": cos,
        "rotary_sin": sin,
        "rotary_interleaved": bool(interleaved),
        "rotary_fixed_query": not (masks["causal"] or masks["window"] or masks.get("chunk")),
    }


def heads_first(lse: Tensor) -> Tensor:
    """(batch, heads, tokens) or (heads, tokens). Rapt stores it so, and nothing is copied."""
    return lse.transpose(-1, -2)


def unbind(packed: Tensor, name: str, count: int) -> tuple[Tensor, ...]:
    """The tensors stacked along the axis before the heads."""
    if packed.ndim < 4 or packed.shape[-3] != count:
        raise ValueError(
            f"{name} must be (..., tokens, {count}, heads, dim), not {tuple(packed.shape)}"
        )
    return packed.unbind(-3)


def qkv_parts(qkv: Tensor, num_heads_q: int | None) -> tuple[int | slice, ...]:
    """Where q, k and v lie along the third axis: stacked, or joined along the heads."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        return 0, 1, 2
    heads = qkv.shape[2] if qkv.ndim == 4 else 0
    if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise ValueError(
            "qkv must be (batch, tokens, 3, heads, dim), or (batch, tokens, num_heads_q + 2 KV "
            f"heads, dim), not {tuple(qkv.shape)} with num_heads_q={num_heads_q}"
        )
    first_value = (heads + num_heads_q) // 2
    return slice(0, num_heads_q), slice(num_heads_q, first_value), slice(first_value, heads)


def backward(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    lse: Tensor,
    gradients: tuple[Tensor | None, Tensor | None, Tensor | None],
    options: Options,
) -> Tensor:
    """Writes the gradients for (dout, q, k, v, out), and returns each row's sum of dout * out."""
    d_q, d_k, d_v = gradients
    lse = lse.masked_fill(lse == torch.inf, -torch.inf).transpose(-1, -2)
    rapt.backward(*inputs, lse=lse, d_q=d_q, d_k=d_k, d_v=d_v, **options)
    dout, out = inputs[0].detach(), inputs[-1].detach()
    return heads_first((dout.float() * out).sum(-1))
