"""Lets the calls that share their masks find the hidden and the full tiles only once."""

import functools
import re
import weakref
from typing import Any, NamedTuple

from rapt import _native
from rapt._types import Array, Named

_BOUNDS = ("_offsets", "_starts", "_lengths", "_length_sums", "_positions")
_TENSORS = ("mask", "block_mask", *sorted(n for n in _native.options if n.endswith(_BOUNDS)))


@functools.lru_cache(256)
def _words_of(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))


def _read_by_masks(options: Named) -> tuple[Named, list[str]]:
    """The tensors and the texts. What only score_mod captures may differ from layer to layer."""
    tensors = {name: options[name] for name in _TENSORS if options.get(name) is not None}
    texts = [options.get("mask_mod") or ""]
    words = _words_of(texts[0])
    for place, item in enumerate((options.get("captured_names") or "").split()):
        name, is_number, _ = item.partition("=")
        if name in words and is_number:
            texts.append(item)
        elif name in words:
            tensors[f"captured {name}"] = options[f"captured_{place}"]
    return tensors, texts


class _Kept(NamedTuple):
    state: list[Any]
    owners: list[weakref.ref[Any]]  # an id in the state means nothing once its owner is gone
    buffer: Array


class MaskMemo:
    """Remembers which tiles a call's masks hide or keep. Give it to each layer as `mask_memo`.

    It starts afresh whenever the masks, or anything that they depend on, have changed.
    """

    def __init__(self) -> None:
        self._kept: _Kept | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return MaskMemo, ()

    def _buffer_for(self, options: Named, size: int, numbers: bytes, gpu: int) -> Array:
        """The extension calls this before a run on tensors. `gpu` is -1 for the host's memory."""
        import torch

        tensors, texts = _read_by_masks(options)
        # A graph's replays would not be checked, and an inference tensor counts no writes.
        if (gpu >= 0 and torch.cuda.is_current_stream_capturing()) or any(
            x.is_inference() for x in tensors.values()
        ):
            return None
        state: list[Any] = [size, numbers, texts]
        owners = []
        for name, x in tensors.items():
            # A view shares its base's count of writes, so each layer may make its own.
            base, storage = x if x._base is None else x._base, x.untyped_storage()
            owners += [base, storage]
            layout = x.data_ptr(), x.dtype, x.shape, x.stride()
            state.append((name, id(base), id(storage), x._version, layout))
        kept = self._kept
        if not kept or kept.state != state or any(owner() is None for owner in kept.owners):
            buffer = torch.zeros(size, dtype=torch.uint8, device="cpu" if gpu < 0 else gpu)
            kept = self._kept = _Kept(state, [weakref.ref(x) for x in owners], buffer)
        return kept.buffer


def without_memo(options: Named) -> Named:
    """For an operator, which can keep nothing between calls."""
    memo = options.get("mask_memo")
    if memo is not None and not isinstance(memo, MaskMemo):
        raise TypeError(f"mask_memo must be a rapt.MaskMemo, not {type(memo).__name__}")
    return {name: x for name, x in options.items() if name != "mask_memo"}
