"""Jagged nested tensors, whose values and offsets are Rapt's packed layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The public nested_tensor_from_jagged refuses to be traced inside another operator.
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

from rapt._types import Named


def is_jagged(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.jagged


def _token_axis(options: Named) -> int:
    return 2 if options.get("heads_first") else 1


def _sequences(side: str, name: str, x: Any, options: Named) -> Named:
    if not is_jagged(x):
        return {}
    if x.ndim != 4 or x._ragged_idx != _token_axis(options):
        raise ValueError(f"{name} has shape {x.shape}; it must have 4 axes, and ragged tokens")
    found = {f"{side}_offsets": x.offsets(), f"{side}_lengths": x.lengths()}
    for option in found:
        if options.get(option) is not None:
            raise ValueError(f"{name} is jagged, so it has its own {option}")
    longest = options.get(f"max_{side}_length")
    return found | {f"max_{side}_length": x._maybe_max_seqlen if longest is None else longest}


def attention(
    attend: Callable[..., Any], q: Any, k: Any, v: Any, extras: tuple[str, ...], options: Named
) -> Any:
    """`attend` takes the same arguments, with packed tensors."""
    if is_jagged(k) != is_jagged(v) or k.shape[:3] != v.shape[:3]:
        raise ValueError(f"k and v must have the same offsets, but are {k.shape} and {v.shape}")
    for name in ("bias", "mask", "block_mask"):
        if options.get(name) is not None:
            raise ValueError(f"jagged tensors take no {name}; pass their values and offsets")
    own = options | _sequences("q", "q", q, options) | _sequences("k", "k", k, options)
    results = attend(*[x.values() if is_jagged(x) else x for x in (q, k, v)], extras, own)
    if not is_jagged(q):
        return results

    def as_q(x: Tensor) -> Any:
        bounds = q._maybe_min_seqlen, q._maybe_max_seqlen
        layout = q.offsets(), q.lengths(), _token_axis(options)
        return nested_view_from_values_offsets_lengths(x, *layout, *bounds)

    if not extras:
        return as_q(results)
    pairs = zip(("out", *extras), results, strict=True)
    return tuple([as_q(x) if name in ("out", "lse") else x for name, x in pairs])
