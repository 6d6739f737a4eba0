"""Puts the attention weights of `output_attentions` into the autograd graph, as eager's are."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def _outside_checkpoints() -> AbstractContextManager[Any]:
    """A rerun layer may not know that weights were asked for, and must save the same tensors."""
    if torch.compiler.is_compiling():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def _by_row(pairs: Tensor, batch: int) -> Tensor:
    """(batch, heads, queries, keys), also from a call that packed all rows into one."""
    if pairs.ndim == 4:
        return pairs
    blocks = pairs.reshape(len(pairs), batch, pairs.shape[1] // batch, batch, -1)
    return blocks.diagonal(dim1=1, dim2=3).movedim(-1, 0)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x.repeat_interleave(heads // x.shape[2], 2).float()


def _one_with_slope(logits: Tensor) -> Tensor:
    """exp(logits - their present value)."""
    return (logits - logits.detach()).nan_to_num(0.0).exp()


def _differentiable(probs: Tensor, q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """Rapt's probabilities with the softmax's gradient. Their zeros stand for every mask."""
    scale, cap, bias, sinks = (options.get(name) for name in ("scale", "softcap", "bias", "sinks"))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), _for_each_head(k, q.shape[2])).float()
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    terms = probs * _one_with_slope(cap * (scores / cap).tanh() if cap else scores)
    if bias is not None and bias.requires_grad:
        terms = terms * _one_with_slope(bias)
    rest = 1 - probs.sum(-1, keepdim=True)  # the sink's share, or all of a row without keys
    if sinks is not None:
        rest = rest * _one_with_slope(sinks)[..., None, None]
    return terms / (terms.sum(-1, keepdim=True) + rest)


def with_weights(
    out: Tensor,
    probs: Tensor,
    kept: Tensor | None = None,
    *,
    inputs: tuple[Tensor, Tensor, Tensor],
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """`out` and the weights after dropout. A loss on the weights reaches q and k, and a loss on
    `out` reaches the weights, which attribution methods read."""
    q, k, v = inputs
    with _outside_checkpoints():
        probs = _by_row(probs, len(q))
        if out.requires_grad:
            probs = _differentiable(probs, q, k, options)
        if kept is not None:
            probs = probs * _by_row(kept, len(q)) / (1 - options["dropout"])
        probs = probs.to(out.dtype)
        if not out.requires_grad:
            return out, probs
        # The difference is zero, and so is its gradient below `weights`: Rapt's backward has that.
        weights = probs.clone()
        values = _for_each_head(v.detach(), q.shape[2])
        nothing = torch.einsum("bhqk,bkhd->bqhd", (weights - probs).float(), values)
        return out + nothing.to(out.dtype), weights
