"""The public functions on tensors. rapt/_numpy.py has the same names for arrays.

Plain tensors go straight to the extension. Whatever must see each operator (the compiler, a tensor
subclass, a dispatch mode, torch.func) gets the `rapt::` operators.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import rapt
from rapt import _batches, _buffers, _functions, _native
from rapt._types import Named
from rapt.torch import _autograd, _flops, _forward_mode, _jagged, _operators, _vmap
from rapt.torch._derivatives import is_transformed
from rapt.torch._library import (
    AUTOCAST,
    DISPATCH,
    GRAD,
    PROFILED,
    autocast,
    backward_options,
    library,
    mark_written,
    needs_of,
    run_backward,
    run_forward,
)

__all__ = [
    "attention",
    "attention_with_functions",
    "backward",
    "backward_options",
    "expand",
    "forward",
    "in_order_of",
    "library",
    "mask_options",
    "merge",
    "permute",
    "stack",
]

_vmap.register()
_flops.register()


def stack(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(parts))


def expand(array: Tensor, shape: tuple[int, ...]) -> Tensor:
    return array.expand(shape)


def permute(array: Tensor, order: list[int]) -> Tensor:
    return array.permute(order)


def mask_options(mask: Any) -> Named:
    _buffers.check_axes("attn_mask", mask)
    return {"mask" if mask.dtype == torch.bool else "bias": mask}


def in_order_of(query: Tensor, out: Tensor) -> Tensor:
    """Store `out` in query's order of axes. It is already so unless the batch lies further in."""
    if query.is_nested or query.is_contiguous() or query.ndim != 4:
        return out
    if out.shape[:-1] != query.shape[:-1]:
        return out
    batch, heads, tokens, _ = query.stride()
    if not (0 < batch < heads or 0 < batch < tokens):
        return out
    order = [2, 1, 3] if 0 < heads < tokens else [1, 2, 3]
    order.insert(2 if batch < heads and batch < tokens else 1, 0)
    return out.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def _needs_function(*tensors: Tensor) -> bool:
    """Whether the gradient must be an autograd.Function's: torch.func cannot use an operator's."""
    if not is_transformed():
        return False
    if is_dynamo_compiling():
        if any(torch._C._functorch.is_batchedtensor(x) for x in tensors):
            return False  # vmap can
        torch._dynamo.graph_break("Rapt's attention under torch.func runs eagerly")
    return True


def _report_faults(results: Named, options: Named) -> None:
    if "faults" in results:
        options["faults"].bitwise_or_(results["faults"].reshape(options["faults"].shape))


def _through_operator(
    q: Tensor, k: Tensor, v: Tensor, extras: tuple[str, ...], options: Named
) -> Named:
    _buffers.check_inputs(q, k, v)
    if options.get("k_new") is not None:
        tensors = [x for x in (q, k, v, *options.values()) if isinstance(x, Tensor)]
        if is_transformed() or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            raise _native.UnsupportedError(
                "appending to a cache has no gradient or torch.func rule; use torch.no_grad()"
            )
    if _needs_function(q, k, v):
        extras += () if options.get("faults") is None else ("faults",)
        results = _forward_mode.attend(extras, options | {"q": q, "k": k, "v": v})
    else:
        results = _operators.call_forward(q, k, v, extras, options)
    _report_faults(results, options)
    return results


def attention(q: Tensor, k: Tensor, v: Tensor, extras: tuple[str, ...], options: Named) -> Any:
    if q.ndim > 4:
        return _batches.attention(rapt.torch._calls, q, k, v, extras, options)  # type: ignore[attr-defined]
    if extras or is_dynamo_compiling():
        needs = needs_of(q, k, v, options)
    else:
        needs = _native.attend(q, k, v, options)
        if type(needs) is not int:
            return needs
        if needs == GRAD and _autograd.is_plain(options):
            return _autograd.attend_plainly(q, k, v, options)
    if needs & DISPATCH and (_jagged.is_jagged(q) or _jagged.is_jagged(k)):
        return _jagged.attention(attention, q, k, v, extras, options)
    if needs & AUTOCAST:
        q, k, v = autocast(q, k, v, options)
    options = _buffers.seeded(library, q, options)
    kept = (
        (*extras, "dropout_state")
        if "dropout" in options and _buffers.may_drop(options)
        else extras
    )
    if needs & DISPATCH:
        results = _through_operator(q, k, v, kept, options)
    elif needs & GRAD:
        if not (extras or needs & PROFILED) and _autograd.is_plain(options):
            return _autograd.attend_plainly(q, k, v, options)
        results = _autograd.apply(_autograd.RaptAttention, q, k, v, kept, options)
    else:
        results = run_forward(q, k, v, dict.fromkeys(("out", *extras), True), options)
    if extras:
        return (results["out"], *[results[name] for name in extras])
    return results["out"]


def attention_with_functions(
    q: Tensor, k: Tensor, v: Tensor, extras: tuple[str, ...], options: Named
) -> Any:
    if is_dynamo_compiling() and _functions.has_callable(options):
        from rapt.torch import _mods_in_graph

        return _mods_in_graph.attention(q, k, v, extras, options)
    return attention(q, k, v, extras, _functions.expanded(q, options))


def _fitted(name: str, result: Tensor, buffer: Tensor) -> Tensor:
    """The result as the caller's buffer takes it."""
    over_batch = name == "max_logit" and buffer.shape != result.shape
    value = result.amax(0, keepdim=buffer.ndim == 2) if over_batch else result
    if buffer.shape != value.shape:
        raise ValueError(f"{name} has shape {tuple(buffer.shape)}; it must be {tuple(value.shape)}")
    if any(size > 1 and not step for size, step in zip(value.shape, buffer.stride(), strict=True)):
        raise ValueError(f"{name} is written, so it cannot be an expanded view")
    return value


def _fit_all(results: Named, requests: Named) -> Named:
    buffers = [name for name in results if isinstance(requests.get(name), Tensor)]
    return {name: _fitted(name, results[name], requests[name]) for name in buffers}


def _deliver(results: Named, requests: Named, options: Named) -> Named:
    """Copy an operator's results into the caller's buffers: into all of them, or into none."""
    delivered = {name: x for name, x in results.items() if requests.get(name) is True}
    for name, value in _fit_all(results, requests).items():
        delivered[name] = requests[name].copy_(value)
    _report_faults(results, options)
    return {**delivered, "kernels": ()}


def _mark_buffers(requests: Named, names: Any) -> None:
    written = [requests[name] for name in names if isinstance(requests.get(name), Tensor)]
    if written:
        mark_written(written)


def forward(q: Tensor, k: Tensor, v: Tensor, requests: Named, options: Named) -> Named:
    needs = needs_of(q, k, v, (requests, options))
    options = _buffers.seeded(library, q, options)
    if not needs & DISPATCH:
        results = run_forward(q, k, v, requests, options)
        _mark_buffers(requests, requests)
        return results
    names = [name for name, request in requests.items() if _operators.is_requested(request)]
    _buffers.check_out(requests["out"], options.get("out_dtype"))
    if isinstance(requests["out"], Tensor):
        options = {**options, "out_dtype": requests["out"].dtype}
    if options.get("k_new") is not None:  # a refusal must come before the cache is written
        given = {name: True for name in ("out", *names) if name != "workspace"}
        _fit_all(_buffers.for_forward(library, q, k, v, given, options), requests)
    with torch.no_grad():
        return _deliver(_operators.call_forward(q, k, v, names, options), requests, options)


def backward(q: Tensor, k: Tensor, v: Tensor, requests: Named, options: Named, dtype: Any) -> Named:
    if not needs_of(q, k, v, (requests, options)) & DISPATCH:
        results = run_backward(q, k, v, requests, options, dtype)
        _mark_buffers(requests, _buffers.GRADIENTS)
        return results
    # The operator gives one type. fp32 serves every buffer, since copying rounds it just once.
    inputs = {"d_q": q, "d_k": k, "d_v": v, "d_bias": options.get("bias")}
    inputs["d_sinks"] = options.get("sinks")
    wide = any(
        getattr(requests.get(name), "dtype", None) == torch.float32 for name in _buffers.GRADIENTS
    )
    with torch.no_grad():
        own = torch.float32 if wide else dtype
        results = _operators.call_backward(q, k, v, requests, options, own)
        for name, like in inputs.items():
            if requests[name] is True and like is not None:
                results[name] = results[name].to(dtype or like.dtype)
        return _deliver(results, requests, options)


def merge(outs: Tensor, lses: Tensor, out: Any, lse: Any, dtype: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(lses, Tensor):
        raise TypeError(f"lses must be a PyTorch tensor, as outs is, not {type(lses).__name__}")
    needs = needs_of(outs, lses, lses, {"out": out, "lse": lse})
    if out is None and lse is None and needs & (GRAD | DISPATCH):
        if _needs_function(outs, lses):
            out, lse = _autograd.RaptTransformedMerge.apply(outs, lses, dtype)
        else:
            out, lse = _operators.merge(outs, lses, out_dtype=dtype)
        return out, lse
    out, lse = _buffers.for_merge(library, outs, lses, out, lse, dtype)
    if not needs & DISPATCH:
        _native.merge(outs, lses, out, lse)
        mark_written((out, lse))
        return out, lse
    with torch.no_grad():
        merged = _operators.merge(outs, lses, out_dtype=out.dtype)
        _deliver({"out": merged[0], "lse": merged[1]}, {"out": out, "lse": lse}, {})
    return out, lse
