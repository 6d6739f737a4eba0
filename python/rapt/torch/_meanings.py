"""What each PyTorch operation makes of symbols.

Each keeps PyTorch's meaning, except that all floats are fp32. The language's ints have 32 bits, so
int64 arithmetic is checked at run time, and narrower arithmetic is refused.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt._native import UnsupportedError
from rapt.torch._symbols import (
    BOOL,
    FLOAT,
    INT,
    Rows,
    Symbol,
    Traced,
    Vector,
    kind_of,
    read,
    refuse,
    symbol,
    typed,
)

_MOST_UNROLLED_POWER = 8
_LONGEST_VECTOR = 16


def arguments() -> tuple[Symbol, ...]:
    """score_mod's. mask_mod's are the last four. As in PyTorch's kernels, ints are int32."""
    names = ("b", "h", "q_idx", "kv_idx")
    indices = [typed(Symbol(INT, name, natural=True), torch.int32) for name in names]
    given = Symbol(FLOAT, "score"), *indices
    for x in given:
        x.in_grad_mode = torch.is_grad_enabled()
    return given


def _index(x: Any, indices: Any) -> Any:
    rows = x if isinstance(x, Rows) else Rows(x, ())
    indices = (*rows.indices, *(indices if isinstance(indices, (tuple, list)) else (indices,)))
    if not isinstance(rows.tensor, Tensor) or len(indices) > rows.tensor.ndim:
        refuse("index a value that has no axis left")
    if len(indices) == rows.tensor.ndim:
        return read(rows.tensor, indices)
    return Rows(rows.tensor, tuple(map(symbol, indices)))


def _as(kind: int, x: Any) -> Symbol:
    x = symbol(x)
    return x if x.kind == kind else Symbol(kind, "{}", x, natural=x.natural)


def _promoted(*values: Any, least: int = BOOL) -> list[Symbol]:
    """A Python int that meets a float becomes one first, so it may have any size."""
    kind = max(least, *(symbol(x).kind for x in values))
    return [_as(kind, float(x) if kind == FLOAT and type(x) is int else x) for x in values]


def _emit(
    template: str, *values: Any, least: int = BOOL, kind: int | None = None, natural: bool = False
) -> Symbol:
    """With `natural`, operands that are not negative give a result that is not."""
    operands = _promoted(*values, least=least)
    natural = natural and all(x.natural for x in operands)
    return Symbol(operands[0].kind if kind is None else kind, template, *operands, natural=natural)


def _where(condition: Any, yes: Any, no: Any) -> Symbol:
    yes, no = _promoted(yes, no)
    natural = yes.natural and no.natural
    return Symbol(yes.kind, "{} ? {} : {}", symbol(condition), yes, no, natural=natural)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode is None:
        return _emit("{} / {}", a, b, least=FLOAT)
    on_ints, on_floats = {
        "floor": ("floor_div({}, {})", "floor({} / {})"),
        "trunc": ("{} / {}", "trunc({} / {})"),
    }[rounding_mode]
    a, b = _promoted(a, b, least=INT)
    return _emit(on_floats if a.kind == FLOAT else on_ints, a, b, natural=True)


def _remainder(template: str, rounding_mode: str, a: Any, b: Any) -> Symbol:
    a, b = _promoted(a, b, least=INT)
    if a.kind == FLOAT:
        return _emit("{} - {} * {}", a, b, _divide(a, b, rounding_mode))
    return _emit(template, a, b, natural=True)


def _power(base: Any, exponent: Any) -> Symbol:
    if type(exponent) in (int, float) and exponent in range(1, _MOST_UNROLLED_POWER + 1):
        factor = _promoted(base, exponent)[0]
        return _emit(" * ".join(["{}"] * int(exponent)), *[factor] * int(exponent))
    base, exponent = _promoted(base, exponent, least=INT)
    return _emit("pow({}, {})" if base.kind == FLOAT else "rint(pow({}, {}))", base, exponent)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Symbol:
    """At a bound the gradient is x's, which `minimum` and `maximum` would halve."""
    for name, sign, bound in (("max", "<", min), ("min", ">", max)):
        if bound is not None:
            x, bound = _promoted(x, bound)
            outside = _emit(f"{{}} {sign} {{}}", x, bound, kind=BOOL)
            x = (
                _where(outside, bound, x)
                if x.kind == FLOAT
                else _emit(f"{name}({{}}, {{}})", x, bound)
            )
    return symbol(x)


def _erf(x: Any) -> Symbol:
    """Abramowitz and Stegun's 7.1.26, within 1.5e-7. `abs` would have no slope at 0."""
    x = _as(FLOAT, x)
    sign = _where(x < 0, -1, 1)
    t = _emit("1 / (1 + 0.3275911 * {} * {})", sign, x)
    series = "{0} * (0.254829592 + {0} * (-0.284496736 + {0} * (1.421413741"
    series += " + {0} * (-1.453152027 + {0} * 1.061405429))))"
    return _emit("{0} * (1 - {1} * exp(-{2} * {2}))", sign, _emit(series, t), x)


def _gelu(x: Any, approximate: str = "none") -> Symbol:
    x = _as(FLOAT, x)
    if approximate == "tanh":
        return _emit("{0} * sigmoid(1.5957691216 * {0} * (1 + 0.044715 * {0} * {0}))", x)
    return _emit("0.5 * {} * (1 + {})", x, _erf(_emit("0.70710678 * {}", x)))


def _convert(x: Any, *targets: Any, dtype: Any = None, device: Any = None) -> Symbol:
    for target in targets:
        dtype = target if isinstance(target, torch.dtype) else getattr(target, "dtype", dtype)
    if dtype is None or dtype == symbol(x).dtype:
        return symbol(x)
    converted = _as(kind_of(dtype), x)
    if converted.kind == INT and symbol(x).kind != BOOL and dtype.itemsize < torch.int32.itemsize:
        refuse(f"convert to {dtype}")
    return typed(converted, dtype)


def _constant(
    like: Any, fill_value: Any, size: Any = (), *, dtype: Any = None, device: Any = None
) -> Symbol:
    if torch.Size(size).numel() != 1:
        refuse(f"make a tensor of shape {tuple(size)}")
    dtype = dtype or symbol(like).dtype
    return typed(_as(kind_of(dtype), fill_value), dtype)


def _rounding(name: str, x: Any) -> Symbol:
    return _emit(name + "({})", x) if symbol(x).kind == FLOAT else symbol(x)


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha is None else _emit("{} * {}", x, alpha)


def _unary(template: str, **settings: Any) -> Callable[..., Symbol]:
    return lambda x: _emit(template, x, **settings)


def _binary(template: str, **settings: Any) -> Callable[..., Symbol]:
    return lambda a, other: _emit(template, a, other, **settings)


def _logical(sign: str) -> Callable[..., Symbol]:
    return lambda a, other: _emit(f"{{}} {sign} {{}}", _as(BOOL, a), _as(BOOL, other))


_COMPARISONS = {
    "lt less": "<",
    "le less_equal": "<=",
    "gt greater": ">",
    "ge greater_equal": ">=",
    "eq": "==",
    "ne not_equal": "!=",
}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_OF_FLOATS = {
    **{
        name: name + "({})" for name in ("sqrt", "exp", "exp2", "log", "log2", "tanh", "sin", "cos")
    },
    **{"sigmoid": "sigmoid({})", "rsqrt": "1 / sqrt({})", "reciprocal": "1 / {}"},
    "tan": "sin({0}) / cos({0})",
    **{"log1p": "log(1 + {})", "expm1": "exp({}) - 1", "log10": "log({}) / log(10)"},
}
_CASTS = ("bool", "int", "long", "float", "double", "half", "bfloat16")
# Each key has the names of one operation, as a function, a method and an operator.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "getitem": _index,
    "add": lambda a, other, *, alpha=None: _emit("{} + {}", a, _scaled(other, alpha), natural=True),
    "sub subtract": lambda a, other, *, alpha=None: _emit(
        "{} - {}", a, _scaled(other, alpha), least=INT
    ),
    "mul multiply": _binary("{} * {}", natural=True),
    "div divide truediv true_divide": _divide,
    "floordiv floor_divide": lambda a, other: _divide(a, other, "floor"),
    "mod remainder": functools.partial(_remainder, "floor_mod({}, {})", "floor"),
    "fmod": functools.partial(_remainder, "{} % {}", "trunc"),
    "pow": _power,
    "square": lambda x: _power(x, 2),
    "neg negative": _unary("-{}", least=INT),
    "pos positive clone contiguous": _unary("{}", natural=True),
    "abs absolute": _unary("abs({})"),
    "sign sgn": lambda x: _emit("({} > 0) - ({} < 0)", x, x),
    "minimum min": _binary("min({}, {})", natural=True),
    "maximum max": _binary("max({}, {})", natural=True),
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "relu": lambda x, inplace=False: _where(_emit("{} <= 0", x, kind=BOOL), 0, x),
    "silu": lambda x, inplace=False: _emit("{} * sigmoid({})", x, x, least=FLOAT),
    "softplus": _unary("{0} > 20 ? {0} : log(1 + exp({0}))", least=FLOAT),
    "erf": _erf,
    "gelu": _gelu,
    "unsqueeze": lambda x, dim: symbol(x),  # a single value broadcasts as it is
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, _as(symbol(x).kind, value), x),
    "isnan": lambda x: _emit("{} != {}", x, x, kind=BOOL),
    "isinf": _unary("abs({}) == INFINITY", kind=BOOL),
    "isfinite": _unary("abs({}) < INFINITY", kind=BOOL),
    "invert bitwise_not": lambda x: _emit("!{}" if symbol(x).kind == BOOL else "~{}", x),
    "logical_not": _unary("!{}", kind=BOOL),
    "lshift bitwise_left_shift": _binary("{} << {}", least=INT),
    "rshift bitwise_right_shift": _binary("{} >> {}", least=INT, natural=True),
    "to type type_as": _convert,
    "zeros_like new_zeros": lambda x, *shape, **rest: _constant(x, 0, *shape, **rest),
    "ones_like new_ones": lambda x, *shape, **rest: _constant(x, 1, *shape, **rest),
    "full_like": _constant,
    "new_full": lambda x, size, fill_value, **rest: _constant(x, fill_value, size, **rest),
    **{names: _binary(f"{{}} {sign} {{}}", kind=BOOL) for names, sign in _COMPARISONS.items()},
    **{
        f"{name} bitwise_{name}": _binary(f"{{}} {sign} {{}}", natural=True)
        for name, sign in _BITWISE.items()
    },
    **{f"logical_{name}": _logical(sign) for name, sign in _BITWISE.items()},
    **{name: _unary(template, least=FLOAT) for name, template in _OF_FLOATS.items()},
    **{name: functools.partial(_rounding, name) for name in ("floor", "ceil", "trunc")},
    "round": functools.partial(_rounding, "rint"),
    **{name: functools.partial(_convert, dtype=getattr(torch, name)) for name in _CASTS},
}
_BY_NAME = {name: function for names, function in _OPERATIONS.items() for name in names.split()}
_BINARY_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    *_BITWISE,
)


# On ints, these may leave the range of their type. Each has its result's size, from floats.
_GROWING: dict[Callable[..., Any], Callable[..., Any]] = {
    **{_BY_NAME[name]: _BY_NAME[name] for name in ("add", "sub", "mul", "pow", "square", "neg")},
    _BY_NAME["lshift"]: _binary("{} * exp2({})"),
    _BY_NAME["invert"]: symbol,
}


def _with_width(operation: Any, result: Any, arguments: Any, keywords: Any) -> Any:
    """Gives an int the type that PyTorch would, and sees to it that 32 bits hold it."""
    if not isinstance(result, Symbol) or result.kind != INT or result.width:
        return result
    given = [x for x in (*arguments, *keywords.values()) if isinstance(x, (Traced, Tensor))]
    widths = [width for x in given if (width := symbol(x).width)]
    width = functools.reduce(torch.promote_types, widths) if widths else torch.int64
    if operation in _GROWING and width.itemsize < torch.int32.itemsize:
        refuse(f"do arithmetic in {width}; convert with .int() first")
    if operation in _GROWING and width == torch.int64 and widths:
        size = _GROWING[operation](*[_as(FLOAT, x) for x in arguments], **keywords)
        result = Symbol(INT, "fits({}, {})", result, size, natural=result.natural)
    return typed(result, width if widths else None)


def _items_of(x: Any) -> list[Any] | None:
    if isinstance(x, Vector):
        return x.items
    if not isinstance(x, (Tensor, Rows)):
        return None
    rest = x.shape if isinstance(x, Tensor) else x.tensor.shape[len(x.indices) :]
    if len(rest) != 1 or not 1 < rest[0] <= _LONGEST_VECTOR:
        return None
    return [_index(x, i) for i in range(rest[0])]


_FOLDS = {"sum": "add", "any": "logical_or", "all": "logical_and"}


def _fold(name: str, x: Any, dim: int | None = None) -> Any:
    if dim not in (None, 0, -1):
        refuse(f"take a {name} over axis {dim}")
    items = [symbol(item) for item in _items_of(x) or [x]]
    if name == "sum" and items[0].kind != FLOAT:
        items = [_convert(item, torch.int64) for item in items]
    if name in ("any", "all"):
        items = [_as(BOOL, item) for item in items]
    return functools.reduce(functools.partial(_apply, _FOLDS[name]), items)


def _on_vectors(name: str, arguments: Any, keywords: Any) -> Any:
    """None if the operation meets no vector."""
    if name in _FOLDS:
        return _fold(name, *arguments, **keywords)
    if name == "dot":
        return _fold("sum", _apply("mul", *arguments, **keywords))
    if name == "getitem":
        row, index = arguments
        return row.items[index] if isinstance(row, Vector) else None
    if name in ("min", "max") and any(type(x) is int for x in arguments):
        refuse(f"take a {name} over an axis")
    converts = _BY_NAME.get(name) is _convert  # then a second tensor gives only its type
    rows = [None if n and converts else _items_of(x) for n, x in enumerate(arguments)]
    lengths = {len(row) for row in rows if row}
    if len(lengths) != 1 or name not in _BY_NAME or name.startswith(("new_", "unsqueeze")):
        return None
    (length,) = lengths
    columns = [row or [x] * length for x, row in zip(arguments, rows, strict=True)]
    return Vector([_apply(name, *each, **keywords) for each in zip(*columns, strict=True)])


def _apply(spelling: str, *arguments: Any, **keywords: Any) -> Any:
    # An operator of torch.ops.aten is spelt with its overload, as in add.Tensor.
    name = spelling.strip("_") if spelling.startswith("__") else spelling.partition(".")[0]
    if name not in _BY_NAME and name[0] == "r" and name[1:] in (*_BINARY_OPERATORS, "div"):
        name, arguments = name[1:], arguments[::-1]
    try:
        if (unrolled := _on_vectors(name, arguments, keywords)) is not None:
            return unrolled
        if name not in _BY_NAME:
            refuse(f"use the operation {name}")
        operation = _BY_NAME[name]
        return _with_width(operation, operation(*arguments, **keywords), arguments, keywords)
    except TypeError as error:
        raise UnsupportedError(
            f"a score or mask function cannot call {name} with these arguments"
        ) from error


def _method(name: str) -> Callable[..., Any]:
    return lambda *arguments: _apply(name, *arguments)


def _function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return _apply(function.__name__, *args, **(kwargs or {}))


def _attribute(self: Traced, name: str) -> Any:
    if name.startswith("_") or not hasattr(Tensor, name):
        raise AttributeError(name)
    return functools.partial(_apply, name, self)


setattr(Traced, "__torch_function__", classmethod(_function))  # noqa: B010
setattr(Traced, "__getattr__", _attribute)  # noqa: B010
for _name in (
    *("getitem", "neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"),
    *_BINARY_OPERATORS,
    *[f"r{name}" for name in _BINARY_OPERATORS],
):
    setattr(Traced, f"__{_name}__", _method(_name))
# The method takes its condition second, unlike the function.
setattr(Traced, "where", lambda self, condition, other: _apply("where", condition, self, other))  # noqa: B010
