"""Runs an operator's kernel for Inductor's code, which has already settled autograd and autocast.

A compiled step of small layers is bound by the host, so the commonest calls skip the decoding too.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rapt import _native
from rapt.torch._library import DISPATCH, run_backward, run_forward, with_fast_rows

Kernel = Callable[..., Any]

# Each of these arguments is the option of its name, and changes no result's shape or type.
_PLAIN = frozenset(("causal", "heads_first", "scale", "align", "softcap", "deterministic"))
_USUAL_GRADIENTS = {text: text.split() for text in ("d_q d_k d_v", "d_q d_k d_v d_bias")}


def any_call(operator: Any, kernel: Kernel) -> Kernel:
    def call(first: Tensor, *others: Any, **settings: Any) -> Any:
        is_watched = _native.needs(first, first, first, dict(enumerate(others))) & DISPATCH
        return (operator if is_watched else kernel)(first, *others, **settings)

    return call


def plain_forward(otherwise: Kernel) -> Kernel:
    def call(q: Tensor, k: Tensor, v: Tensor, bias: Any = None, *others: Any, **named: Any) -> Any:
        options = {"bias": bias, **named}
        if others or not _PLAIN.issuperset(named) or _native.needs(q, k, v, options) & DISPATCH:
            return otherwise(q, k, v, bias, *others, **named)
        results = run_forward(q, k, v, {"out": True, "stats": True}, options)
        return [results["out"], results["stats"]]

    return call


def plain_backward(otherwise: Kernel) -> Kernel:
    def call(*tensors: Any, results: str = "", **named: Any) -> Any:
        d_out, out, stats, lse, d_lse, dropout_state, q, k, v, *bias = tensors
        requests = {"d_out": d_out, "out": out, "stats": stats, "lse": lse, "d_lse": d_lse}
        options = {"bias": bias[0] if bias else None, **named}
        names = _USUAL_GRADIENTS.get(results, [])
        is_plain = names and not bias[1:] and dropout_state is None and _PLAIN.issuperset(named)
        if not is_plain or _native.needs(q, k, v, (requests, options)) & DISPATCH:
            return otherwise(*tensors, results=results, **named)
        requests.update(dict.fromkeys(names, True), d_out=with_fast_rows(d_out))
        made = run_backward(q, k, v, requests, options, None)
        return [made[name] for name in names]

    return call
