"""Rapt standing in for PyTorch's attention, so that a program cannot tell the two apart.

PyTorch has several kernels. Which it would choose decides the output's strides, and which tensors
a program may overwrite before backward.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.attention import SDPBackend

from rapt import _native, _sdpa
from rapt.torch import _calls, _derivatives, _jagged, _operators

OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_CHOICE = torch.ops.aten._fused_sdp_choice.default
_UNFUSED, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value
_FLASH = SDPBackend.FLASH_ATTENTION.value
_PLAIN = frozenset((Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor))
_TYPES = frozenset((torch.float32, torch.float16, torch.bfloat16))
_MAX_GPU_DIM = 512  # RAPT_MAX_GPU_DIM


def _fused_kernels_allowed() -> bool:
    """False inside sdpa_kernel(SDPBackend.MATH), which people use for second derivatives."""
    cuda = torch.backends.cuda
    allowed = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled()
    return bool(allowed or cuda.cudnn_sdp_enabled())


@cache
def _has_kernels(gpu: int) -> bool:
    try:
        return bool(_native.device_describe(2 if torch.version.hip else 1, gpu)[2])
    except RuntimeError:  # Rapt cannot use the driver
        return False


def _has_derivatives(mask: Tensor | None, dropout: float) -> bool:
    """Whether Rapt has the second derivatives that the running transforms may ask for later."""
    if dropout or _functorch.TransformType.Functionalize in _derivatives.transforms():
        return False
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    if _derivatives.is_twice_forward():
        return False
    while mask is not None and not mask.requires_grad:
        wrapped = _functorch.is_functorch_wrapped_tensor(mask)
        mask = _functorch.get_unwrapped(mask) if wrapped else None
    return mask is None


def _takes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """What can be told beforehand. While a graph is traced, no later refusal can be caught."""
    if query.dtype not in _TYPES or not (query.numel() and value.numel()):
        return False
    if mask is not None and (
        (mask.dtype != torch.bool and mask.dtype not in _TYPES)
        or mask.ndim > max(query.ndim, key.ndim)
        or mask.is_cuda != query.is_cuda
    ):
        return False
    return not query.is_cuda or (
        max(query.size(-1), value.size(-1)) <= _MAX_GPU_DIM and _has_kernels(query.get_device())
    )


def _pytorchs_choice(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, gqa: bool
) -> int | None:
    """The quick way is the dispatcher's, where a mode would see it and a view be resolved."""
    is_lazy = q.is_neg() or k.is_neg() or v.is_neg() or (mask is not None and mask.is_neg())
    try:
        if type(q) is Tensor and not is_lazy and not torch._C._len_torch_dispatch_stack():
            return torch._fused_sdp_choice(q, k, v, mask, dropout, causal, enable_gqa=gqa)
        key = torch.DispatchKey.CUDA if q.is_cuda else torch.DispatchKey.CPU
        return int(_CHOICE._op_dk(key, q, k, v, mask, dropout, causal, enable_gqa=gqa))
    except (RuntimeError, IndexError):  # sdpa_kernel has left it none, or the mask has one axis
        return None


def _copy_of(x: Tensor) -> Tensor:
    """A copy. Axes that were expanded stay so, unless each element has its own gradient."""
    if x.requires_grad or 0 not in x.stride():
        return x.clone()
    return x[tuple(slice(None if step else 1) for step in x.stride())].clone().expand(x.shape)


def _splits_tokens(x: Any) -> bool:
    """As PyTorch's context parallelism does, which needs PyTorch's own operators."""
    return any(getattr(placement, "dim", -1) >= x.ndim - 2 for placement in x.placements)


def _attend_wrapped(q: Any, k: Any, v: Any, mask: Any, *others: Any) -> Tensor | None:
    """Jagged tensors and DTensors. Any other subclass has rules of its own."""
    given = (q, k, v) if mask is None else (q, k, v, mask)
    is_sharded = all(map(_operators.is_dtensor, given)) and not any(map(_splits_tokens, (q, k, v)))
    if not (is_sharded or all(map(_jagged.is_jagged, given))) or not _fused_kernels_allowed():
        return None
    try:
        return _sdpa.attend(_calls, q, k, v, mask, *others) if _takes(q, k, v, mask) else None
    except (_native.UnsupportedError, TypeError, ValueError):
        return None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Return the output, or None if the call is PyTorch's to run or to refuse."""
    if _derivatives.is_transformed() and not _has_derivatives(mask, dropout):
        return None
    if not {type(query), type(key), type(value), Tensor if mask is None else type(mask)} <= _PLAIN:
        return _attend_wrapped(query, key, value, mask, dropout, causal, scale, enable_gqa)
    if not _takes(query, key, value, mask):
        return None
    learns = query.requires_grad or key.requires_grad or value.requires_grad
    learns = (learns or (mask is not None and mask.requires_grad)) and torch.is_grad_enabled()
    is_dense = query.is_contiguous()
    choice = None
    if learns or not is_dense or query.is_cuda:  # otherwise all of PyTorch's kernels act alike
        choice = _pytorchs_choice(query, key, value, mask, dropout, causal, enable_gqa)
    if choice in (None, _UNFUSED) and not _fused_kernels_allowed():
        return None
    # Backward needs what PyTorch would not have saved: it converts a boolean mask, and its unfused
    # attention saves only what it derives.
    if learns and mask is not None and (choice == _UNFUSED or mask.dtype == torch.bool):
        mask = _copy_of(mask)
    if learns and choice == _UNFUSED:
        query, key, value = _copy_of(query), _copy_of(key), _copy_of(value)
    try:
        out: Tensor = _sdpa.attend(
            _calls, query, key, value, mask, dropout, causal, scale, enable_gqa
        )
    except (_native.UnsupportedError, TypeError, ValueError):
        return None
    if choice == _UNFUSED:
        return out.clone(memory_format=torch.contiguous_format) if learns else out.contiguous()
    if choice == _EFFICIENT:
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    if choice == _FLASH and query.is_cuda and query.size(-1) % 8:  # it runs on padded copies
        return out.contiguous()
    if is_dense:
        return out
    if 0 in query.stride() and out.shape == query.shape:  # an expanded axis has no place of its own
        like = torch.empty_like(query)
        return out if like.stride() == out.stride() else like.copy_(out)
    return _calls.in_order_of(query, out)
