"""FlashAttention-2's single passes, for ring-flash-attn and diffusers, and its forms of results.

ring-flash-attn fills arguments by name from the signatures, so they are exactly the original's.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

import rapt
from rapt._buffers import may_drop

from . import _conventions as flash
from ._conventions import Options, Window

ForwardResult = tuple[Tensor, Tensor, Tensor, Tensor]

_TOKEN_ROUNDING = 128  # of S_dmask and softmax_d


def common_options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool = False,
) -> Options:
    return {
        **flash.band(causal, window_size),
        **flash.scores(softmax_scale, softcap, deterministic),
        "dropout": dropout_p,
        "alibi_slopes": alibi_slopes,
    }


def varlen_options(
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor | None,
) -> Options:
    options = flash.packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None:  # the keys are not packed, and their offsets only give lengths
        options["k_length_sums"] = options.pop("k_offsets")
        options["page_table"] = flash.index_array(block_table)
    return options


def softmax_lse(lse: Tensor) -> Tensor:
    """FlashAttention-2 marks a row that sees no key with +inf."""
    lse = flash.heads_first(lse)
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _get_block_size_n(device: object, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The width of the key blocks that share a maximum in S_dmask: here, a whole row."""
    return 1 << 28


def _sequence_tokens(offsets: Tensor, packed: bool, stated: int | None) -> tuple[Tensor, Tensor]:
    """(batch, longest sequence): where each token lies along its axis, and whether it exists."""
    lengths = offsets.diff()
    steps = torch.arange(max([stated or 0, *lengths.tolist()]), device=offsets.device)
    exists = steps < lengths[:, None]
    return (offsets[:-1, None] * packed + steps) * exists, exists


def _by_sequence(scores: Tensor, options: Options) -> Tensor:
    """(batch, heads, longest, longest) from the (heads, Sq, Sk) of a packed call."""
    packed = "k_offsets" in options
    key_offsets = options["k_offsets" if packed else "k_length_sums"]
    rows, real_rows = _sequence_tokens(options["q_offsets"], True, options["max_q_length"])
    columns, real_columns = _sequence_tokens(key_offsets, packed, options["max_k_length"])
    real = real_rows[:, None, :, None] & real_columns[:, None, None, :]
    if not scores.numel():
        scores = scores.new_zeros(len(scores), 1, 1)
    picked = scores[:, rows[:, :, None], columns[:, None, :]].transpose(0, 1)
    return picked.masked_fill(~real, 0)


def signed_probabilities(
    probs: Tensor, kept: Tensor, dtype: torch.dtype, options: Options
) -> Tensor:
    """S_dmask: exp(s - the row's largest s), negative where dropped, in a padded layout."""
    probs = probs.detach()
    if "q_offsets" in options:
        probs, kept = _by_sequence(probs, options), _by_sequence(kept, options)
    if probs.numel():
        probs = probs / probs.amax(-1, keepdim=True).clamp(min=torch.finfo(probs.dtype).tiny)
    rows_short, columns_short = (-size % _TOKEN_ROUNDING for size in probs.shape[-2:])
    return pad(torch.where(kept, probs, -probs).to(dtype), (0, columns_short, 0, rows_short))


def _forward(
    q: Tensor, k: Tensor, v: Tensor, return_softmax: bool, options: Options
) -> ForwardResult:
    debug = bool(return_softmax and may_drop(options))
    result = rapt.forward(q, k, v, lse=True, probs=debug, dropout_mask=debug, **options)
    s_dmask = q.new_empty(0)
    if debug:
        s_dmask = signed_probabilities(result.probs, result.dropout_mask, q.dtype, options)
    rng_state = result.dropout_state
    if rng_state is None:
        rng_state = q.new_zeros(2, dtype=torch.int64)
    return result.out, softmax_lse(result.lse), s_dmask, rng_state


def _backward(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    lse: Tensor,
    gradients: tuple[Tensor | None, Tensor | None, Tensor | None],
    rng_state: Tensor | None,
    options: Options,
) -> Tensor:
    if may_drop(options):
        if rng_state is None:
            raise ValueError("rng_state, from the forward pass, is needed when dropout_p > 0")
        options["dropout_state"] = rng_state
    return flash.backward(inputs, lse, gradients, options)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> ForwardResult:
    """`(out, lse, S_dmask, rng_state)`, without autograd."""
    window = (window_size_left, window_size_right)
    options = common_options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    return _forward(q, k, v, return_softmax, options)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> ForwardResult:
    """The packed `_flash_attn_forward`. Unused rows are zeroed whatever `zero_tensors` says."""
    window = (window_size_left, window_size_right)
    options = common_options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options |= varlen_options(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table)
    if leftpad_k is not None or seqused_k is not None:
        if return_softmax and dropout_p:
            raise rapt.UnsupportedError("return_softmax cannot be used with leftpad_k or seqused_k")
        ends = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        options |= flash.key_span(ends, leftpad_k)
        options.pop("k_length_sums", None)
    options["splits"] = flash.splits(num_splits)
    return _forward(q, k, v, return_softmax, options)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Overwrites dq, dk and dv. `out` and `softmax_lse` may cover more keys than `k` holds."""
    window = (window_size_left, window_size_right)
    options = common_options(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic
    )
    sums = _backward((dout, q, k, v, out), softmax_lse, (dq, dk, dv), rng_state, options)
    return pad(sums, (0, -q.shape[1] % _TOKEN_ROUNDING))


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """The packed `_flash_attn_backward`. Unused rows are zeroed whatever `zero_tensors` says."""
    window = (window_size_left, window_size_right)
    options = common_options(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic
    )
    options |= flash.packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    sums = _backward((dout, q, k, v, out), softmax_lse, (dq, dk, dv), rng_state, options)
    # Sequence b's sums start at cu_seqlens_q[b] + 128 b.
    tokens = torch.arange(q.shape[0], device=q.device)
    sequences = torch.searchsorted(cu_seqlens_q[1:].contiguous(), tokens, right=True)
    spaced = sums.new_zeros(q.shape[1], q.shape[0] + _TOKEN_ROUNDING * (len(cu_seqlens_q) - 1))
    return spaced.index_copy_(1, tokens + _TOKEN_ROUNDING * sequences, sums)
