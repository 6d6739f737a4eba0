"""Gradients, on each of the three roads into Rapt: direct, torch.func and the operators."""

import math
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor
from torch.utils._pytree import tree_map_only

from rapt import _buffers, _native
from rapt._types import Named
from rapt.torch import _derivatives, _operators, _schema, _tangent_operators
from rapt.torch._library import (
    DISPATCH,
    backward_options,
    needs_of,
    run_backward,
    run_forward,
    with_fast_rows,
)

_GRADIENT_OF = {name.removeprefix("d_"): name for name in _buffers.GRADIENTS}
_INPUTS = ("q", "k", "v", *_schema.FORWARD_ARGUMENTS)
_CONSTANTS = frozenset((type(None), bool, int, float, str))
_REMEDIES = {"scale": "; to learn it, multiply q by it and pass scale=1"}


def gradient_of(name: str) -> str:
    """Name the gradient of an input that needs one. An input that has none is refused here."""
    if name not in _GRADIENT_OF:
        raise _native.UnsupportedError(
            f"{name} requires a gradient, which Rapt cannot give it{_REMEDIES.get(name, '')}"
        )
    return _GRADIENT_OF[name]


def _remember(ctx: Any, inputs: Named, settings: Named, results: Named) -> Named:
    """Keep what backward needs, and return it. `inputs` has the tensors, q, k and v among them."""
    # The state stands for the seed and the offset, which the caller is free to advance.
    replaced = ("seed", "offset") if "dropout_state" in results else ()
    saved = {name: x for name, x in inputs.items() if name not in replaced}
    saved["out"], saved["stats"] = results["out"], results["stats"]
    if "t_out" in results:  # for the jvp, which under vmap must save what backward does
        saved = {name: x for name, x in saved.items() if name not in _tangent_operators.TANGENTS}
        saved["t_out"], saved["t_lse"] = results["t_out"], results["t_lse"]
    if replaced:
        saved["dropout_state"] = results["dropout_state"]
    ctx.save_for_backward(*saved.values())
    ctx.saved_names, ctx.result_names, ctx.settings = tuple(saved), tuple(results), settings
    ctx.mark_non_differentiable(*[x for name, x in results.items() if name not in ("out", "lse")])
    ctx.set_materialize_grads(False)
    return saved


def _gradients(ctx: Any, saved: Any, needed: list[str], incoming: Any) -> Named:
    """Return the named inputs' gradients. A checkpoint gives the saved tensors only once."""
    return _derivatives.for_each_seed(lambda own: _one_backward(ctx, saved, needed, own), incoming)


def _one_backward(ctx: Any, saved: Any, needed: list[str], incoming: Any) -> Named:
    pairs = zip(ctx.saved_names, saved, strict=True)
    options = {name: x for name, x in pairs if name not in ("t_out", "t_lse")}
    q, k, v, out = options.pop("q"), options.pop("k"), options.pop("v"), options.pop("out")
    _operators.check_differentiable(q, k, options)
    given = dict(zip(ctx.result_names, incoming, strict=True))
    requests = {
        "d_out": torch.zeros_like(out) if given["out"] is None else given["out"],
        "d_lse": given.get("lse"),
        "out": out,
        "stats": options.pop("stats"),
        "dropout_state": options.pop("dropout_state", None),
    }
    for name in needed:
        requests[gradient_of(name)] = True
    options.update(ctx.settings)
    if options.get("faults") is not None:  # forward has reported them
        options["faults"] = q.new_zeros(1, dtype=torch.int32)

    if not torch.is_grad_enabled() and not needs_of(q, k, v, (requests, options)) & DISPATCH:
        requests["d_out"] = with_fast_rows(requests["d_out"])
        results = run_backward(q, k, v, requests, options, None)
    elif torch.is_grad_enabled() or _derivatives.is_transformed():
        wanted = tuple(name for name in _buffers.GRADIENTS if name in requests)
        named = {name: x for name, x in requests.items() if name not in wanted}
        results = _derivatives.gradients({"q": q, "k": k, "v": v} | named | options, wanted)
    else:
        results = _operators.call_backward(q, k, v, requests, options, None)
    return {name: results[_GRADIENT_OF[name]] for name in needed}


class _Call:
    """A call's arguments other than its tensors, which autograd must be given one by one."""

    def __init__(self, names: tuple[str, ...], settings: Named, results: list[str]) -> None:
        self.names, self.settings, self.results = names, settings, results

    def options(self, tensors: tuple[Tensor, ...]) -> Named:
        return self.settings | dict(zip(self.names[3:], tensors[3:], strict=True))

    def remember(self, ctx: Any, tensors: Any, outputs: Any) -> Named:
        ctx.names = self.names
        inputs = dict(zip(self.names, tensors, strict=True))
        return _remember(ctx, inputs, self.settings, dict(zip(self.results, outputs, strict=True)))


def _function_backward(ctx: Any, *incoming: Any) -> Any:
    needed = list(compress(ctx.names, ctx.needs_input_grad[1:]))
    gradients = _gradients(ctx, ctx.saved_tensors, needed, incoming)
    return None, *map(gradients.get, ctx.names)


class RaptAttention(torch.autograd.Function):
    """For plain tensors. A separate setup_context would cost more than the rest of the call."""

    backward = staticmethod(_function_backward)

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        q, k, v = tensors[:3]
        results = run_forward(q, k, v, dict.fromkeys(call.results, True), call.options(tensors))
        outputs = tuple([results[name] for name in call.results])
        call.remember(ctx, tensors, outputs)
        return outputs


class RaptPlainAttention(torch.autograd.Function):
    """The commonest call, in the least Python: q, k and v are the only tensors, `out` the only
    result. Whatever is unusual about its backward goes the general way."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: Named) -> Any:
        results: Named = {"out": True, "stats": True}
        _native.run(False, q, k, v, results, options)
        ctx.save_for_backward(q, k, v, results["out"], results["stats"])
        ctx.settings = options
        return results["out"]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        saved = q, k, v, out, stats = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        own = {"d_out": d_out, "out": out, "stats": stats}
        if (
            torch.is_grad_enabled()
            or _native.needs(q, k, v, own)
            or is_legacy_batchedtensor(d_out)
            or k.itemsize == 1
        ):
            ctx.saved_names, ctx.result_names = ("q", "k", "v", "out", "stats"), ("out",)
            found = _gradients(ctx, saved, list(compress("qkv", wanted)), (d_out,))
            return *map(found.get, "qkv"), None
        own["d_out"] = with_fast_rows(d_out)
        own["d_q"], own["d_k"], own["d_v"] = wanted[0] or None, wanted[1] or None, wanted[2] or None
        _native.run(True, q, k, v, own, backward_options(ctx.settings))
        return own["d_q"], own["d_k"], own["d_v"], None


# Function.apply itself only looks for torch.func, which the caller has ruled out.
attend_plainly = super(torch.autograd.Function, RaptPlainAttention).apply


def is_plain(options: Named) -> bool:
    """Whether the options are values that cannot change before backward, with no dropout."""
    for x in options.values():
        if type(x) not in _CONSTANTS and not (type(x) is tuple and {*map(type, x)} <= _CONSTANTS):
            return False
    return not options.get("dropout")


class RaptTransformedAttention(torch.autograd.Function):
    """For torch.func and forward mode, which cannot use an operator's gradient.

    Given t_q, t_k and t_v, forward makes the tangents in the same pass, and jvp hands them on.
    """

    generate_vmap_rule = True
    backward = staticmethod(_function_backward)

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        q, k, v = tensors[:3]
        options = call.options(tensors)
        if "t_out" in call.results:
            named = options | {"q": q, "k": k, "v": v}
            results = _tangent_operators.call_forward(named, "lse" in call.results)
        else:
            results = _operators.call_forward(q, k, v, call.results, options)
        return tuple([results[name] for name in call.results])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_forward(*inputs[0].remember(ctx, inputs[1:], output).values())
        # Marking a mapped result as not differentiable has no effect, so it needs a tangent.
        pairs = zip(ctx.result_names, output, strict=True)
        ctx.mapped = {n: x.shape for n, x in pairs if is_batchedtensor(x) and x.is_floating_point()}

    @staticmethod
    def jvp(ctx: Any, _: None, *incoming: Any) -> Any:
        saved = dict(zip(ctx.saved_names, _derivatives.primals(ctx.saved_tensors), strict=True))
        given = {name: x for name, x in zip(ctx.names, incoming, strict=True) if x is not None}
        found = _derivatives.tangents(saved | ctx.settings, given)
        found = {"out": found["t_out"], "lse": found["t_lse"]}
        for name in ctx.mapped.keys() - found:
            found[name] = saved["stats"].new_zeros(ctx.mapped[name])
        return tuple(map(found.get, ctx.result_names))


def frozen(value: Any) -> Any:
    """A number or a pair as it is now, for backward: a caller may change a list or an array."""
    if isinstance(value, (tuple, list)):
        return tuple([frozen(side) for side in value])
    is_number = hasattr(value, "item") and math.prod(value.shape) == 1
    return value.item() if is_number else value


def apply(
    function: Any, q: Tensor, k: Tensor, v: Tensor, extras: tuple[str, ...], options: Named
) -> Named:
    """Run one of the two functions above, and name its results."""
    inputs, settings = {"q": q, "k": k, "v": v}, {}
    for name, value in options.items():
        if type(value) in _CONSTANTS or name == "faults":
            settings[name] = value
        elif isinstance(value, Tensor) and (
            name in _schema.TENSORS or value.requires_grad or function is not RaptAttention
        ):
            inputs[name] = value
        else:
            settings[name] = value if name in _schema.TENSORS else frozen(value)
    results = list(dict.fromkeys(("out", "stats", *extras)))
    outputs = function.apply(_Call(tuple(inputs), settings, results), *inputs.values())
    return dict(zip(results, outputs, strict=True))


def _remember_operator(ctx: Any, inputs: Any, keyword_only_inputs: Named, output: Any) -> None:
    options = _schema.from_operator(inputs[3:], keyword_only_inputs)
    tensors = dict(zip("qkv", inputs, strict=False))
    tensors.update((name, x) for name, x in options.items() if isinstance(x, Tensor))
    settings = {name: x for name, x in options.items() if name not in tensors}
    settings = tree_map_only(Tensor, torch.clone, settings)  # a pair's sides are not saved
    results = dict(zip(_operators.forward_results(keyword_only_inputs), output, strict=True))
    if "faults" in results:
        settings["faults"] = True
    _remember(ctx, tensors, settings, results)
    ctx.extra_names = _schema.extra_names(keyword_only_inputs)


def _operator_backward(ctx: Any, incoming: Any) -> Any:
    needs = ctx.needs_input_grad
    *own, extra = needs if isinstance(needs[-1], list) else (*needs, [])
    needed = [*compress(_INPUTS, own), *compress(ctx.extra_names, extra)]
    gradients = _gradients(ctx, ctx.saved_tensors, needed, incoming)

    def laid_out(names: Any, needs: Any) -> list[Tensor | None]:
        return [gradients[name] if need else None for name, need in zip(names, needs, strict=False)]

    return *laid_out(_INPUTS, own), *([laid_out(ctx.extra_names, extra)] if extra else [])


def _remember_merge(ctx: Any, inputs: Any, keyword_only_inputs: Named, output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _merge_backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor, Tensor]:
    """The merge is a softmax over the parts' LSEs, applied to their outputs."""
    outs, lses = ctx.saved_tensors
    empty = lses.isinf()
    logits = lses.masked_fill(empty, torch.finfo(lses.dtype).min)
    shares = logits.softmax(0).masked_fill(empty, 0)
    d_out = d_out.float()
    d_shares = (outs.float().masked_fill(empty[..., None], 0) * d_out).sum(-1)
    d_lses = shares * (d_shares - (shares * d_shares).sum(0) + d_lse)
    return (shares[..., None] * d_out).to(outs.dtype), d_lses


class RaptTransformedMerge(torch.autograd.Function):
    """For torch.func."""

    generate_vmap_rule = True
    jvp = staticmethod(_operators.no_forward_mode)

    @staticmethod
    def forward(outs: Tensor, lses: Tensor, out_dtype: Any) -> Any:
        return _operators.merge(outs, lses, out_dtype=out_dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        return *_merge_backward(ctx, *incoming), None


def _only_through_attention(ctx: Any, *incoming: Any) -> Any:
    raise _native.UnsupportedError(
        "this operator has no gradient; for second derivatives of attention, differentiate the "
        "results of rapt.attention or of rapt::attention"
    )


def _register(operator: Any, backward: Any, setup_context: Any = None) -> None:
    torch.library.register_autograd(
        operator, backward, setup_context=setup_context, lib=_operators.registry
    )


_register(_operators.attention, _operator_backward, _remember_operator)
_register(_operators.attention_backward, _only_through_attention)
_register(_tangent_operators.attention_tangent, _only_through_attention)
_register(_tangent_operators.attention_backward_tangent, _only_through_attention)
_register(_operators.merge, _merge_backward, _remember_merge)
