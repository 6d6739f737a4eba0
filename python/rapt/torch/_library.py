"""Lends PyTorch to the extension, and runs the passes on real tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

from rapt import _buffers, _native
from rapt._types import Named

if not hasattr(Tensor, "__dlpack_c_exchange_api__") or torch.__version__ < "2.11.0.dev":
    raise ImportError(f"Rapt needs PyTorch 2.11 or later, not {torch.__version__}")

# The bits of _native.needs, as in python/native/eager.c.
GRAD, DISPATCH, AUTOCAST, PROFILED = 1, 2, 4, 8

# Autograd must learn of a write that PyTorch did not make, or it would trust a stale saved tensor.
mark_written = torch._C._increment_version

_native.use_torch(
    torch,
    Tensor,
    torch.nn.Parameter,
    mark_written,
    torch.is_grad_enabled,
    torch._C._is_any_autocast_enabled,
    (
        torch._C._len_torch_dispatch_stack,
        torch._C._are_functorch_transforms_active,
        getattr(torch._C, "_is_tracing", bool),  # TorchScript is being removed
    ),
    forward_ad,
    profiler,
)


class _Torch:
    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return like.new_empty(shape, dtype=dtype)

    def swapped(self, like: Tensor, shape: tuple[int, ...], dtype: Any, axis: int) -> Tensor:
        order = (*range(axis), axis + 1, axis, *range(axis + 2, len(shape)))
        return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)

    def strides(self, array: Tensor) -> tuple[int, ...]:
        return array.stride()

    def draw_seed(self, like: Tensor) -> Tensor:
        # An ordinary random operator, so that checkpointing, CUDA graphs, vmap and the compiler
        # each treat it as they do PyTorch's own dropout.
        return torch.randint(2**63 - 1, (1,), device=like.device)


library = _Torch()


def needs_of(q: Tensor, k: Tensor, v: Tensor, others: Named | tuple[Named, ...]) -> int:
    """What a call on these tensors, and those among the others, needs beyond a direct run."""
    return DISPATCH | AUTOCAST if is_dynamo_compiling() else _native.needs(q, k, v, others)


def backward_options(options: Named) -> Named:
    if options.get("deterministic") is None and torch.are_deterministic_algorithms_enabled():
        return {**options, "deterministic": True}
    return options


# The results that the extension allocates by itself.
_ROWS = frozenset(("out", "lse", "stats", "d_q", "d_k", "d_v"))


def _run(backward: bool, *arguments: Any) -> tuple[str, ...]:
    if not profiler._is_profiler_enabled:
        return _native.run(backward, *arguments)
    with profiler.record_function("rapt::backward" if backward else "rapt::forward"):
        return _native.run(backward, *arguments)


def run_forward(q: Tensor, k: Tensor, v: Tensor, requests: Named, options: Named) -> Named:
    results = _buffers.for_forward(library, q, k, v, requests, options, _ROWS)
    results["kernels"] = _run(False, q, k, v, results, options)
    return results


def run_backward(
    q: Tensor, k: Tensor, v: Tensor, requests: Named, options: Named, dtype: Any
) -> Named:
    left = _ROWS if dtype is None else ()
    results = _buffers.for_backward(library, q, k, v, requests, options, dtype, left)
    results["kernels"] = _run(True, q, k, v, results, backward_options(options))
    return results


def with_fast_rows(d_out: Tensor) -> Tensor:
    """Copy the expanded gradient that a sum or a mean leaves, which only slower kernels load."""
    strides = d_out.stride()
    return d_out.contiguous() if strides[-1] != 1 or 0 in strides else d_out


def autocast(q: Tensor, k: Tensor, v: Tensor, options: Named) -> tuple[Tensor, Tensor, Tensor]:
    """Cast the operands of the products, those in `options` too. A cache keeps its type."""
    kind = q.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return q, k, v
    dtype = torch.get_autocast_dtype(kind)
    castable = (torch.float32, torch.float16, torch.bfloat16)

    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if x.dtype in castable else x

    if all(options.get(name) is None for name in ("page_table", "cache_index", "k_new")):
        k, v = cast(k), cast(v)
    elif k.dtype in castable:
        dtype = k.dtype
    for name in ("qv", "k_new", "v_new"):
        if isinstance(options.get(name), Tensor):
            options[name] = cast(options[name])
    return cast(q), k, v
