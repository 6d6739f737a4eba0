"""Finds the parts of a model, other than attention, that carry one document into the next."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

# Of `layer_types`, those whose tokens meet only in attention. The second line has older names.
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "indexed_attention"}
_PLAIN_LAYERS |= {"attention", "deepseek_sparse_attention", "moe", "mlp"}
# Settings that pool a token with its neighbours.
_MIXING_SETTINGS = ("trigram_input", "num_landmarks")


def _convolving_layers(module: torch.nn.Module, config: Any) -> Iterator[torch.nn.Module]:
    """The layers that convolve along the tokens, as recurrent ones do, outside other towers."""
    for child in module.children():
        if isinstance(child, (torch.nn.Conv1d, torch.nn.Conv2d)):
            # Some models give their tokens a height of one. A kernel with a height is for images.
            *height, width = child.kernel_size
            if width > 1 and height in ([], [1]):
                yield module
        elif not isinstance(child, PreTrainedModel) or isinstance(child.config, type(config)):
            yield from _convolving_layers(child, config)


@functools.cache
def _source(layer: type) -> str:
    try:
        return inspect.getsource(layer)
    except (OSError, TypeError):  # typed in a notebook
        return ""


@torch.compiler.assume_constant_result
def _reads_any(layer: type, keywords: tuple[str, ...]) -> bool:
    return any(keyword in _source(layer) for keyword in keywords)


def mixing_part(model: Any, boundaries: tuple[str, ...]) -> str | None:
    """Describes such a part. One that reads any of the keywords in `boundaries` is trusted."""
    layers = list(_convolving_layers(model, model.config))
    for layer in layers:
        if not _reads_any(type(layer), boundaries):
            return f"the convolution in {type(layer).__name__}"
    kinds = set(getattr(model.config, "layer_types", None) or ()) - _PLAIN_LAYERS
    if kinds and not layers:
        return f"each {min(kinds)} layer"
    return next((name for name in _MIXING_SETTINGS if getattr(model.config, name, None)), None)
