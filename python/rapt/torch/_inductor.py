"""Makes Inductor's generated Python call an operator's kernel without the dispatcher.

Inductor spells out all of an operator's arguments, which the dispatcher then converts four times.
That takes the host longer than a small layer takes the GPU. This module imports Inductor, so it is
imported only once Inductor has been.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.custom_extern_kernel_codegen import (
    CUSTOM_EXTERN_KERNEL_CODEGEN,
    CustomCodegen,
)
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.virtualized import V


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


def call_directly(operator: Any) -> None:
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = CustomCodegen(python=_write_call)
