"""Puts Rapt behind PyTorch's own scaled_dot_product_attention."""

import threading
from functools import partial
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal import ops

from rapt.torch import _compiler, _flash, _stand_in
from rapt.torch._stand_in import OPERATOR
from rapt.torch._switch import follow_checkpoints, state

# The operator is a composite, so autograd's keys must lead to Rapt too.
_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA")
_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


def _kernel(query: Tensor, *arguments: Any, **keywords: Any) -> Any:
    on = state.is_on()
    if type(query) is not Tensor:
        _compiler.record(on)
    takes = on and not torch._C._are_functorch_transforms_active()  # or the other kernel declined
    out = _stand_in.attend(query, *arguments, **keywords) if takes else None
    return OPERATOR.decompose(query, *arguments, **keywords) if out is None else out


def _transformed_kernel(onward: Any, keys: Any, *arguments: Any, **keywords: Any) -> Any:
    """Runs before torch.func sees the call. Afterwards, no autograd.Function could be applied."""
    out = _stand_in.attend(*arguments, **keywords) if state.is_on() else None
    return onward.call_boxed(keys, *arguments, **keywords) if out is None else out


jagged_operators: Any = ops
_stock_jagged = jagged_operators.jagged_scaled_dot_product_attention


def _jagged_kernel(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **rest: Any,
) -> Any:
    """Jagged tensors take the call in Python, so it never comes to the dispatcher."""
    on, arguments = state.is_on(), (query, key, value, attn_mask, dropout_p, is_causal)
    _compiler.record(on)
    out = _stand_in.attend(*arguments, **rest) if on else None
    return _stock_jagged(*arguments, **rest) if out is None else out


class _Installation:
    """Everything that `enable` changes in PyTorch."""

    def __init__(self) -> None:
        self.registry: torch.library.Library | None = None
        self.fast_path: bool | None = None  # the user's setting, while Rapt overrules it

    def install(self) -> None:
        if self.registry is not None:
            return
        follow_checkpoints()
        self.registry = torch.library.Library("aten", "IMPL")
        for key in _KEYS:
            self.registry.impl(OPERATOR, _kernel, key)
        kernel = partial(_transformed_kernel, torch.library.get_kernel(OPERATOR, _TRANSFORMS))
        self.registry.impl(OPERATOR, kernel, _TRANSFORMS, with_keyset=True)
        _flash.install(self.registry)
        jagged_operators.jagged_scaled_dot_product_attention = _jagged_kernel
        OPERATOR._dispatch_cache.clear()  # where tracing remembers the kernel for each key
        _compiler.forget_unguarded_graphs()

    def follow_state(self) -> None:
        _compiler.tag_caches(state.on[None])
        if state.is_wanted:
            self.install()
            if self.fast_path is None:
                # The transformer layers' inference path has attention of its own.
                self.fast_path = torch.backends.mha.get_fastpath_enabled()
                torch.backends.mha.set_fastpath_enabled(False)
            return
        if self.fast_path is not None:
            torch.backends.mha.set_fastpath_enabled(self.fast_path)
            self.fast_path = None
        # Otherwise the kernel stays, and hands each call on. Another thread may be inside it.
        needed = state.may_recompute or _compiler.is_loaded() or threading.active_count() > 1
        if self.registry is not None and not needed:
            self.registry._destroy()
            self.registry = None
            jagged_operators.jagged_scaled_dot_product_attention = _stock_jagged
            OPERATOR._dispatch_cache.clear()


_installation = _Installation()


def is_enabled() -> bool:
    """Return whether Rapt is behind PyTorch's scaled_dot_product_attention, in this thread."""
    return state.is_on()


class Switch:
    """A change that has been made. As a context manager, it is undone on exit."""

    def __init__(self, on: bool) -> None:
        with _compiler.between_compilations(), state.lock:
            self._change = state.make(on, is_shared=True)
            _installation.follow_state()

    def __enter__(self) -> None:
        with _compiler.between_compilations(), state.lock:
            state.enter(self._change)
            _installation.follow_state()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with _compiler.between_compilations(), state.lock:
            state.leave(self._change)
            _installation.follow_state()

    def remove(self) -> None:
        """Undo the change. PyTorch's registry of flash attention calls this."""
        self.__exit__(None, None, None)


def enable() -> Switch:
    """Run F.scaled_dot_product_attention and nn.MultiheadAttention on Rapt, in every thread.

    It lasts until `disable()`, or to the end of a `with rapt.torch.enable():` block.
    """
    return Switch(True)


def disable() -> Switch:
    """Give attention back to PyTorch: for good, or for a `with rapt.torch.disable():` block."""
    return Switch(False)


_compiler.never_compile(
    _kernel,
    _transformed_kernel,
    _jagged_kernel,
    _flash.kernel,
    is_enabled,
    enable,
    disable,
    Switch.__enter__,
    Switch.__exit__,
)
