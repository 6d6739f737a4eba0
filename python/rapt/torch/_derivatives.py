"""Attention's first derivatives, as steps that PyTorch can differentiate once more.

    gradients   of q, k and v, from d_out and d_lse           the backward pass
    tangents    of out and the LSE, from t_q, t_k and t_v     forward's tangent
    curvature   the gradients' tangents, from both            backward's tangent

Each is linear in what it comes from, and the first two are each other's transposes. The Hessian is
symmetric, so the third is its own transpose in t_q, t_k and t_v, and serves both modes.

A step takes one dict, `named`, of a call's q, k, v, options, out and stats, and its own inputs.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack, is_legacy_batchedtensor
from torch.autograd import forward_ad

from rapt import _native
from rapt._types import Named
from rapt.torch import _operators, _schema, _tangent_operators
from rapt.torch._tangent_operators import GRADIENTS

_INPUTS = ("q", "k", "v")
_SEEDS = ("d_out", "d_lse")
_SAVED = ("out", "stats")  # functions of q, k and v, which the steps' formulas account for
_UNFUSED = "; PyTorch's unfused attention has it, inside sdpa_kernel(SDPBackend.MATH)"
_THIRD = "Rapt does not compute a third derivative of attention" + _UNFUSED
_TWICE_FORWARD = (
    "Rapt does not compute a forward-mode derivative of a forward-mode derivative of attention; "
    "make either of them reverse-mode, as torch.func.hessian does"
)


def _constant(name: str) -> str:
    return (
        f"Rapt takes {name} as a constant in forward-mode and second derivatives of attention, "
        "so it cannot be differentiated there; detach it"
    )


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def transforms() -> list[Any]:
    """The kinds of torch.func's running transforms, outermost first."""
    return [interpreter.key() for interpreter in get_interpreter_stack() or ()]


def is_twice_forward() -> bool:
    """PyTorch hides a Function's jvp from an outer one, which would silently get zeros."""
    return transforms().count(TransformType.Jvp) > 1


def _unbatched(x: Tensor, count: int) -> Tensor:
    """Make the mapped axis the first. A tensor that has none is expanded to `count`."""
    x = torch._remove_batch_dim(x, 1, count, 0)
    if is_legacy_batchedtensor(x):
        raise _native.UnsupportedError("Rapt cannot nest is_grads_batched; use torch.func.jacrev")
    return x


def for_each_seed(backward: Callable[[Any], Named], incoming: Any) -> Named:
    """Call `backward`. `is_grads_batched` has a vmap of its own, which takes no operator's rule."""
    if not any(x is not None and is_legacy_batchedtensor(x) for x in incoming):
        return backward(incoming)
    count = max(len(_unbatched(x, 0)) for x in incoming if x is not None)
    columns = [[None] * count if x is None else _unbatched(x, count) for x in incoming]
    each = [backward(own) for own in zip(*columns, strict=True)]
    return {
        name: torch._add_batch_dim(torch.stack([one[name] for one in each]), 0, 1)
        for name in each[0]
    }


# ---- One autograd.Function for all the steps ----

# Takes `named`, the names to return, and the incoming gradients or tangents by name.
_Derivative = Callable[[Named, tuple[str, ...], Named], Named]


@dataclass(frozen=True)
class _Rule:
    run: Callable[[Named, tuple[str, ...]], Named]
    backward: _Derivative
    jvp: _Derivative


class _Call:
    """A step's arguments other than its tensors, which autograd must be given one by one."""

    def __init__(self, rule: _Rule, named: Named, results: tuple[str, ...]) -> None:
        self.rule, self.results = rule, results
        self.names = tuple(name for name, x in named.items() if isinstance(x, Tensor))
        self.constants = {name: x for name, x in named.items() if name not in self.names}

    def named(self, tensors: Iterable[Tensor]) -> Named:
        return self.constants | dict(zip(self.names, tensors, strict=True))


def _given(names: Iterable[str], tensors: Iterable[Tensor | None]) -> Named:
    return {name: x for name, x in zip(names, tensors, strict=True) if x is not None}


def primals(saved: Iterable[Tensor]) -> list[Tensor]:
    """What a jvp may keep. With their tangents, its backward would be a derivative too many."""
    if is_twice_forward():
        raise _native.UnsupportedError(_TWICE_FORWARD)
    return list(saved) if transforms() else [forward_ad.unpack_dual(x).primal for x in saved]


class AttentionDerivative(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = call.rule.run(call.named(tensors), call.results)
        return tuple([results[name] for name in call.results])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        call, needed = ctx.call, tuple(compress(ctx.call.names, ctx.needs_input_grad[1:]))
        named = call.named(ctx.saved_tensors)
        found = for_each_seed(
            lambda own: call.rule.backward(named, needed, _given(call.results, own)), incoming
        )
        return None, *[found.get(name) if name in needed else None for name in call.names]

    @staticmethod
    def jvp(ctx: Any, _: None, *incoming: Any) -> Any:
        call = ctx.call
        named = call.named(primals(ctx.saved_tensors))
        found = call.rule.jvp(named, call.results, _given(call.names, incoming))
        return tuple([found[name] for name in call.results])


def _apply(rule: _Rule, named: Named, results: tuple[str, ...]) -> Named:
    call = _Call(rule, named, results)
    outputs = AttentionDerivative.apply(call, *[named[name] for name in call.names])
    return dict(zip(results, outputs, strict=True))


# ---- Refusing only the derivatives that are asked for ----


class _Refusal(torch.autograd.Function):
    """A Function is not told which gradients are wanted, but runs only if one through it is."""

    generate_vmap_rule = True

    @staticmethod
    def forward(reason: str, *tensors: Tensor) -> Tensor:
        return tensors[0].new_empty(())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.reason = inputs[0]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        raise _native.UnsupportedError(ctx.reason)

    jvp = backward


def _fixed(named: Named, names: Iterable[str], reason: str) -> Named:
    """Detach these tensors. An entry under `reason` raises if they are differentiated after all."""
    tensors = {name: named[name] for name in names if isinstance(named.get(name), Tensor)}
    if not tensors:
        return named
    token = _Refusal.apply(reason, *tensors.values())
    return named | {name: x.detach() for name, x in tensors.items()} | {reason: token}


def _with_constants(named: Named) -> Named:
    named = named | {name: named[name].detach() for name in _SAVED}
    if named.get("faults") is not None:  # forward reports them, in place
        named["faults"] = True
    for name, x in list(named.items()):
        if name in _schema.KINDS and isinstance(x, Tensor) and x.is_floating_point():
            named = _fixed(named, (name,), _constant(name))
    return named


def _third(named: Named, wanted: tuple[str, ...], incoming: Named) -> Named:
    raise _native.UnsupportedError(_THIRD)


# ---- The steps ----


def directions(named: Named, by_input: Named) -> Named:
    """Name the tangents of q, k and v, with zeros for those that have none."""
    return {
        f"t_{name}": by_input[name].to(named[name].dtype)
        if name in by_input
        else torch.zeros_like(named[name])
        for name in _INPUTS
    }


def _along(named: Named, by_input: Named) -> Named:
    others = {name: x for name, x in named.items() if name not in ("t_out", "t_lse")}
    return others | directions(named, by_input)


def _seeded(named: Named, d_out: Tensor | None, d_lse: Tensor | None) -> Named:
    d_out = torch.zeros_like(named["out"]) if d_out is None else d_out
    return named | {"d_out": d_out, "d_lse": d_lse}


def _gradients_of(wanted: Iterable[str], prefix: str = "") -> tuple[str, ...]:
    return tuple(f"d_{name}" for name in _INPUTS if prefix + name in wanted)


def _renamed(gradients: Named, prefix: str = "") -> Named:
    return {prefix + name.removeprefix("d_"): x for name, x in gradients.items()}


def _of_inputs(gradients: Iterable[str]) -> None:
    for name in gradients:
        if name not in GRADIENTS:
            raise _native.UnsupportedError(_constant(name.removeprefix("d_")))


def _run_gradients(named: Named, wanted: tuple[str, ...]) -> Named:
    options = {name: x for name, x in named.items() if name in _schema.KINDS}
    requests = {name: named.get(name) for name in _operators.BACKWARD_INPUTS}
    requests |= dict.fromkeys(wanted, True)
    return _operators.call_backward(named["q"], named["k"], named["v"], requests, options, None)


def _gradients_backward(named: Named, wanted: tuple[str, ...], incoming: Named) -> Named:
    _of_inputs(incoming)
    if not incoming:
        return {}
    named = _along(named, _renamed(incoming))
    named |= _tangents(named)
    found = {"d_out": named["t_out"], "d_lse": named["t_lse"]}
    return found | _renamed(_curvature(named, _gradients_of(wanted)))


def _gradients_jvp(named: Named, wanted: tuple[str, ...], incoming: Named) -> Named:
    _of_inputs(wanted)
    parts = []
    if incoming.keys() & _INPUTS:
        parts.append(_curvature(_along(named, incoming), wanted))
    if incoming.keys() & _SEEDS:
        parts.append(_apply(_GRADIENTS, _seeded(named, *map(incoming.get, _SEEDS)), wanted))
    return {name: sum((part[name] for part in parts[1:]), parts[0][name]) for name in wanted}


def _run_tangents(named: Named, wanted: tuple[str, ...]) -> Named:
    if "t_out" in named:  # forward was fused with this step
        return {name: named[name].detach() for name in wanted}
    return _tangent_operators.call_forward(named)


def _tangents_backward(named: Named, wanted: tuple[str, ...], incoming: Named) -> Named:
    if not incoming:
        return {}
    named = _seeded(named, incoming.get("t_out"), incoming.get("t_lse"))
    found = _renamed(_curvature(named, _gradients_of(wanted)))
    if linear := _gradients_of(wanted, "t_"):
        point = {name: x for name, x in named.items() if not name.startswith("t_")}
        found |= _renamed(_apply(_GRADIENTS, point, linear), "t_")
    return found


def _run_curvature(named: Named, wanted: tuple[str, ...]) -> Named:
    tangents = _run_tangents(named, ("t_out", "t_lse"))
    return _tangent_operators.call_backward(tangents | named, wanted)


def _curvature_backward(named: Named, wanted: tuple[str, ...], incoming: Named) -> Named:
    if not incoming:
        return {}
    return _renamed(
        _curvature(_along(named, _renamed(incoming)), _gradients_of(wanted, "t_")), "t_"
    )


_GRADIENTS = _Rule(_run_gradients, _gradients_backward, _gradients_jvp)
_TANGENTS = _Rule(_run_tangents, _tangents_backward, _third)
_CURVATURE = _Rule(_run_curvature, _curvature_backward, _third)


def _tangents(named: Named) -> Named:
    own = {name: x for name, x in named.items() if name not in _SEEDS}
    return _apply(_TANGENTS, own, ("t_out", "t_lse"))


def _curvature(named: Named, wanted: tuple[str, ...]) -> Named:
    if not wanted:
        return {}
    named = named | {name: named[name].detach() for name in ("t_out", "t_lse") if name in named}
    return _apply(_CURVATURE, _fixed(named, (*_INPUTS, *_SEEDS, _THIRD), _THIRD), wanted)


def gradients(named: Named, wanted: tuple[str, ...]) -> Named:
    """Backward, from `named`'s d_out and d_lse."""
    return _apply(_GRADIENTS, _with_constants(named), wanted)


def tangents(named: Named, incoming: Named) -> Named:
    """Return t_out and t_lse from the inputs' tangents. `named` may already have their values."""
    for name in incoming.keys() - _INPUTS:
        raise _native.UnsupportedError(_constant(name))
    return _tangents(_with_constants(named) | directions(named, incoming))
