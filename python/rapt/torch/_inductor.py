"""Tells Inductor how to call an operator: with no needless copy, and without the dispatcher.

Converting an operator's many arguments takes the dispatcher longer than a small layer takes the
GPU. This module imports Inductor, so it is imported only once Inductor has been.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch._inductor.codegen.custom_extern_kernel_codegen import (
    CUSTOM_EXTERN_KERNEL_CODEGEN,
    CustomCodegen,
)
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.ir import ExternKernel
from torch._inductor.lowering import constrain_to_fake_tensor, make_fallback
from torch._inductor.virtualized import V
from torch._prims_common import is_contiguous_or_false

from rapt._types import Named


def _laid_out(name: str, value: Any, traced: Any) -> Any:
    """Inductor pads a bias of odd sizes, and would copy it in each pass to undo that."""
    if name in ("bias", "mask") and traced is not None and is_contiguous_or_false(traced):
        order = list(reversed(range(traced.ndim)))
        return ExternKernel.require_stride_order(value, order, allow_padding=True)
    return constrain_to_fake_tensor(value, traced)


def _lay_out(node: Any, *positional: Any, **keywords: Any) -> tuple[tuple[Any, ...], Named]:
    """Give each tensor the strides that it was traced with, if its call was traced."""
    names = [argument.name for argument in node.target._schema.arguments]
    traced_positional, traced_keywords = node.meta.get("eager_input_vals", ((), {}))
    traced = dict(zip(names, traced_positional, strict=False)) | traced_keywords
    given = dict(zip(names, positional, strict=False)) | keywords
    fitted = {name: _laid_out(name, x, traced.get(name)) for name, x in given.items()}
    return tuple(fitted.pop(name) for name in names[: len(positional)]), fitted


def _kernel_arguments(node: Any) -> list[str]:
    """As the dispatcher gives them: by position where they can be, and with no needless None."""
    declared = node.op_overload._schema.arguments
    texts = dict(zip((x.name for x in declared), node.codegen_args(), strict=False))
    texts.update(text.split("=", 1) for text in node.codegen_kwargs())
    positional = [texts.pop(x.name, "None") for x in declared if not x.kwarg_only]
    while positional[-1] == "None":
        positional.pop()
    return positional + [f"{name}={text}" for name, text in texts.items() if text != "None"]


class _DirectCall(ExternKernelAllocLine):
    def codegen(self, code: Any) -> None:
        # The code is cached on disk, where a Rapt that has no `direct` may find it.
        operator = self.node.python_kernel_name
        callee = f"getattr({operator}, 'direct', {operator})"
        arguments = ", ".join(_kernel_arguments(self.node))
        code.writeline(f"{self.node.get_name()} = {callee}({arguments})")


def _write_call(node: Any, write: Callable[[Any], None]) -> None:
    write(_DirectCall(V.graph.wrapper_code, node))


@cache
def register(operator: Any) -> None:
    make_fallback(operator, _lay_out, warn=False)
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = CustomCodegen(python=_write_call)
