"""Rotary embeddings: the modules `flash_attn.layers.rotary` and `flash_attn.ops.triton.rotary`,
which code that finds flash-attn often imports. They are plain PyTorch, and not fused.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _conventions as flash

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
]


def _table_rows(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return tokens + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    sequences = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    first_rows = offsets[sequences] if isinstance(offsets, Tensor) else offsets
    rows = tokens - cu_seqlens[sequences] + first_rows
    return rows.masked_fill(tokens >= cu_seqlens[-1], 0)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first `2 * cos.shape[-1]` dims of (batch, tokens, heads, dim), or of packed
    (tokens, heads, dim) with `cu_seqlens`. Token t takes row `seqlen_offsets + t` of the tables."""
    half = cos.shape[-1]
    if 2 * half > x.shape[-1] or sin.shape != cos.shape:
        raise ValueError(
            f"cos and sin must both be (positions, at most {x.shape[-1] // 2}), "
            f"not {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    rows = _table_rows(x, seqlen_offsets, cu_seqlens)
    cos, sin = (table[rows].unsqueeze(-2).float() for table in (cos, sin))
    pair_axis, pairs = (-1, (half, 2)) if interleaved else (-2, (2, half))
    a, b = x[..., : 2 * half].unflatten(-1, pairs).unbind(pair_axis)
    rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(-2)
    result = x if inplace else x.clone()
    result[..., : 2 * half] = rotated
    return result


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb` in the order of the original's kernel. `conjugate` turns the other way."""
    sin = -sin if conjugate else sin
    return apply_rotary_emb(x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens)


def _writable(x: Tensor) -> Tensor:
    """Autograd forbids writing into leaves and some views, so training rotates a copy."""
    return x.clone() if x.requires_grad and torch.is_grad_enabled() else x


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k, stacked or joined along the heads: in place, unless autograd records."""
    q_heads, k_heads, _ = flash.qkv_parts(qkv, num_heads_q)
    qkv = _writable(qkv)
    k_tables = (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    for heads, tables in ((q_heads, (cos, sin)), (k_heads, k_tables)):
        apply_rotary_emb(qkv[:, :, heads], *tables, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates the k of (batch, tokens, 2, heads, dim): in place, unless autograd records."""
    flash.unbind(kv, "kv", 2)
    kv = _writable(kv)
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables of rotary embeddings, and applies them. `scale_base` turns on xPos.

    Subclasses read the original's private tables, so those keep their names.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _pair_fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._pair_fractions(device)).reciprocal()

    @torch.inference_mode(False)  # the tables may serve training later
    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        held = self._cos_cached
        if (
            held is not None
            and seqlen <= len(held)
            and (held.device, held.dtype) == (device, dtype)
        ):
            return
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        rates = self.inv_freq
        if rates.dtype != torch.float32:  # the model was cast, and 16 bits are too few
            rates = self._compute_inv_freq(device)
        angles = positions * rates.to(positions.device)
        decay = angles.new_ones(())
        if self.scale_base is not None:
            ratios = (self._pair_fractions(device) + 0.4) / 1.4
            decay = ratios ** ((positions - seqlen // 2) / self.scale_base)
        tables = torch.stack([angles.cos(), angles.sin()])
        self._seq_len_cached = seqlen
        self._cos_cached, self._sin_cached = (tables * decay).to(dtype)
        self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The rotated `qkv`; or with `kv`, the first argument is q, and the result `(q, kv)`."""
        if max_seqlen is None:
            last = seqlen_offset.max() if isinstance(seqlen_offset, Tensor) else seqlen_offset
            max_seqlen = qkv.shape[1] + int(last)
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        q_tables = self._cos_cached, self._sin_cached
        k_tables = q_tables
        if self.scale_base is not None:
            k_tables = self._cos_k_cached, self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *q_tables, *k_tables, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(_writable(qkv), *q_tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *k_tables, self.interleaved, seqlen_offset)
