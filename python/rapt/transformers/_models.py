"""What the adapter must learn from whole models, because their layers do not pass it on.

Many models give neither their masks nor their attention function the packing of the batch, or
`output_attentions`. So each call of a model is read on its way in.
"""

from __future__ import annotations

import functools
import inspect
import logging
import sys
import threading
from typing import Any

import torch
from transformers import PreTrainedModel

from ._documents import DOCUMENTS_KEYWORD, Documents, find_documents, is_readable, offsets_of
from ._indexer import padding_keyword
from ._mixing import mixing_part

NAME = "rapt"

_logger = logging.getLogger("rapt")
_stock_check = PreTrainedModel.get_correct_attn_implementation


class _CurrentCall(threading.local):
    """Checkpointing reruns layers after the call has ended, so no layer's output may depend on
    this. Masks are made once, and carry the documents to the layers."""

    def __init__(self) -> None:
        self.documents: Documents | None = None
        self.wants_weights = False


current = _CurrentCall()


def _stock_call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Looked up each time, because torch.export and torch.fx replace it while they trace.
    return super(PreTrainedModel, model).__call__(*args, **kwargs)


@functools.cache
def _parameters_of(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)[1:]


def _by_name(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not args:
        return kwargs
    if torch.compiler.is_compiling() or not inspect.ismethod(model.forward):
        names = tuple(inspect.signature(model.forward).parameters)
    else:  # reading a signature takes longer than a layer's attention
        names = _parameters_of(model.forward.__func__)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _takes_any_keyword(model: Any) -> bool:
    parameters = inspect.signature(model.forward).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _offset_keywords(documents: Documents) -> dict[str, Any]:
    """Indexers and recurrent layers read only these, so both forms of packing must give them."""
    if len(documents.numbers) > 1 or not is_readable(documents.numbers):
        return {}
    if documents.offsets is None:
        documents.offsets = offsets_of(documents.numbers)
    longest = int(documents.offsets.diff().max())
    return {
        "cu_seq_lens_q": documents.offsets,
        "cu_seq_lens_k": documents.offsets,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _for_packed_call(model: Any, documents: Documents, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords to call the model with, if it can keep the documents apart."""
    config = model.config
    is_text_model = config.get_text_config() is config and isinstance(config, documents.configs)
    if _takes_any_keyword(model):
        if is_text_model and kwargs.get("cu_seq_lens_q") is None:
            kwargs = kwargs | _offset_keywords(documents)
        if kwargs.get("cu_seq_lens_q") is not None:
            kwargs = kwargs | {DOCUMENTS_KEYWORD: documents}
    if is_text_model:
        given = tuple(name for name in ("cu_seq_lens_q", "seq_idx") if kwargs.get(name) is not None)
        part = mixing_part(model, given)
        if part is not None:
            documents.refuse(f"{part} would mix them; pad the batch instead")
    return kwargs


def _call_on_rapt(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer_documents, outer_wants_weights = current.documents, current.wants_weights
    arguments = _by_name(model, args, kwargs)
    found = find_documents(model, arguments) if outer_documents is None else None
    documents = outer_documents if found is None else found
    if documents is not None:
        kwargs = _for_packed_call(model, documents, kwargs)
    kwargs = kwargs | padding_keyword(model, arguments)
    asked = arguments.get("output_attentions")
    if asked is None:
        asked = outer_wants_weights or getattr(model.config, "output_attentions", False)
    try:
        current.documents, current.wants_weights = documents, bool(asked)
        result = _stock_call(model, args, kwargs)
    except ValueError as error:
        # Recurrent layers object to offsets that the caller may never have passed.
        if found is not None and "packed" in str(error):
            found.refuse(str(error))
        raise
    finally:
        current.documents, current.wants_weights = outer_documents, outer_wants_weights
    if found is not None and not found.kept_apart:
        found.refuse("it makes its masks itself; pad the batch instead")
    return result


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(model.config, "_attn_implementation", None) != NAME:
        return _stock_call(model, args, kwargs)
    return _call_on_rapt(model, args, kwargs)


def _class_tables(model: Any) -> list[dict[str, Any]]:
    """The tables from which older models pick an attention class by the implementation's name."""
    modules = [sys.modules.get(base.__module__) for base in type(model).__mro__]
    values = [value for module in modules if module for value in vars(module).values()]
    tables = [value for value in values if type(value) is dict]
    return [
        table
        for table in tables
        if isinstance(table.get("eager"), type) and issubclass(table["eager"], torch.nn.Module)
    ]


def _check(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers calls this before a model builds its layers."""
    name = _stock_check(model, *args, **kwargs)
    if name == NAME:
        tables = _class_tables(model)
        for table in tables:
            table.setdefault(NAME, table["eager"])  # Rapt's masks read as eager attention's
        if tables or not model._can_set_attn_implementation():
            _logger.warning(
                "%s has attention code of its own, which keeps running in place of Rapt",
                type(model).__name__,
            )
    return name


def watch_models() -> None:
    PreTrainedModel.__call__ = _call
    PreTrainedModel.get_correct_attn_implementation = _check
