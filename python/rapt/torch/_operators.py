"""The `rapt::` operators: their schemas, kernels and shapes, and how to call them by name."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from rapt import _buffers, _native
from rapt._types import Named
from rapt.torch import _compiler, _direct, _schema
from rapt.torch._library import autocast, library, run_backward, run_forward, with_fast_rows
from rapt.torch._schema import BACKWARD_ARGUMENTS, FORWARD_ARGUMENTS

# What an operator's `results` can name. Forward returns out and stats before them.
EXTRAS = ("lse", "max_logit", "probs", "dropout_mask", "dropout_state", "faults")
GRADIENTS = (*_buffers.GRADIENTS, "faults")
BACKWARD_INPUTS = ("d_out", "out", "stats", "lse", "d_lse", "dropout_state")

# The compiler cannot take a list from an operator that writes its arguments. Appending returns a
# tuple with room for every result, and fills the rest with empty tensors.
_APPEND_RESULTS = 8

_SCHEMAS = (
    _schema.declare("attention", "Tensor q, Tensor k, Tensor v", FORWARD_ARGUMENTS)
    + " -> Tensor[]",
    _schema.declare("attention_append", "Tensor q, Tensor(a!) k, Tensor(b!) v", FORWARD_ARGUMENTS)
    + f" -> ({', '.join(['Tensor'] * _APPEND_RESULTS)})",
    _schema.declare(
        "attention_backward",
        "Tensor d_out, Tensor out, Tensor? stats, Tensor? lse, Tensor? d_lse, "
        "Tensor? dropout_state, Tensor q, Tensor k, Tensor v",
        BACKWARD_ARGUMENTS,
        ", ScalarType? grad_dtype=None",
    )
    + " -> Tensor[]",
    "merge(Tensor outs, Tensor lses, *, ScalarType? out_dtype=None) -> (Tensor, Tensor)",
)

registry = torch.library.Library("rapt", "DEF")
for _text in _SCHEMAS:
    registry.define(_text, tags=(torch.Tag.pt2_compliant_tag,))

attention = torch.ops.rapt.attention.default
attention_append = torch.ops.rapt.attention_append.default
attention_backward = torch.ops.rapt.attention_backward.default
merge = torch.ops.rapt.merge.default


def forward_results(settings: Named) -> list[str]:
    """Name what a forward operator returns."""
    return ["out", "stats", *_schema.words(settings, "results", EXTRAS)]


def backward_results(settings: Named) -> list[str]:
    return _schema.words(settings, "results", GRADIENTS)


def requests_of(q: Tensor, names: list[str], options: Named) -> Named:
    """An operator changes no argument, so it reports faults in a word of its own."""
    if "faults" in names:
        options["faults"] = q.new_zeros(1, dtype=torch.int32)
    return {name: True for name in names if name != "faults"}


def listed(names: list[str], results: Named, options: Named) -> list[Tensor]:
    return [options[name] if name == "faults" else results[name] for name in names]


def options_of(real: bool, tensors: Sequence[Any], settings: Named) -> Named:
    options = _schema.from_operator(tensors, settings)
    for name in _schema.extra_names(settings) if real else ():
        if name in options:  # the dispatcher resolves only the other tensors
            options[name] = options[name].resolve_neg()
    return options


def _forward(
    real: bool, appends: bool, q: Tensor, k: Tensor, v: Tensor, *tensors: Any, **settings: Any
) -> Sequence[Tensor]:
    options = options_of(real, tensors, settings)
    if "k_new" in options and not appends:
        raise ValueError("k_new writes into k and v, so it needs rapt::attention_append")
    rate = options.get("dropout")
    if "seed" not in options and (real or not isinstance(rate, Tensor)) and rate:
        raise ValueError("the operator draws no random numbers, so dropout needs a seed")
    names = forward_results(settings)
    requests, results = requests_of(q, names, options), {}
    if real and rate is not None and not rate and requests.pop("dropout_state", None):
        results["dropout_state"] = q.new_zeros(2, dtype=torch.int64)  # tracing could not know
    run = run_forward if real else partial(_buffers.for_forward, library)
    made = listed(names, results | run(q, k, v, requests, options), options)
    if appends:
        return (*made, *[q.new_empty(0) for _ in range(_APPEND_RESULTS - len(made))])
    return made


def _backward(real: bool, *tensors: Any, **settings: Any) -> list[Tensor]:
    count = len(BACKWARD_INPUTS)
    q, k, v = tensors[count : count + 3]
    options = options_of(real, tensors[count + 3 :], settings)
    names = backward_results(settings)
    requests = dict(zip(BACKWARD_INPUTS, tensors, strict=False)) | requests_of(q, names, options)
    if real:
        requests["d_out"] = with_fast_rows(requests["d_out"])
    else:
        options.pop("dropout", None)  # it shapes nothing, and may be a tensor with no value yet
    run = run_backward if real else partial(_buffers.for_backward, library)
    return listed(names, run(q, k, v, requests, options, settings.get("grad_dtype")), options)


def _merge(real: bool, outs: Tensor, lses: Tensor, out_dtype: Any = None) -> tuple[Tensor, Tensor]:
    out, lse = _buffers.for_merge(library, outs, lses, None, None, out_dtype)
    if real:
        _native.merge(outs, lses, out, lse)
    return out, lse


def _autocast(
    operator: Any, q: Tensor, k: Tensor, v: Tensor, *tensors: Any, **settings: Any
) -> Any:
    options = _schema.from_operator(tensors, settings)
    q, k, v = autocast(q, k, v, options)
    arguments = _schema.to_operator(options, FORWARD_ARGUMENTS, q.device)
    with torch.autocast(q.device.type, enabled=False):
        return operator(q, k, v, **arguments, results=settings.get("results"))


def no_forward_mode(ctx: Any = None, *grad_inputs: Any) -> Any:
    raise _native.UnsupportedError(
        "only an eager call of Rapt's attention has forward-mode derivatives; a merge, a compiled "
        "graph and the operators in torch.ops.rapt have none"
    )


def register(operator: Any, kernel: Any, *bound: Any, shortcut: Any = None) -> None:
    def run(*tensors: Any, **settings: Any) -> Any:
        # PyTorch would drop the tangents without a word.
        if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
            no_forward_mode()
        return kernel(True, *bound, *tensors, **settings)

    def fake(*tensors: Any, **settings: Any) -> Any:
        if _compiler.is_inductor_loaded():  # it asks for the shapes before it lowers a call
            with suppress(ImportError):  # its hooks are private
                import_module("rapt.torch._inductor").register(operator)
        return kernel(False, *bound, *tensors, **settings)

    direct = _direct.any_call(operator, partial(kernel, True, *bound))
    operator.direct = shortcut(direct) if shortcut else direct  # for _inductor.py
    registry.impl(operator, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=registry)


register(attention, _forward, False, shortcut=_direct.plain_forward)
register(attention_append, _forward, True)
register(attention_backward, _backward, shortcut=_direct.plain_backward)
register(merge, _merge)
for _operator in (attention, attention_append):
    for _key in ("AutocastCPU", "AutocastCUDA"):
        registry.impl(_operator, partial(_autocast, _operator), _key)


def is_dtensor(x: Any) -> bool:
    return type(x).__name__ == "DTensor"


def arguments_of(q: Tensor, names: list[str], options: Named, own: tuple[str, ...]) -> Named:
    if is_dtensor(q):
        from rapt.torch import dtensor  # noqa: F401  # its rules take seconds to import

    read = {name: x for name, x in options.items() if name != "faults"}
    if is_dynamo_compiling():
        from rapt.torch import _cuda_graphs

        read = _cuda_graphs.with_fixed_floats(read)
    arguments = _schema.to_operator(read, own, q.device)
    if options.get("faults") is not None:
        names.append("faults")
    if names:
        arguments["results"] = " ".join(names)
    arguments["q"] = q
    if "extra" in arguments and torch._C._are_functorch_transforms_active():
        # The dispatcher does not look into an optional list, so q must be mapped if any of it is.
        for x in arguments["extra"]:
            arguments["q"] = arguments["q"] + x.new_zeros((), dtype=q.dtype, device=q.device)
    return arguments


def call_forward(q: Tensor, k: Tensor, v: Tensor, wanted: Any, options: Named) -> Named:
    """Return the wanted results; with `faults` among the options, also a new word of faults."""
    names = [name for name in EXTRAS[:-1] if name in wanted]
    arguments = arguments_of(q, names, options, FORWARD_ARGUMENTS)
    operator = attention if options.get("k_new") is None else attention_append
    if operator is attention_append and not is_dynamo_compiling() and (k.is_neg() or v.is_neg()):
        raise ValueError("k and v are written, so they cannot be negated views")
    results = operator(arguments.pop("q"), k, v, **arguments)
    return dict(zip(["out", "stats", *names], results, strict=False))


def check_differentiable(q: Tensor, k: Tensor, options: Named) -> None:
    for name, value in options.items():
        if value is not None and name in _schema.FORWARD_ONLY:
            raise _native.UnsupportedError(f"{name} is forward only, so this call has no gradient")
    if q.dtype.itemsize == 1 or k.dtype.itemsize == 1:
        raise _native.UnsupportedError("fp8 is forward only, so this call has no gradient")


def call_backward(
    q: Tensor, k: Tensor, v: Tensor, requests: Named, options: Named, dtype: Any
) -> Named:
    """Return new tensors for the gradients that are requested, and for any faults."""
    check_differentiable(q, k, options)
    names = [name for name in _buffers.GRADIENTS if is_requested(requests.get(name))]
    arguments = arguments_of(q, names, options, BACKWARD_ARGUMENTS)
    inputs = [requests.get(name) for name in BACKWARD_INPUTS]
    results = attention_backward(*inputs, arguments.pop("q"), k, v, **arguments, grad_dtype=dtype)
    return dict(zip(names, results, strict=True))


def is_requested(request: Any) -> bool:
    return request is not None and request is not False
