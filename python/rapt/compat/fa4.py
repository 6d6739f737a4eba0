"""FlashAttention-4's interface, the module `flash_attn.cute`, on Rapt.

`pack_gqa`, `min_seqlen_k` and the scheduler metadata only tune the original's kernels. Rapt makes
those choices itself, so they are accepted and change nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import rapt

from . import _block_lists
from . import _conventions as flash
from ._conventions import Options

__version__ = "4.0.0"
__all__ = ["flash_attn_func", "flash_attn_varlen_func"]

Window = tuple[int | None, int | None]
Result = tuple[Tensor, Tensor | None]
Modifier = Callable[..., Any]

_CUTE_CODE = "it belongs to CuTe-DSL code, which Rapt cannot run; pass rapt.attention a function"
_REFUSALS = {
    **dict.fromkeys(("score_mod", "score_mod_bwd", "mask_mod"), _CUTE_CODE),
    **dict.fromkeys(("aux_tensors", "aux_scalars"), _CUTE_CODE),
    "gather_kv_indices": "pass them to rapt.attention as key_indices",
}


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, (list, tuple)) and not value):
            raise rapt.UnsupportedError(f"{name} is not supported: {_REFUSALS[name]}")


def _band(causal: bool, window_size: Window) -> Options:
    """None is unbounded and a negative side is an offset, but an empty window means no mask."""
    left, right = (int(side) if isinstance(side, Tensor) else side for side in window_size)
    right = 0 if causal else right
    if left is not None and right is not None and left + right < 0:
        return {"causal": bool(causal)}
    window = (left, None if right == 0 else right)
    return {"causal": right == 0, "window": None if window == (None, None) else window}


def _lengths(used: Tensor | None, offsets: Tensor | None) -> Tensor | None:
    return offsets.diff() if used is None and offsets is not None else used


def _varlen_blocks(lists: Sequence[Any], v: Tensor, options: Options) -> Options:
    q_lengths, k_lengths = (
        _lengths(options[f"{x}_lengths"], options.get(f"{x}_offsets")) for x in "qk"
    )
    keys = v.shape[-3] * (1 if options["page_table"] is None else options["page_table"].shape[1])
    if not _block_lists.are_packed(lists):
        if options.get("q_offsets") is not None or options.get("k_offsets") is not None:
            raise ValueError("packed sequences need block_sparse_tensors.cu_total_m_blocks")
        return _block_lists.of_batch(lists, keys)
    if q_lengths is None:
        raise ValueError("block_sparse_tensors.cu_total_m_blocks needs cu_seqlens_q or seqused_q")
    k_lengths = torch.full_like(q_lengths, keys) if k_lengths is None else k_lengths
    return _block_lists.of_packed(lists, q_lengths, k_lengths)


def _attend(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None,
    sinks: Tensor | None,
    return_lse: bool,
    options: Options,
) -> Result:
    latent = qv is not None
    if q is None and k is None:  # latent attention with no positional part
        q, k, qv = qv, v, None
    inputs = (q, k, v, qv, sinks)
    trains = any(tensor is not None and tensor.requires_grad for tensor in inputs)
    if not (return_lse or trains):
        return rapt.attention(q, k, v, qv=qv, sinks=sinks, **options), None
    out, lse = rapt.attention(q, k, v, qv=qv, sinks=sinks, return_lse=True, **options)
    lse = lse.contiguous() if latent else flash.heads_first(lse)
    return out, lse if return_lse else lse.detach()


def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Modifier | None = None,
    score_mod_bwd: Modifier | None = None,
    mask_mod: Modifier | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    block_sparse_tensors: Sequence[Any] | None = None,
    block_sparse_tensors_bwd: Sequence[Any] | None = None,
    return_lse: bool = False,
) -> Result:
    """Attention on (batch, tokens, heads, dim): always `(out, lse)`.

    `lse` is None unless it is asked for or an input needs a gradient. Backward uses the forward
    block lists, of which `block_sparse_tensors_bwd` is only the transpose.
    """
    _refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    _refuse(aux_tensors=aux_tensors, aux_scalars=aux_scalars, gather_kv_indices=gather_kv_indices)
    if block_sparse_tensors is None and block_sparse_tensors_bwd is not None:
        raise ValueError("block_sparse_tensors_bwd needs block_sparse_tensors")
    options = _band(causal, window_size) | flash.scores(softmax_scale, softcap, deterministic)
    if block_sparse_tensors is not None:
        options |= _block_lists.of_batch(block_sparse_tensors, v.shape[-3])
    options["splits"] = flash.splits(num_splits)
    return _attend(q, k, v, qv, learnable_sink, return_lse, options)


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Modifier | None = None,
    score_mod_bwd: Modifier | None = None,
    mask_mod: Modifier | None = None,
    block_sparse_tensors: Sequence[Any] | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    return_lse: bool = False,
    scheduler_metadata: object = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
) -> Result:
    """`flash_attn_func` on packed, padded or paged sequences.

    `seqlen_k_per_split` exists to keep a row's bits independent of its batch, so it turns on
    Rapt's invariant mode, which chooses its own splits.
    """
    _refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    _refuse(aux_tensors=aux_tensors, aux_scalars=aux_scalars, gather_kv_indices=gather_kv_indices)
    options = flash.packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options["q_lengths"] = flash.index_array(seqused_q)
    options["k_lengths"] = flash.index_array(seqused_k)
    options["page_table"] = flash.index_array(page_table)
    options |= _band(causal, window_size) | flash.scores(softmax_scale, softcap, deterministic)
    if block_sparse_tensors is not None:
        options |= _varlen_blocks(block_sparse_tensors, v, options)
    if seqlen_k_per_split is None:
        options["splits"] = flash.splits(num_splits)
    else:
        options["invariant"] = True
    return _attend(q, k, v, qv, learnable_sink, return_lse, options)
