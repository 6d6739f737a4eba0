"""Whether Rapt is switched on for a call, given the threads, the blocks and recomputation.

Checkpointing runs code again during backward, and is right only if the same attention runs both
times: PyTorch's and Rapt's save different tensors and draw different dropout masks. So whatever
may be recomputed remembers the state in which it first ran.
"""

import inspect
import sys
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from threading import get_ident
from types import FrameType, SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
from torch._C import _current_autograd_node, _current_graph_task_id, _is_fwd_grad_enabled
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from rapt._native import UnsupportedError

_APPLY = inspect.unwrap(vars(torch.autograd.Function)["apply"]).__code__


@dataclass(eq=False)
class Change:
    """A call of `enable` or `disable`, or a checkpointed region, which binds only its thread."""

    on: bool
    thread: int
    function: Any  # the context of the autograd.Function in which it was made, or None
    is_shared: bool
    is_block: bool = False


class _CompiledBackward:
    """Stands for the function that compiled autograd is running, which it does not disclose."""

    def __init__(self) -> None:
        self.candidates: WeakSet[Any] = WeakSet()

    @property
    def rapt_was_on(self) -> bool:
        states = {function.rapt_was_on for function in list(self.candidates)}
        if len(states) > 1:
            raise UnsupportedError(
                "reentrant checkpoints were made both with Rapt enabled and without, and compiled "
                "autograd does not tell which it is recomputing; pass use_reentrant=False"
            )
        return True in states


_compiled_backward = _CompiledBackward()


def _in_backward() -> tuple[Any, ...]:
    node = _current_autograd_node()
    if node is None:
        return (_compiled_backward,)
    return (node,) if isinstance(node, BackwardCFunction) else ()


def _functions() -> Sequence[Any]:
    """The contexts of the autograd.Functions that this thread is inside, innermost first.

    Reentrant checkpointing is such a function, whether it is PyTorch's or another library's.
    """
    outermost = () if _current_graph_task_id() < 0 else _in_backward()
    if _is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return outermost  # no forward is running
    contexts = []
    frame: FrameType = sys._getframe()
    while frame.f_back:
        if frame.f_back.f_code is _APPLY:
            given = inspect.getargvalues(frame)
            values = [given.locals.get(name) for name in given.args[:1]]
            values += given.locals.get(given.varargs or "", ())[:1]
            found = values and isinstance(values[0], BackwardCFunction)
            # A forward that takes no context can leave its backward no word.
            contexts.append(values[0] if found else SimpleNamespace(rapt_was_on=False))
        frame = frame.f_back
    return (*contexts, *outermost)


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.changes: list[Change] = []  # those that stand, oldest first
        # What they come to: for each thread that is inside a block, and under None for the others.
        self.on: dict[int | None, bool] = {None: False}
        self.is_wanted = False  # by some thread, outside recomputation
        self.may_recompute = False  # on Rapt, at any later time

    def is_on(self) -> bool:
        functions = _functions()
        if functions:
            return self._within(functions)
        on = self.on
        return on.get(get_ident(), on[None])

    def _within(self, functions: Sequence[Any]) -> bool:
        if not functions:
            on = self.on
            return on.get(get_ident(), on[None])
        function = functions[0]
        for change in self.changes[::-1]:
            if change.function is function:
                return change.on
        if not hasattr(function, "rapt_was_on"):
            # In backward this means that forward never came to Rapt.
            in_forward = function is not _current_autograd_node()
            function.rapt_was_on = in_forward and self._within(functions[1:])
            self.may_recompute |= function.rapt_was_on
            _compiled_backward.candidates.add(function)
        return bool(function.rapt_was_on)

    def _of(self, thread: int) -> list[Change]:
        return [change for change in self.changes if change.thread == thread]

    def _sum_up(self) -> None:
        shared = [change for change in self.changes if change.is_shared]
        for_others = bool(shared) and shared[-1].on
        self.is_wanted = for_others or any(change.on and change.is_block for change in shared)
        threads = {change.thread for change in self.changes if change.is_block}
        self.on = {None: for_others, **{thread: self._of(thread)[-1].on for thread in threads}}

    def make(self, on: bool, is_shared: bool) -> Change:
        functions = _functions()
        if functions and functions[0] is not _compiled_backward:
            self._within(functions)  # they keep the state in which they began
        change = Change(on, get_ident(), functions[0] if functions else None, is_shared)
        with self.lock:
            last_two = self._of(change.thread)[-2:]
            if [x.is_block for x in last_two] == [False, False]:
                self.changes.remove(last_two[0])  # the other hides it for good
            self.changes.append(change)
            self._sum_up()
        return change

    def enter(self, change: Change) -> None:
        with self.lock:
            change.is_block = True
            if change not in self.changes:
                self.changes.append(change)
            self._sum_up()

    def leave(self, change: Change) -> None:
        """Undo a block, and the plain calls within it. Blocks may end in any order."""
        with self.lock:
            own = self._of(change.thread)
            for later in own[own.index(change) :] if change in own else ():
                if later.is_block and later is not change:
                    break
                self.changes.remove(later)
            self._sum_up()


state = _State()


def _holding(hooks: Any, choose: Any) -> type:
    """Subclass saved-tensor hooks, so that the state cannot change under the code within them."""

    class Holding(hooks):  # type: ignore[misc]
        def __init__(self, frame: Any, *rest: Any) -> None:
            super().__init__(frame, *rest)
            self.rapt_is_on = choose(frame)

        def __enter__(self) -> None:
            super().__enter__()
            self.rapt_change = state.make(self.rapt_is_on, is_shared=False)
            state.enter(self.rapt_change)

        def __exit__(self, *error: Any) -> None:
            state.leave(self.rapt_change)
            super().__exit__(*error)

    return Holding


def _remember(frame: Any) -> bool:
    frame.rapt_was_on = on = state.is_on()
    state.may_recompute |= on
    return on


@cache
def follow_checkpoints() -> None:
    """Cover checkpointing that is not reentrant, for which PyTorch has no public hook."""
    choices = {
        "_checkpoint_hook": _remember,
        "_recomputation_hook": lambda reference: getattr(reference(), "rapt_was_on", False),
    }
    if not all(hasattr(checkpoint, name) for name in choices):
        warnings.warn(
            "Rapt cannot follow this PyTorch's checkpointing: run a checkpointed model's forward "
            "and backward on the same side of rapt.torch.enable()",
            stacklevel=2,
        )
        return
    for name, choose in choices.items():
        setattr(checkpoint, name, _holding(getattr(checkpoint, name), choose))
