"""Makes torch.compile and its caches follow `enable` and `disable`."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._guards import TracingContext

from rapt import _native
from rapt.torch._switch import state

_CACHE_TAG = f"+rapt-{_native.version}"


def is_loaded() -> bool:
    """Importing the compiler takes seconds, so Rapt leaves that to those who use it."""
    return "torch._dynamo" in sys.modules


def is_inductor_loaded() -> bool:
    return "torch._inductor.codegen.wrapper" in sys.modules


def between_compilations() -> AbstractContextManager[Any]:
    """A graph is traced several times, and must meet the same state each time."""
    module = sys.modules.get("torch._dynamo.convert_frame")
    return getattr(module, "compile_lock", nullcontext())


def never_compile(*functions: Callable[..., Any]) -> None:
    """As torch.compiler.disable, which would import the compiler and slow each call."""
    skip = eval_frame._FrameAction.SKIP
    for function in functions:
        eval_frame.set_code_exec_strategy(
            function.__code__, eval_frame._FrameExecStrategy(skip, skip)
        )


def tag_caches(on: bool) -> None:
    """The caches on disk know a graph by its operators, and not by whose kernels they had."""
    config = torch.compiler.config
    config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "") + (_CACHE_TAG if on else "")


def forget_unguarded_graphs() -> None:
    """Graphs that were traced before Rapt's kernel was there would never notice the switch."""
    if is_loaded():
        torch._dynamo.reset_code_caches()


def _build_guard(on: bool, builder: Any, guard: Any) -> None:
    reason = f"rapt.torch.is_enabled() is {on}"
    root = builder.guard_manager.root
    root.add_lambda_guard(lambda _: state.is_on() == on, [reason], guard.user_stack)


_GUARDS = {on: partial(_build_guard, on) for on in (False, True)}


def record(on: bool) -> None:
    """Tie the graph that is being compiled, if one is, to this state."""
    if TracingContext.try_get() is not None:
        from torch._dynamo.guards import install_guard
        from torch._dynamo.source import GlobalStateSource

        install_guard(GlobalStateSource().make_guard(_GUARDS[on]))
        tag_caches(on)
