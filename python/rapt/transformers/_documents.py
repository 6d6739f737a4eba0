"""Finds the documents that a model's arguments pack into each row of its batch."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

import rapt

# Travels to the layers beside cu_seq_lens_q, and says which tokens those offsets count.
DOCUMENTS_KEYWORD = "rapt_documents"


def is_readable(array: Tensor) -> bool:
    return not (is_tracing(array) or array.is_meta)


def offsets_of(numbers: Tensor) -> Tensor:
    """Every row's documents, as the sequences of one packed row."""
    begins = torch.diff(numbers, prepend=numbers[:, :1] - 1).flatten() != 0
    running = begins.cumsum(0) - 1
    # A traced graph cannot count the documents, so it has room for one a token, mostly empty.
    count = int(running[-1]) + 1 if is_readable(numbers) else running.numel()
    return torch.searchsorted(
        running, torch.arange(count + 1, device=numbers.device), out_int32=True
    )


class Documents:
    """The packing of one call of a model. In a traced graph, each row may be one document."""

    def __init__(self, model: Any, numbers: Tensor, offsets: Tensor | None) -> None:
        self.model_name = type(model).__name__
        self.configs = (type(model.config), type(model.config.get_text_config()))
        self.numbers = numbers  # (batch, tokens): from 0, and rising at each new document
        self.offsets = offsets  # the cu_seq_lens_q that the layers will get
        self.kept_apart = False  # a mask or a layer has taken them

    def cover(self, config: object, batch: int, tokens: int) -> bool:
        """Whether these are the packed tokens, and not another tower's."""
        is_text = config is None or isinstance(config, self.configs)
        return is_text and self.numbers.shape == (batch, tokens)

    def refuse(
        self,
        reason: str,
        only_if: Tensor | bool = True,
        error: type[Exception] = rapt.UnsupportedError,
    ) -> None:
        """Raises if the batch is packed. A traced graph does so when it runs."""
        message = (
            f'attn_implementation="rapt" cannot keep packed documents apart in {self.model_name}: '
            f"{reason}"
        )
        refused = self.numbers.any() & only_if
        if not is_readable(refused):
            torch._assert_async(~refused, message)
        elif refused:
            raise error(message)


def _token_shape(arguments: dict[str, Any]) -> tuple[int, ...] | None:
    for name, axes in (("input_ids", 2), ("inputs_embeds", 3)):
        tokens = arguments.get(name)
        if isinstance(tokens, Tensor) and tokens.ndim == axes:
            return tuple(tokens.shape[:2])
    return None


def _numbers_from_offsets(offsets: Tensor, shape: tuple[int, ...]) -> Tensor:
    tokens = torch.arange(shape[0] * shape[1], device=offsets.device).view(shape)
    numbers = torch.searchsorted(offsets.contiguous(), tokens, right=True)
    return numbers - numbers[:, :1]


def _numbers_from_positions(positions: object, shape: tuple[int, ...]) -> Tensor | None:
    """A document begins wherever a row's positions return to their lowest. A mere gap is none."""
    if not isinstance(positions, Tensor):
        return None
    if positions.ndim == 3 and positions.shape[0] == 4:  # the text's, then three rotary axes
        positions = positions[0]
    if positions.shape not in (shape, (1, shape[1]), (shape[1],)):
        return None
    positions = positions.expand(shape)
    numbers = (positions == positions.amin(-1, keepdim=True)).cumsum(-1)
    return numbers - numbers[:, :1]


def find_documents(model: Any, arguments: dict[str, Any]) -> Documents | None:
    """The packing that `cu_seq_lens_q` or `position_ids` gives, unless a mask says otherwise."""
    shape, mask = _token_shape(arguments), arguments.get("attention_mask")
    if shape is None or shape[1] < 2 or not (mask is None or getattr(mask, "ndim", 0) == 2):
        return None
    offsets = arguments.get("cu_seq_lens_q")
    if offsets is None:
        numbers = _numbers_from_positions(arguments.get("position_ids"), shape)
    else:
        numbers = _numbers_from_offsets(offsets, shape)
    if numbers is None or (is_readable(numbers) and not numbers.any()):
        return None

    documents = Documents(model, numbers, offsets)
    if mask is not None:
        unpadded = mask.all().to(numbers.device)
        if offsets is not None:
            documents.refuse("cu_seq_lens_q cannot be combined with padding", ~unpadded, ValueError)
        elif not is_readable(numbers):
            # Planning for documents here would slow every compiled padded batch.
            documents.refuse("under tracing, leave attention_mask out", only_if=unpadded)
            return None
        elif not unpadded:
            return None  # padding takes any positions, and transformers reads no packing beside it
    has_decoder = "decoder_input_ids" in inspect.signature(model.forward).parameters
    if has_decoder or arguments.get("encoder_hidden_states") is not None:
        documents.refuse("it has cross-attention; pad the batch instead")
        return None
    return documents
