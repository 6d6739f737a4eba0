"""The options as arguments of an operator.

An operator can have only 64 arguments, and exported programs store them, so they are fixed. A
tensor that has none goes in the list `extra`, named by the words of `extra_names`, and any other
option in `settings`, the text of a dict. A new option therefore needs no change here.
"""

import ast
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt import _native
from rapt._memo import without_memo
from rapt._types import Named

# The options that have an argument of their own. The tensors are positional, as `extra` is:
# PyTorch's autograd and vmap hooks see no keyword tensors.
BACKWARD_ARGUMENTS = (
    *("bias", "sinks", "mask", "seed", "offset", "q_offsets", "k_offsets"),
    *("q_starts", "k_starts", "q_lengths", "k_lengths", "q_length_sums", "k_length_sums"),
    *("q_positions", "k_positions", "block_mask", "alibi_slopes"),
)
FORWARD_ARGUMENTS = (
    *BACKWARD_ARGUMENTS,
    *("qv", "q_descale", "k_descale", "v_descale", "page_table", "cache_index"),
    *("k_new", "v_new", "new_offsets", "new_lengths"),
    *("rotary_cos", "rotary_sin", "rotary_positions"),
)
_KEYWORDS = {
    **dict.fromkeys(("causal", "heads_first", "deterministic"), "bool"),
    **dict.fromkeys(("scale", "softcap", "dropout"), "float"),
    **dict.fromkeys(("window_left", "window_right", "chunk", "block_q", "block_k"), "SymInt"),
    **dict.fromkeys(("seed_value", "offset_value", "first_batch", "first_head"), "SymInt"),
    **dict.fromkeys(("q_position", "k_position", "max_q_length", "max_k_length"), "SymInt"),
    **dict.fromkeys(("splits", "reserved_sms", "threads"), "SymInt"),
    **{"align": "str", "kernels": "str", "out_dtype": "ScalarType"},
}
# A pair becomes two numbers, and a seed or an offset that is a number has a name of its own.
_PAIRS = {"window": ("window_left", "window_right"), "block_size": ("block_q", "block_k")}
_WORDS = {"seed": "seed_value", "offset": "offset_value"}

KINDS = {name: _native.fields[name][0] for name in sorted(_native.options)}
# The tensors that a pass reads. An operator reports `faults` among its results.
TENSORS = frozenset(name for name, kind in KINDS.items() if kind in ("tensor", "seed")) - {"faults"}
FORWARD_ONLY = frozenset(name for name in TENSORS if not _native.fields[name][2])
_FLAGS = tuple(name for name, kind in KINDS.items() if kind == "flag" and name not in _KEYWORDS)
_NUMBERS = frozenset(
    [name for name, kind in KINDS.items() if kind in ("int", "float")]
    + [side for pair in _PAIRS.values() for side in pair]
)
_TAKEN = (int, float, torch.SymInt, torch.SymFloat, Tensor)
_IN_EXTRA = TENSORS | _NUMBERS


def declare(name: str, first: str, tensors: tuple[str, ...], last: str = "") -> str:
    """Return a schema up to its arrow: the operator's own arguments, then the options."""
    positional = "".join(f"Tensor? {option}=None, " for option in tensors)
    keywords = "".join(f"{kind}? {option}=None, " for option, kind in _KEYWORDS.items())
    return (
        f"{name}({first}, {positional}Tensor[]? extra=None, *, {keywords}str? flags=None, "
        f"str? results=None{last}, str? extra_names=None, str? settings=None)"
    )


def words(keywords: Named, name: str, known: Container[str]) -> list[str]:
    """Split the argument `flags`, `results` or `extra_names`."""
    given: list[str] = (keywords.get(name) or "").split()
    for word in given:
        if word not in known or given.count(word) > 1:
            choices = f"each of {known}" if isinstance(known, tuple) else "each option"
            raise ValueError(f"{name} has {word!r}; it may have {choices} once")
    return given


def _number(value: Any) -> Any:
    """Convert a NumPy scalar. The compiler takes one for data, which only a kernel can read."""
    if isinstance(value, _TAKEN) or not hasattr(value, "ndim"):
        return value
    return torch.as_tensor(value) if is_dynamo_compiling() else value.item()


def _is_symbolic(value: Any) -> bool:
    """The compiler shows a symbolic number as an int or a float."""
    if not is_dynamo_compiling():
        return isinstance(value, torch.SymInt)
    is_static = torch.fx.experimental.symbolic_shapes.has_static_value
    return isinstance(value, (int, float)) and not is_static(value)


def _split(options: Named, device: torch.device) -> Named:
    """Give each number of a pair, and a seed that is a number, its own name."""
    split: Named = {}
    for name, value in options.items():
        if name not in KINDS:
            raise TypeError(f"unknown option {name!r}")
        if value is None:
            continue
        if name in _PAIRS:
            is_pair = isinstance(value, (tuple, list))
            if (len(value) != 2) if is_pair else name == "window":
                error = ValueError if is_pair else TypeError
                raise error(f"{name} must be a pair, not {value!r}")
            sides = map(_number, value if is_pair else (value, value))
            split.update((n, x) for n, x in zip(_PAIRS[name], sides, strict=True) if x is not None)
        elif name in _WORDS and not isinstance(value, Tensor):
            word = _number(value)
            if isinstance(word, Tensor):
                split[name] = word.to(device, torch.int64)
            else:
                split[_WORDS[name]] = word - 2**64 if word >= 2**63 else word
        else:
            split[name] = _number(value) if name in _NUMBERS else value
    return split


def to_operator(options: Named, own: tuple[str, ...], device: torch.device) -> Named:
    """Return the arguments that stand for the options, where the tensors `own` have their own."""
    extra: Named = {}
    keywords: Named = {}
    settings: Named = {}
    for name, given in _split(without_memo(options), device).items():
        value = given
        if KINDS.get(name) == "flag":
            if isinstance(value, str):
                raise TypeError(f"{name} must be a bool, not str")
            value = bool(value)
        if isinstance(value, Tensor):
            (keywords if name in own else extra)[name] = value
        elif name in TENSORS:
            raise TypeError(f"{name} must be a PyTorch tensor, not {type(value).__name__}")
        elif KINDS.get(name) == "float" and is_dynamo_compiling() and _is_symbolic(value):
            # A float argument would fix its value; arithmetic on a tensor does not.
            extra[name] = torch.ones((), dtype=torch.float64, device="cpu") * value
        elif name in _KEYWORDS:
            keywords[name] = value
        elif KINDS[name] == "int" and _is_symbolic(value):  # text would fix its value
            extra[name] = torch.full((), value, dtype=torch.int64, device="cpu")
        else:  # infinity has no literal, so a float is quoted
            settings[name] = str(float(value)) if KINDS[name] == "float" else value
    if extra:
        keywords["extra"], keywords["extra_names"] = list(extra.values()), " ".join(extra)
    if settings:
        keywords["settings"] = repr(settings)
    return keywords


@lru_cache(256)
def _parse(text: str) -> tuple[tuple[str, Any], ...]:
    try:
        given = ast.literal_eval(text).items()
    except (SyntaxError, ValueError, AttributeError):
        raise ValueError(f"settings is {text!r}; it must be the text of a dict") from None
    for name, _ in given:
        if name not in KINDS or KINDS[name] == "tensor":
            raise ValueError(f"settings has {name!r}, which is no option that it can hold")
    return tuple((name, float(x) if KINDS[name] == "float" else x) for name, x in given)


def extra_names(keywords: Named) -> list[str]:
    return words(keywords, "extra_names", _IN_EXTRA)


def from_operator(positional: Sequence[Any], keywords: Named) -> Named:
    """Return the options among the arguments that follow q, k and v."""
    *own, extra = (
        positional if positional and isinstance(positional[-1], list) else (*positional, [])
    )
    names = extra_names(keywords)
    if len(names) != len(extra):
        raise ValueError(f"extra has {len(extra)} tensors, but extra_names has {names}")
    given = [(name, x) for name, x in zip(FORWARD_ARGUMENTS, own, strict=False) if x is not None]
    given += zip(names, extra, strict=True)
    given += [(name, x) for name, x in keywords.items() if x is not None and name in _KEYWORDS]
    given += [(name, True) for name in words(keywords, "flags", _FLAGS)]
    given += _parse(keywords.get("settings") or "{}")
    options: Named = {}
    for name, value in given:
        option = name.removesuffix("_value") if name in _WORDS.values() else name
        if option in options:
            raise ValueError(f"{option} is given twice")
        options[option] = value
    for name, (first, second) in _PAIRS.items():
        if first in options or second in options:
            if name in options:
                raise ValueError(f"{name} is given twice")
            options[name] = (options.pop(first, None), options.pop(second, None))
    return options


def named(operator: Any, positional: Sequence[Any], keywords: Named) -> tuple[Named, Named]:
    """Return an operator's own tensors by name, which end with v, and the options."""
    names = [argument.name for argument in operator._schema.arguments]
    count = names.index("v") + 1
    own = dict(zip(names[:count], positional, strict=False))
    return own, from_operator(positional[count:], keywords)
