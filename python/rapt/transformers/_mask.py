"""The mask function: describes a transformers mask by Rapt's options, without building it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import (
    causal_mask_function,
    eager_mask,
    prepare_padding_mask,
    sdpa_mask,
)

from ._documents import Documents, is_readable, offsets_of
from ._models import current
from ._pattern import Pattern, read_pattern
from ._traced import traced_options

Options = dict[str, Any]
MaskFunction = Callable[..., Any]

_LAYOUT_METHODS = {"size", "dim", "numel", "stride", "storage_offset", "untyped_storage"}
_LAYOUT_METHODS |= {"_is_view", "is_conj", "is_neg", "is_floating_point", "__len__", "__hash__"}
_LAYOUT_METHODS |= {"get_device"}
_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "data", "real"}


def _reads_values(func: Any) -> bool:
    if func.__name__ in ("__get__", "__set__"):
        return func.__self__.__name__ in _VALUE_PROPERTIES
    return func.__name__ not in _LAYOUT_METHODS


class LazyMask(Tensor):
    """The additive (batch, 1, queries, keys) mask of eager attention, built only if it is read.

    Rapt reads `options` instead. A model that slices, edits or adds the mask gets the real one,
    as it would with eager attention, and from then on Rapt uses that one too.
    """

    options: Options
    sizes: tuple[int, ...]  # its shape, which is slow to read through __torch_function__
    build: Callable[[], Tensor]
    built: Tensor | None
    has_documents: bool  # it keeps apart the documents of the model's call

    @staticmethod
    def of(
        like: Tensor, options: Options, build: Callable[[], Tensor], has_documents: bool
    ) -> LazyMask:
        if not torch.compiler.is_dynamo_compiling() and type(like) is not Tensor:
            mask = _StoragelessMask.shaped(like)
        else:
            mask = like.as_subclass(LazyMask)
        mask.options, mask.build, mask.built = options, build, None
        mask.has_documents, mask.sizes = has_documents, tuple(like.shape)
        return mask

    def dense(self) -> Tensor:
        if self.built is None:
            self.built = self.build()
        return self.built

    def _moved(self, args: Any, kwargs: Any) -> Tensor:
        """`to`, which device maps and mixed precision call on each layer's arguments."""
        target = torch.full((), torch.nan, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not target.is_floating_point() or self.built is not None:
            return self.dense().to(*args, **kwargs)
        if (target.device, target.dtype) == (self.device, self.dtype):
            return self
        options = tree_map_only(Tensor, lambda array: array.to(target.device), self.options)
        like = target.expand(self.shape)
        return LazyMask.of(like, options, lambda: self.build().to(target), self.has_documents)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.contiguous or func is Tensor.detach:
                return args[0]
            if func is Tensor.to and isinstance(args[0], LazyMask):
                return args[0]._moved(args[1:], kwargs)
            if _reads_values(func):
                args, kwargs = tree_map_only(LazyMask, LazyMask.dense, (args, kwargs))
            return func(*args, **kwargs)


class _StoragelessMask(LazyMask):
    """For torch.export and fake tensors, whose class cannot be changed to another."""

    @staticmethod
    def shaped(like: Tensor) -> LazyMask:
        return Tensor._make_wrapper_subclass(
            _StoragelessMask, like.shape, like.stride(), dtype=like.dtype, device=like.device
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(LazyMask, LazyMask.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def _band(pattern: Pattern) -> Options:
    causal = pattern.right == 0
    window = (pattern.left, None if causal else pattern.right)
    return {"causal": causal, "window": None if window == (None, None) else window}


def _padding(keep: Tensor) -> Options:
    """Each row's run of real keys, from a (batch, keys) mask, and the mask too if it has holes."""
    if is_readable(keep) and keep.all():
        return {}
    starts = (keep.cumsum(-1) == 0).sum(-1, dtype=torch.int32)
    ends = (keep.flip(-1).cumsum(-1) > 0).sum(-1, dtype=torch.int32)
    lengths = (ends - starts).clamp(min=0)
    solid = is_readable(keep) and bool(keep.sum() == lengths.sum())
    options = {"k_starts": starts, "k_lengths": lengths}
    return options if solid else {**options, "mask": keep[:, None, None, :]}


def _positions(
    pattern: Pattern, starts: Tensor | None, q_offset: int | Tensor, kv_offset: int, zeros: Tensor
) -> Options:
    """Places each sequence's first query and first real key on the axis that the mask counts."""
    shift = zeros
    if pattern.chunks is not None:
        size, origins = pattern.chunks
        shift = -origins % size
    first_key = shift + kv_offset if starts is None else shift + kv_offset + starts
    return {
        "align": "top_left",
        "q_positions": (shift + q_offset).to(torch.int32),
        "k_positions": first_key.to(torch.int32),
    }


def _structured_options(
    pattern: Pattern,
    shape: tuple[int, int, int],
    q_offset: int | Tensor,
    kv_offset: int,
    attention_mask: Tensor | None,
    device: torch.device | str,
) -> Options:
    batch, queries, keys = shape
    options = _band(pattern)
    if attention_mask is not None:
        keep = prepare_padding_mask(attention_mask, keys, kv_offset)
        keep = keep[:, kv_offset : kv_offset + keys].expand(batch, -1)
    if pattern.documents is not None:  # never with a cache that holds other tokens
        options["q_offsets"] = options["k_offsets"] = offsets_of(pattern.documents)
        if attention_mask is not None and not (is_readable(keep) and keep.all()):
            options["mask"] = keep.reshape(1, 1, 1, -1)
        return options
    if attention_mask is not None:
        options.update(_padding(keep))
    if pattern.chunks is not None:
        options["chunk"] = pattern.chunks[0]
    elif pattern.left is None and pattern.right is None:
        return options
    ends_together = not isinstance(q_offset, Tensor) and q_offset + queries == kv_offset + keys
    if "chunk" in options or "k_starts" in options or not ends_together:
        zeros = torch.zeros(batch, dtype=torch.int32, device=device)
        options.update(_positions(pattern, options.get("k_starts"), q_offset, kv_offset, zeros))
    return options


def _document_numbers(
    documents: Documents, q_offset: int | Tensor, keys: int, device: torch.device | str
) -> Tensor | None:
    """Each key's document. The only other keys allowed are an empty static cache's."""
    numbers = documents.numbers.to(device)
    spare = keys - numbers.shape[1]
    documents.kept_apart = True
    if not isinstance(q_offset, Tensor) and q_offset == 0 and spare == 0:
        return numbers
    if not is_readable(numbers) or q_offset != 0 or spare < 0:
        documents.refuse("its keys are not just the packed tokens; pass no cache")
        return None
    return torch.nn.functional.pad(numbers, (0, spare), value=-1)


def _within_documents(mask_function: MaskFunction, numbers: Tensor) -> MaskFunction:
    def keeps(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        together = numbers[batch, query] == numbers[batch, key]
        return together & mask_function(batch, head, query, key)

    return keeps


def _chunks_of_documents(pattern: Pattern, size: int, numbers: Tensor) -> MaskFunction:
    """The pattern, with its chunks counted from the start of each document and not of the row."""
    tokens = torch.arange(numbers.shape[1], device=numbers.device).expand_as(numbers)
    begins = torch.diff(numbers, prepend=numbers[:, :1]) != 0
    chunks = (tokens - (tokens * begins).cummax(-1).values) // size

    def keeps(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        seen = chunks[batch, query] == chunks[batch, key]
        if pattern.left is not None:
            seen = seen & (query - key <= pattern.left)
        return seen if pattern.right is None else seen & (key - query <= pattern.right)

    return keeps


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    config: object = None,
    **unused: Any,
) -> Tensor | None:
    """The mask function that `register` gives to transformers' AttentionMaskInterface."""
    documents, numbers = current.documents, None
    if documents is not None and documents.cover(config, batch_size, q_length):
        numbers = _document_numbers(documents, q_offset, kv_length, device)
    hides_nothing = attention_mask is None and local_size is None and numbers is None
    if allow_is_bidirectional_skip and hides_nothing:
        return None  # cross-attention may not even have told us the number of keys
    pattern = read_pattern(mask_function, has_overlays=use_vmap)
    if numbers is not None:
        if pattern is not None and pattern.documents is not None:
            numbers = numbers + pattern.documents
        if pattern is not None and pattern.chunks is not None:
            mask_function = _chunks_of_documents(pattern, pattern.chunks[0], numbers)
        if pattern is not None:
            pattern.documents = numbers
        mask_function = _within_documents(mask_function, numbers)
    if pattern is not None and pattern.documents is not None:
        has_offsets = pattern.chunks is None and kv_length == q_length
        pattern = pattern if has_offsets else None
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache advances its own in place
    arguments = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "use_vmap": use_vmap,
        "device": device,
    }
    # Code that gets past __torch_function__ to the storage reads NaN, not a wrong mask.
    like = torch.full((), torch.nan, dtype=dtype, device=device)
    like = like.expand(batch_size, 1, q_length, kv_length)
    if pattern is None:
        traced = traced_options(mask_function, q_offset, kv_offset, attention_mask, like)
        options = traced or {"mask": sdpa_mask(**arguments, allow_is_causal_skip=False)}
    else:
        shape = (batch_size, q_length, kv_length)
        options = _structured_options(pattern, shape, q_offset, kv_offset, attention_mask, device)
    build = partial(eager_mask, **arguments, dtype=dtype)
    return LazyMask.of(like, options, build, has_documents=numbers is not None)
