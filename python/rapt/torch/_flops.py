"""The operators' FLOP counts. As in PyTorch's own, a score counts even if a mask hides it."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from rapt import _buffers
from rapt._types import Named
from rapt.torch import _schema

# How many matrix products each operator makes over q's head dim, and how many over v's.
_PRODUCTS = {
    "attention": (1, 1),
    "attention_append": (1, 1),
    "attention_backward": (3, 2),
    "attention_tangent": (3, 3),
    "attention_backward_tangent": (7, 3),
}


def _values(x: Tensor | None) -> list[int] | None:
    return None if x is None or x.is_meta or is_fake(x) else x.tolist()


def _lengths(side: str, room: int, batch: int, options: Named) -> list[Any]:
    """Each sequence's, or the most that it can be if the arrays hold no values."""
    if lengths := _values(options.get(f"{side}_lengths")):
        return lengths
    bounds = _values(options.get(f"{side}_length_sums")) or _values(options.get(f"{side}_offsets"))
    if bounds:
        return [end - begin for begin, end in itertools.pairwise(bounds)]
    return [options.get(f"max_{side}_length") or room] * batch


def _pairs(q: Tensor, k: Tensor, tokens: int, options: Named) -> Any:
    offsets, table = options.get("q_offsets"), options.get("page_table")
    batch = len(offsets) - 1 if offsets is not None else q.shape[0] if q.ndim == 4 else 1
    rows = q.shape[tokens] * (1 if offsets is not None else batch)
    if (lists := options.get("key_indices")) is not None:
        return rows * lists.shape[-1] * (options.get("key_block") or 1)
    room = k.shape[tokens] * (1 if table is None else table.shape[1])
    if not any(name.endswith(("_offsets", "_lengths", "_sums")) for name in options):
        return rows * room
    queries, keys = (
        _lengths("q", q.shape[tokens], batch, options),
        _lengths("k", room, batch, options),
    )
    if (fresh := options.get("k_new")) is not None:
        added = _lengths("new", fresh.shape[tokens], batch, options)
        keys = [old + new for old, new in zip(keys, added, strict=True)]
    return min(sum(a * b for a, b in zip(queries, keys, strict=True)), rows * room)


def _count(name: str, *arguments: Any, out_val: Any = None, **settings: Any) -> Any:
    named, options = _schema.named(getattr(torch.ops.rapt, name).default, arguments, settings)
    q, k, v = named["q"], named["k"], named["v"]
    heads, tokens = (-3, -2) if options.get("heads_first") else (-2, -3)
    over_q, over_v = _PRODUCTS[name]
    dim_v = _buffers.FP8_ROW_VALUE_DIM if v.dtype == torch.uint8 else v.shape[-1]
    width = over_q * q.shape[-1] + (over_v + ("qv" in options)) * dim_v
    return 2 * _pairs(q, k, tokens, options) * q.shape[heads] * width


def register() -> None:
    for name in _PRODUCTS:
        packet, formula = getattr(torch.ops.rapt, name), partial(_count, name)
        flop_counter.register_flop_formula(packet, get_raw=True)(formula)
        # Rapt's first call may come inside a counter, which has copied the formulas already.
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(counter := getattr(mode, "counter", None), flop_counter.FlopCounterMode):
                counter.flop_registry.setdefault(packet, formula)
