"""Self-attention over a sequence that is shared out among the ranks of a process group."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import rapt
from rapt.torch._autograd import frozen, gradient_of

from ._all_to_all import AllToAll, splits_heads
from ._layout import Geometry, cut, join, part_length
from ._peers import Peers
from ._ring import Ring

__all__ = ["attention", "gather", "shard"]

_SHARED_OPTIONS = frozenset(
    {"causal", "window", "chunk", "scale", "softcap", "alibi_slopes", "sinks", "out_dtype"}
    | {"dropout", "seed", "offset", "first_batch", "first_head", "deterministic"}
)
_LOCAL_OPTIONS = frozenset({"reserved_sms", "threads", "kernels"})


def shard(
    x: Tensor, *, layout: str = "contiguous", group: ProcessGroup | None = None, dim: int = -3
) -> Tensor:
    """A copy of this rank's tokens of a whole sequence. `dim` is the token axis."""
    peers = Peers(group)
    return torch.cat(cut(x, layout, peers.rank, peers.count, dim), dim)


def gather(
    x: Tensor, *, layout: str = "contiguous", group: ProcessGroup | None = None, dim: int = -3
) -> Tensor:
    """The whole sequence, from every rank's shard. A shard's gradient is the sum over the ranks."""
    peers = Peers(group)
    facts = {"the function": "gather", "x": _describe(x), "layout": layout, "dim": str(dim)}
    peers.agree(facts)
    return _Gather.apply(x, peers, layout, dim)  # type: ignore[no-any-return]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    strategy: str | None = None,
    layout: str = "contiguous",
    documents: Sequence[int] | Tensor | None = None,
    return_lse: bool = False,
    verify: bool = True,
    **options: Any,
) -> Any:
    """This rank's rows of `rapt.attention` over all ranks' tokens, with autograd.

    `strategy` is "ring" or "all_to_all", and `layout` "contiguous" or "zigzag". `documents` holds
    the offsets of packed sequences along the whole token axis. `verify=False` skips the check that
    the ranks' arguments agree. docs/distributed.md lists the options.
    """
    peers = Peers(group)
    options = {name: x for name, x in options.items() if x is not None}
    try:
        _check_call(q, k, v, options)
        geometry = _geometry(q, peers.count, layout, documents, options)
        strategy = _choose(strategy, q, k, geometry, options)
    except Exception as error:
        if verify:
            peers.agree({}, error)
        raise
    if verify:
        facts = {"the function": "attention", "q": _describe(q), "k": _describe(k)}
        facts |= {"v": _describe(v), "layout": layout, "documents": str(geometry.documents)}
        facts |= {name: _spell(options.get(name)) for name in sorted(_SHARED_OPTIONS)}
        peers.agree(facts | {"strategy": strategy, "return_lse": str(bool(return_lse))})
    if options.get("dropout") and "seed" not in options:
        options["seed"] = peers.from_first(torch.randint(2**63 - 1, (1,), device=q.device))
    sinks, out_dtype = options.pop("sinks", None), options.pop("out_dtype", q.dtype)
    # Backward must not see the caller advance a seed, or change anything else.
    options = {
        name: x.clone() if isinstance(x, Tensor) else frozen(x) for name, x in options.items()
    }
    tensors = {name: x for name, x in options.items() if isinstance(x, Tensor)}
    way = (Ring if strategy == "ring" else AllToAll)(peers, geometry, options)
    out, lse = _Attention.apply(q, k, v, sinks, out_dtype, way, tuple(tensors), *tensors.values())
    return (out, lse) if return_lse else out


def _describe(x: Tensor) -> str:
    gradient = " with a gradient" if x.requires_grad and torch.is_grad_enabled() else ""
    return f"{x.device.type} {x.dtype} {tuple(x.shape)}{gradient}"


def _spell(value: Any) -> str:
    """Equal options get equal text."""
    if isinstance(value, Tensor):
        return f"{_describe(value)} {value.tolist()}"
    if value is False:
        return "None"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_spell, value))})"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _check_call(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> None:
    for name in options.keys() - _SHARED_OPTIONS - _LOCAL_OPTIONS:
        raise TypeError(f"rapt.distributed.attention does not take {name!r}")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, but must be a PyTorch tensor")
        if x.element_size() == 1:
            raise TypeError(f"{name} is {x.dtype}, but must be fp32, fp16 or bf16")
    if q.dim() < 3 or q.shape[:-2] != k.shape[:-2] or 0 in q.shape:
        raise ValueError(
            f"q is {tuple(q.shape)} and k is {tuple(k.shape)}, but they must hold the same tokens, "
            "and at least one"
        )
    if q.dim() == 3:
        for name in ("sinks", "alibi_slopes"):
            if name in options and options[name].dim() > 1:
                raise ValueError(f"with packed tokens, {name} must be shaped (heads)")
    # The library refuses bad options here, while the other ranks can still be told.
    seed = {"seed": 0} if options.get("dropout") else {}
    rapt.plan_forward(q, k, v, **seed | options)


def _geometry(
    q: Tensor,
    ranks: int,
    layout: str,
    documents: Sequence[int] | Tensor | None,
    options: dict[str, Any],
) -> Geometry:
    tokens, ends = q.shape[-3], None
    part_length(layout, tokens * ranks, ranks)
    if documents is not None:
        if q.dim() != 3:
            raise ValueError(f"documents needs a packed q, (tokens, heads, dim), not {q.dim()}-D")
        values = documents.tolist() if isinstance(documents, Tensor) else documents
        ends = tuple(map(operator.index, values))
        if len(ends) < 2 or [0, *ends, tokens * ranks] != sorted([0, *ends, tokens * ranks]):
            raise ValueError(
                f"documents must be two or more offsets from 0 to {tokens * ranks}, the tokens of "
                f"all ranks, that never decrease, but is {ends!s:.200}"
            )
    sides = options.get("window", (None, None))
    left, right = (tokens * ranks if side is None else int(side) for side in sides)
    right = min(right, 0) if options.get("causal") else right
    return Geometry(layout, ranks, tokens, left, right, options.get("chunk"), ends)


def _choose(
    strategy: str | None, q: Tensor, k: Tensor, geometry: Geometry, options: dict[str, Any]
) -> str:
    heads, kv_heads, ranks, tokens = q.shape[-2], k.shape[-2], geometry.ranks, geometry.tokens
    possible = splits_heads(heads, kv_heads, ranks)
    if strategy not in (None, "ring", "all_to_all"):
        raise ValueError(f"strategy is {strategy!r}, but must be 'ring', 'all_to_all' or None")
    if strategy == "all_to_all" and not possible:
        raise ValueError(
            f"all_to_all cannot share {heads} heads and {kv_heads} KV heads among {ranks} ranks: "
            "the ranks must divide the heads, and divide or be a multiple of the KV heads"
        )
    if strategy or not possible:
        return strategy or "ring"
    view = geometry.widest_view()
    if options.get("causal") and geometry.layout == "contiguous" and view > tokens and ranks > 1:
        return "all_to_all"  # on the ring, the last rank would do up to twice the average work
    # Rows of keys or of queries that each rank receives.
    ring = kv_heads * min(view * (tokens // geometry.part), (ranks - 1) * tokens)
    exchange = (heads + max(kv_heads, ranks)) * tokens * (ranks - 1) / ranks
    return "ring" if ring <= exchange else "all_to_all"


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        out_dtype: torch.dtype,
        way: Ring | AllToAll,
        names: tuple[str, ...],
        *options: Tensor,
    ) -> tuple[Tensor, Tensor]:
        out, lse, saved = way.forward(q, k, v, sinks, out_dtype)
        ctx.save_for_backward(sinks, *saved)
        ctx.way, ctx.names = way, names
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        for name in compress(ctx.names, ctx.needs_input_grad[7:]):
            gradient_of(name)  # which refuses each of them
        # An unused output's gradient arrives as zeros, so every rank sends the same messages.
        sinks, *saved = ctx.saved_tensors
        gradients = ctx.way.backward(tuple(saved), sinks, d_out.contiguous(), d_lse)
        return *gradients, *[None] * (3 + len(ctx.names))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: Peers, layout: str, dim: int) -> Tensor:
        ctx.arguments = peers, layout, dim
        return join(peers.all_gather(x), layout, dim)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        peers, layout, dim = ctx.arguments
        ranks = peers.count
        shards = [torch.cat(cut(gradient, layout, rank, ranks, dim), dim) for rank in range(ranks)]
        return peers.all_to_all(torch.stack(shards)).sum(0), None, None, None
