"""Attention under torch.func and forward mode, in one pass with its tangents where it can be."""

from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, _unwrap_for_grad, _wrap_for_grad
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad

from rapt._types import Named
from rapt.torch import _autograd, _compiler, _derivatives


def _parts(named: Named) -> dict[str, tuple[Tensor, Tensor | None]]:
    return {name: forward_ad.unpack_dual(x) for name, x in named.items() if isinstance(x, Tensor)}


def _joined(parts: dict[str, tuple[Tensor, Tensor | None]], move: Any, level: int) -> Named:
    return {
        name: move(x, level)
        if tangent is None
        else forward_ad.make_dual(move(x, level), move(tangent, level))
        for name, (x, tangent) in parts.items()
    }


def _beneath_jvp(extras: tuple[str, ...], named: Named) -> Named:
    """Make a lone torch.func.jvp plain forward mode, where a Function costs a tenth of the time."""
    interpreter = retrieve_current_functorch_interpreter()
    level, parts = interpreter.level(), _parts(named)
    with interpreter.lower(), forward_ad._set_fwd_grad_enabled(True):
        results = _parts(attend(extras, named | _joined(parts, _unwrap_for_grad, level)))
    return _joined(results, _wrap_for_grad, level)


def _fusable_tangents(inputs: Named) -> Named:
    """t_q, t_k and t_v, if plain forward mode gives any of them."""
    parts = {} if _derivatives.transforms() else _parts(inputs)
    found = {name: tangent for name, (_, tangent) in parts.items() if tangent is not None}
    tangents = _derivatives.directions(inputs, found) if found else {}
    return {name: x.detach() for name, x in tangents.items()}


def attend(extras: tuple[str, ...], named: Named) -> Named:
    """`named` has q, k, v and the options. Under other transforms, tangents take a second pass."""
    if _derivatives.transforms() == [TransformType.Jvp] and torch._C._is_fwd_grad_enabled():
        return _beneath_jvp(extras, named)
    options = dict(named)
    inputs = {name: options.pop(name) for name in ("q", "k", "v")}
    if {*extras} <= {"lse", "faults"} and (tangents := _fusable_tangents(inputs)):
        extras, options = (*extras, "t_out", "t_lse"), options | tangents
    q, k, v = inputs.values()
    results = _autograd.apply(_autograd.RaptTransformedAttention, q, k, v, extras, options)
    return {name: x for name, x in results.items() if name not in ("stats", "t_out", "t_lse")}


_compiler.never_compile(attend)  # the compiler cannot follow a transform that is set aside
