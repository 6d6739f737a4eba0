"""rapt.store on tensors, and its operator."""

from typing import Any

import torch
from torch import Tensor

from rapt import _native
from rapt.torch._library import DISPATCH, GRAD, needs_of
from rapt.torch._operators import registry

registry.define(
    "store(Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor slots, "
    "Tensor? k_descale=None, Tensor? v_descale=None, Tensor(c!)? k_token_descale=None, "
    "Tensor(d!)? v_token_descale=None, Tensor(e!)? faults=None, SymInt? threads=None) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_operator = torch.ops.rapt.store.default
_NAMES = tuple(argument.name for argument in _operator._schema.arguments)


def _refuse_gradients(arguments: tuple[Any, ...]) -> None:
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise _native.UnsupportedError("a store has no gradient; use torch.no_grad()")


def _run(*arguments: Any) -> None:
    """The dispatcher leaves out trailing defaults."""
    _refuse_gradients(arguments)
    _native.store(*arguments, *[None] * (len(_NAMES) - len(arguments)))


registry.impl(_operator, _run, "CompositeExplicitAutograd")
torch.library.register_fake(_operator, lambda *arguments: None, lib=registry)


def store(k: Tensor, *others: Any) -> None:
    """Take `_native.store`'s arguments."""
    needs = needs_of(k, k, k, dict(zip(_NAMES[1:], others, strict=True)))
    if needs & (GRAD | DISPATCH):
        _refuse_gradients((k, *others))
        _operator(k, *others)
    else:
        _native.store(k, *others)
