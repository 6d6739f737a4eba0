"""Imported only while torch.compile traces, since it imports the compiler."""

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from rapt._types import Named


@torch.compiler.assume_constant_result
def _may_be_captured() -> bool:
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        backend = InstructionTranslator.current_tx().output.compiler_fn
    except (ImportError, AttributeError):  # these are private
        return True
    settings: Named = getattr(backend, "get_compiler_config", dict)() or {}
    return bool(settings.get("triton.cudagraphs")) or "cudagraphs" in getattr(
        backend, "__name__", ""
    )


def with_fixed_floats(options: Named) -> Named:
    """A float that varies travels in a tensor on the host, which a CUDA graph cannot read. So
    where the compiler makes such graphs, it must compile each value."""
    floats = [name for name, x in options.items() if isinstance(x, float)]
    if not floats or not _may_be_captured():
        return options
    return options | {name: guard_scalar(options[name]) for name in floats}
