"""Which axes of a call's arrays are independent, so that a framework can shard or map them."""

from collections.abc import Mapping, Sequence
from typing import Any

from rapt import _native

BATCH, HEADS, WHOLE = "b", "h", "."


def _any_given(options: Mapping[str, Any], *names: str) -> bool:
    return any(options.get(name) is not None for name in names)


def splittable(options: Mapping[str, Any]) -> str:
    """The letters of the axes whose parts can be computed alone."""
    text = " ".join([options.get("score_mod") or "", options.get("mask_mod") or ""])
    # A function would be given its part's own numbers as b and h.
    fixed = "".join([x if x.isalnum() or x == "_" else " " for x in text]).split()
    if _any_given(options, "q_offsets", "k_offsets", "q_length_sums", "k_length_sums", "k_new"):
        fixed.append(BATCH)
    return "".join(letter for letter in (BATCH, HEADS) if letter not in fixed)


def letters(name: str, ndim: int, options: Mapping[str, Any]) -> str:
    """A letter for each axis of an argument."""
    axes, has_rows = _native.axes[name]
    if has_rows and not options.get("heads_first"):
        axes = axes[0] + axes[2] + axes[1] + axes[3:]
    if name == "page_table" and _any_given(options, "cache_index"):
        axes = ""
    axes = axes.replace("e", WHOLE if _any_given(options, "page_table", "cache_index") else BATCH)
    kept = splittable(options)
    axes = "".join(letter if letter in kept else WHOLE for letter in axes).rjust(ndim, WHOLE)
    return axes[len(axes) - ndim :]


def varying(letters: str, shape: Sequence[int]) -> str:
    """An axis of size 1 is whole: the parts share it."""
    return "".join(WHOLE if size == 1 else x for x, size in zip(letters, shape, strict=True))
