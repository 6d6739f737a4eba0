"""A mask of no known structure, as a mask function for Rapt's kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask

import rapt
from rapt.torch import _mods

from ._documents import is_readable

# Up to here a dense mask is small, and spares a GPU the compiling of a kernel.
MOST_DENSE_PAIRS = 1 << 20


def _check_limits(text: str, captured: dict[str, Any]) -> None:
    q = torch.empty(1, 1, 1, 8, dtype=torch.float32, device="cpu")
    stand_ins = {
        name: q.new_empty((1,) * x.ndim, dtype=x.dtype) if isinstance(x, Tensor) else x
        for name, x in captured.items()
    }
    rapt.plan_forward(q, q, q, mask_mod=text, captured=stand_ins, kernels="")


def traced_options(
    mask_function: Callable[..., Any],
    q_offset: int | Tensor,
    kv_offset: int,
    attention_mask: Tensor | None,
    like: Tensor,
) -> dict[str, Any] | None:
    """None if the mask, which is shaped as `like`, is better built, or cannot be traced."""
    if not is_readable(like) or like.shape[2] * like.shape[3] <= MOST_DENSE_PAIRS:
        return None
    padding = prepare_padding_mask(attention_mask, like.shape[3], kv_offset)

    def keeps(b: Any, h: Any, i: Any, j: Any) -> Any:
        key = j + kv_offset
        seen = mask_function(b, h.new_zeros(()), i + q_offset, key)
        return seen if padding is None else seen & (padding[b, key] != 0)

    try:
        traced = _mods.traced(like, {"mask_mod": keeps})
        _check_limits(traced["mask_mod"], traced["captured"])
    except (rapt.UnsupportedError, TypeError, ValueError):
        return None
    return {**traced, "align": "top_left"}
