"""Traces FlexAttention's kind of Python functions into the C text that Rapt takes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from rapt._native import UnsupportedError
from rapt._types import Named
from rapt.torch._closures import Closure, Fixed
from rapt.torch._meanings import arguments
from rapt.torch._symbols import BOOL, TYPE_NAMES, Symbol, symbol

_MOST_NUMBERS = 32  # RAPT_MAX_NUMBERS
_MOST_TRACES = 512
_WIDER = dict.fromkeys((torch.uint8, torch.int8, torch.int16), torch.int32) | {
    torch.float64: torch.float32
}
_ABOUT_SHAPES = (
    *(Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.device.__get__, Tensor.ndim.__get__),  # type: ignore[attr-defined]
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
)

# A closure's key gives the traced options, with each tensor's place in the closure for the tensor.
_traces: dict[Any, tuple[Named, dict[str, int]]] = {}


def _literal(x: Any) -> str:
    if isinstance(x, bool):
        return str(x).lower()
    if isinstance(x, int) and not -(2**31) < x < 2**31:
        raise UnsupportedError(f"a score or mask function's ints have 32 bits, unlike {x}")
    return f"({x!r})".replace("inf", "INFINITY").replace("nan", "NAN")


class _Printer:
    """A number that is no literal is captured, so that changing it compiles nothing."""

    def __init__(self, is_literal: Callable[[Any], bool], names: dict[int, str]) -> None:
        self.is_literal, self.names = is_literal, names
        self.tensors: dict[str, Tensor] = {}
        self.numbers: Named = {}

    def _leaf(self, x: Any) -> str:
        if isinstance(x, Tensor):
            own = self.names.get(id(x), "")
            own = own[:48] if own.isascii() and own.isidentifier() else "tensor"
            name = next((n for n, known in self.tensors.items() if known is x), None)
            self.tensors[name := name or f"{own}_{len(self.tensors)}"] = x
            return name
        if isinstance(x, float) and abs(x) > torch.finfo(torch.float32).max:
            x = math.copysign(math.inf, x)
        is_fixed = isinstance(x, bool) or x in (0, 1) or not math.isfinite(x) or self.is_literal(x)
        if is_fixed or isinstance(x, Fixed) or len(self.numbers) == _MOST_NUMBERS:
            return _literal(x)
        self.numbers[name := f"number{len(self.numbers)}"] = x
        return name

    def text(self, result: Symbol) -> str:
        lines: list[str] = []
        places: dict[int, str] = {}
        waiting = [result]
        while waiting:
            x = waiting[-1]
            missing = [y for y in x.operands if isinstance(y, Symbol) and id(y) not in places]
            waiting += missing
            if missing or id(waiting.pop()) in places:
                continue
            words = [places[id(y)] if isinstance(y, Symbol) else self._leaf(y) for y in x.operands]
            places[id(x)] = f"v{len(lines)}"
            lines.append(f"{TYPE_NAMES[x.kind]} v{len(lines)} = {x.template.format(*words)};\n")
        return f"{''.join(lines)}return {places[id(result)]};"


def _printed(
    results: Named, is_literal: Callable[[Any], bool], names: dict[int, str]
) -> tuple[Named, dict[str, Tensor]]:
    printer, texts = _Printer(is_literal, names), {}
    for name, result in results.items():
        value = symbol(result)
        if name == "mask_mod" and value.kind != BOOL:
            raise TypeError(f"mask_mod must return a bool, not {TYPE_NAMES[value.kind]}")
        texts[name] = printer.text(value)
    return {**texts, "captured": printer.numbers}, printer.tensors


def _with_tensors(q: Tensor, options: Named, tensors: dict[str, Tensor]) -> Named:
    captured = dict(options["captured"])
    for name, given in tensors.items():
        x = given.to(_WIDER[given.dtype]) if given.dtype in _WIDER else given
        captured[name] = x if x.ndim else x.to(q.device)  # as PyTorch lets a scalar be anywhere
    return {**options, "captured": captured}


def of_results(q: Tensor, results: Named) -> Named:
    """For functions that the compiler has called. It has already fixed or guarded each number."""
    return _with_tensors(q, *_printed(results, lambda x: True, {}))


class _Watch(TorchFunctionMode):
    """Notices a function that computes with real tensors, whose values a trace would freeze."""

    reads_values = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        is_traced = any(not issubclass(kind, Tensor) for kind in types)
        self.reads_values |= not is_traced and function not in _ABOUT_SHAPES
        return result


def call_each(options: Named, given: tuple[Any, ...]) -> Named:
    pairs = (("score_mod", given), ("mask_mod", given[1:]))
    return {name: options[name](*own) for name, own in pairs if callable(options.get(name))}


def traced(q: Tensor, options: Named) -> Named:
    """Return texts for the callables among the options, and `captured` with what they read."""
    if is_dynamo_compiling():
        raise UnsupportedError("under torch.compile, only rapt.attention takes Python functions")
    closure = Closure(options.get("score_mod"), options.get("mask_mod"))
    if closure.is_closed and (known := _traces.get(closure.key)):
        return _with_tensors(q, known[0], {n: closure.tensors[i] for n, i in known[1].items()})
    # A trace that is made without gradients may be used again with them.
    with torch.enable_grad():
        with _Watch() as watch:
            results = call_each(options, arguments())
        results = {name: symbol(x) for name, x in results.items()}
    names = {id(x): name for x, name in zip(closure.tensors, closure.names, strict=True)}
    texts, tensors = _printed(results, lambda x: any(x in own for own in closure.literals), names)
    places = {id(x): place for place, x in enumerate(closure.tensors)}
    if (
        closure.is_closed
        and not watch.reads_values
        and all(id(x) in places for x in tensors.values())
    ):
        if len(_traces) == _MOST_TRACES:
            _traces.clear()
        _traces[closure.key] = texts, {name: places[id(x)] for name, x in tensors.items()}
    return _with_tensors(q, texts, tensors)
