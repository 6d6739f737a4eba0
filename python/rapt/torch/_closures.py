"""Describes all that a Python function can read, so that its trace is reused only while that holds.

Tensors are described by their shapes and types, since a trace reads their values at run time.
"""

import dis
import functools
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor


class Fixed(int):
    """A number that a kernel is compiled for, although a function captures it."""


_PLAIN = frozenset((type(None), bool, int, Fixed, str, torch.dtype, torch.device))
_STEADY_MODULES = frozenset(("math", "operator", "_operator", "functools", "torch"))
# Through these a function could reach what is not described here.
_OPEN_BUILTINS = frozenset(("eval", "exec", "globals", "input", "open", "vars", "__import__"))


@functools.lru_cache(1024)
def _read_code(code: CodeType) -> tuple[tuple[str, ...], frozenset[Any], bool]:
    """The globals that the code loads, its literal numbers, and whether it imports."""
    instructions = list(dis.get_instructions(code))
    names = {x.argval for x in instructions if x.opname == "LOAD_GLOBAL"}
    literals = {x for x in code.co_consts if type(x) in (int, float)}
    literals |= {x.argval for x in instructions if x.opname == "LOAD_SMALL_INT"}
    imports = any(x.opname == "IMPORT_NAME" for x in instructions)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            inner_names, inner_literals, inner_imports = _read_code(inner)
            names |= set(inner_names)
            literals |= inner_literals
            imports |= inner_imports
    return tuple(sorted(names)), frozenset(literals), imports


def _is_steady(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in _STEADY_MODULES


class Closure:
    """`key` holds only if `is_closed`. An object with attributes, for one, may change unseen."""

    def __init__(self, *functions: Any) -> None:
        self.is_closed = True
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        self.literals: list[frozenset[Any]] = []
        self._seen: dict[int, int] = {}
        self.key = tuple([self._describe("", x) for x in functions])

    def _describe(self, name: str, x: Any) -> Any:
        kind = type(x)
        if kind in _PLAIN:
            return kind, x
        if kind is float:
            return x.hex()
        if kind in (tuple, list):
            return kind, *[self._describe(name, item) for item in x]
        if kind is dict:
            return kind, *[self._describe(str(key), (key, item)) for key, item in x.items()]
        if id(x) in self._seen:
            return self._seen[id(x)]
        self._seen[id(x)] = len(self._seen)
        if isinstance(x, Tensor):
            self.tensors.append(x)
            self.names.append(name)
            self.is_closed &= kind in (Tensor, torch.nn.Parameter) and not vars(x)
            return x.dtype, x.device, x.shape
        if kind is FunctionType:
            return self._describe_function(x)
        if kind is functools.partial:
            return kind, self._describe(name, (x.func, x.args, x.keywords))
        if kind is ModuleType:
            self.is_closed &= _is_steady(x.__name__)
        else:
            self.is_closed &= kind is BuiltinFunctionType and _is_steady(x.__module__)
        return x if self.is_closed else None

    def _describe_function(self, function: FunctionType) -> Any:
        code, space = function.__code__, function.__globals__
        names, literals, imports = _read_code(code)
        self.literals.append(literals)
        self.is_closed &= not imports and not vars(function) and _OPEN_BUILTINS.isdisjoint(names)
        read = [(name, space[name]) for name in names if name in space]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                read.append((name, cell.cell_contents))
            except ValueError:  # it has not been assigned
                self.is_closed = False
        read.append(("", (function.__defaults__, function.__kwdefaults__)))
        return code, *[self._describe(*pair) for pair in read]
