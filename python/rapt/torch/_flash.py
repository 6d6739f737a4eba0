"""Rapt behind PyTorch's flash-attention operators, which torch.nn.attention.varlen calls.

Either library's backward can follow the other's forward, since both keep only the output and the
LSE. Their dropout masks differ, so a call with dropout stays with PyTorch in both passes.
"""

import warnings
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from rapt import _native
from rapt._types import Named
from rapt.torch._library import run_backward, run_forward, with_fast_rows
from rapt.torch._switch import state

# The memory of the LSEs that Rapt has made, so that it takes their backward after a block's end.
_made: WeakSet[torch.UntypedStorage] = WeakSet()


def _options(a: Named) -> Named | None:
    """From the arguments by name. None if the call uses what only PyTorch has."""
    if a["dropout_p"] or a.get("return_debug_mask"):
        return None
    if any(a.get(name) is not None for name in ("alibi_slopes", "block_table", "num_splits")):
        return None
    sides = (a.get("window_size_left"), None if a["is_causal"] else a.get("window_size_right"))
    options = {
        "scale": a.get("scale"),
        "causal": a["is_causal"],
        "window": tuple(None if side is None or side < 0 else side for side in sides),
        "k_lengths": a.get("seqused_k"),
    }
    if a["query"].ndim == 3:
        options |= {"q_offsets": a["cum_seq_q"], "k_offsets": a["cum_seq_k"]}
        options |= {"max_q_length": a["max_q"], "max_k_length": a["max_k"]}
    return options


def _forward(a: Named, options: Named) -> tuple[Tensor, ...]:
    q, k, v = a["query"], a["key"], a["value"]
    out = torch.empty_like(q) if q.shape[-1] == v.shape[-1] else True
    results = run_forward(q, k, v, {"out": out, "lse": True}, options)
    # flash-attention's backward needs +inf for a row that sees no key.
    lse = results["lse"].transpose(-1, -2).nan_to_num_(torch.nan, torch.inf, torch.inf)
    _made.add(lse.untyped_storage())
    state.may_recompute = True
    words = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
    return results["out"], lse, *words, q.new_empty(0)


def _backward(a: Named, options: Named) -> tuple[Tensor, ...]:
    q, k, v = a["query"], a["key"], a["value"]
    gradients = {"d_q": torch.empty_like(q), "d_k": torch.empty_like(k), "d_v": torch.empty_like(v)}
    given = {"d_out": with_fast_rows(a["grad_out"]), "out": a["out"]}
    run_backward(q, k, v, given | gradients | {"lse": a["logsumexp"].mT}, options, None)
    return tuple(gradients.values())


def kernel(
    run: Any, names: list[str], onward: Any, keys: Any, *arguments: Any, **keywords: Any
) -> Any:
    a = dict(zip(names, arguments, strict=False)) | keywords
    is_ours = run is _backward and a["logsumexp"].untyped_storage() in _made
    options = _options(a) if is_ours or state.is_on() else None
    if options is not None:
        try:
            return run(a, options)
        except (_native.UnsupportedError, TypeError, ValueError):
            if onward is None:
                raise
    if onward is None:
        raise NotImplementedError(
            "PyTorch has no flash attention on this device; Rapt's needs rapt.torch.enable(), and "
            "takes no dropout, ALiBi or debug mask here"
        )
    return onward.call_boxed(keys, *arguments, **keywords)


def install(registry: torch.library.Library) -> None:
    aten = torch.ops.aten
    passes = (
        (aten._flash_attention_forward, _forward),
        (aten._flash_attention_backward, _backward),
    )
    for packet, run in passes:
        operator = packet.default
        names = [argument.name for argument in operator._schema.arguments]
        # PyTorch's ROCm kernels keep their LSE in another shape.
        for key in ("CPU",) if torch.version.hip else ("CPU", "CUDA"):
            has_own = operator.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, key))
            onward = torch.library.get_kernel(operator, key) if has_own else None
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                own = partial(kernel, run, names, onward)
                registry.impl(operator, own, key, with_keyset=True, allow_override=True)
