"""The operators of the two tangent passes. rapt/torch/_derivatives.py gives them their meaning."""

from typing import Any

import torch
from torch import Tensor

from rapt import _buffers, _native
from rapt._types import Named
from rapt.torch import _operators, _schema
from rapt.torch._library import backward_options, library, with_fast_rows
from rapt.torch._schema import BACKWARD_ARGUMENTS

_FORWARD_TANGENT, _BACKWARD_TANGENT = 2, 3  # in rapt_pass

TANGENTS = ("t_q", "t_k", "t_v")
RESULTS = ("out", "stats", "t_out", "t_lse")
GRADIENTS = ("d_q", "d_k", "d_v")
# What comes before the options. Each list ends as vmap's rule expects.
FORWARD_INPUTS = (*TANGENTS, "q", "k", "v")
BACKWARD_INPUTS = ("d_out", "d_lse", *RESULTS, *FORWARD_INPUTS)


def forward_results(settings: Named) -> list[str]:
    return [*RESULTS, *_schema.words(settings, "results", ("lse", "faults"))]


def _forward_buffers(q: Tensor, k: Tensor, v: Tensor, requests: Named, options: Named) -> Named:
    asked = {name: x for name, x in requests.items() if name not in ("t_out", "t_lse")}
    buffers = _buffers.for_forward(library, q, k, v, asked, options)
    rows = buffers["stats"][..., 0]
    return buffers | {"t_out": torch.empty_like(buffers["out"]), "t_lse": torch.empty_like(rows)}


def _backward_buffers(q: Tensor, k: Tensor, v: Tensor, requests: Named, options: Named) -> Named:
    return _buffers.for_backward(library, q, k, v, requests, options, None)


def _run(real: bool, which: int, *tensors: Any, **settings: Any) -> list[Tensor]:
    forward = which == _FORWARD_TANGENT
    inputs = FORWARD_INPUTS if forward else BACKWARD_INPUTS
    options = _operators.options_of(real, tensors[len(inputs) :], settings)
    names = (
        forward_results(settings)
        if forward
        else _schema.words(settings, "results", (*GRADIENTS, "faults"))
    )
    given = dict(zip(inputs, tensors, strict=False))
    q, k, v = given.pop("q"), given.pop("k"), given.pop("v")
    requests = given | _operators.requests_of(q, names, options)
    buffers = (_forward_buffers if forward else _backward_buffers)(q, k, v, requests, options)
    if real:
        for name in buffers.keys() & {"d_out", *TANGENTS}:
            buffers[name] = with_fast_rows(buffers[name])
        _native.run(which, q, k, v, buffers, options if forward else backward_options(options))
    return _operators.listed(names, buffers, options)


def _define(name: str, which: int, inputs: tuple[str, ...]) -> Any:
    own = ", ".join(f"Tensor{'?' * (x == 'd_lse')} {x}" for x in inputs)
    schema = _schema.declare(name, own, BACKWARD_ARGUMENTS) + " -> Tensor[]"
    _operators.registry.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.rapt, name).default
    _operators.register(operator, _run, which)
    return operator


attention_tangent = _define("attention_tangent", _FORWARD_TANGENT, FORWARD_INPUTS)
attention_backward_tangent = _define(
    "attention_backward_tangent", _BACKWARD_TANGENT, BACKWARD_INPUTS
)


def _call(operator: Any, inputs: tuple[str, ...], named: Named, names: list[str]) -> Any:
    """`named` has the inputs and the options, and may have other results too."""
    options = {name: x for name, x in named.items() if name in _schema.KINDS}
    _operators.check_differentiable(named["q"], named["k"], options)
    arguments = _operators.arguments_of(named["q"], names, options, BACKWARD_ARGUMENTS)
    given = named | {"q": arguments.pop("q")}
    return operator(*map(given.get, inputs), **arguments)


def call_forward(named: Named, with_lse: bool = False) -> Named:
    """Return RESULTS, and any LSE and faults."""
    names = ["lse"] * with_lse
    results = _call(attention_tangent, FORWARD_INPUTS, named, names)
    return dict(zip((*RESULTS, *names), results, strict=True))


def call_backward(named: Named, wanted: tuple[str, ...]) -> Named:
    """Return the tangents of the wanted gradients, under the gradients' names."""
    names = list(wanted)
    results = _call(attention_backward_tangent, BACKWARD_INPUTS, named, names)
    return dict(zip(names, results, strict=True))
