import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

version: str
# Each argument's kind ("tensor", "seed", "flag", "int", "float", "pair", "str", "dtype" or "memo")
# and its roles in forward and in backward ("read", "written" or "").
fields: dict[str, tuple[str, str, str]]
# The arguments that are neither q, k and v nor buffers.
options: frozenset[str]
# Each argument's axes, which rapt/_axes.py reads, and whether `heads_first` orders them.
axes: dict[str, tuple[str, bool]]
# A capsule with the handler of XLA's custom call.
xla_handler: object

class UnsupportedError(NotImplementedError): ...

# `which` is a rapt_pass, so False means forward and True backward.
def run(
    which: int, q: Any, k: Any, v: Any, buffers: dict[str, Any], options: dict[str, Any], /
) -> tuple[str, ...]: ...
def plan(
    which: int, q: Any, k: Any, v: Any, buffers: dict[str, Any], options: dict[str, Any], /
) -> tuple[tuple[str, ...], int]: ...
def xla_freeze(
    which: int,
    q: Any,
    k: Any,
    v: Any,
    buffers: dict[str, Any],
    options: dict[str, Any],
    device: int,
    names: tuple[str, ...],
    /,
) -> bytes: ...
def xla_workspace_size(frozen: bytes, device_index: int, /) -> int: ...
def merge(outs: Any, lses: Any, out: Any, lse: Any, /) -> None: ...
def store(*arguments: Any) -> None: ...  # rapt.store's, all of them and in order
def needs(
    q: Any, k: Any, v: Any, others: dict[Any, Any] | tuple[dict[str, Any], ...], /
) -> int: ...
def attend(q: Any, k: Any, v: Any, options: dict[str, Any], /) -> Any: ...
def use_torch(
    torch: ModuleType,
    tensor: type,
    parameter: type,
    mark_written: Callable[..., None],
    grad_enabled: Callable[[], bool],
    autocast_enabled: Callable[[], bool],
    intercepted: tuple[Callable[[], object], ...],
    forward_ad: ModuleType,
    profiler: ModuleType,
    /,
) -> None: ...
def device_count(device: int, /) -> int: ...
def device_describe(device: int, index: int, /) -> tuple[str, str, str, str, int, int]: ...
def load_pack(path: str | bytes | os.PathLike[str], /) -> None: ...
def clear_plans() -> None: ...
def plan_count() -> int: ...
def send_host_arrays_to(device: int, index: int = 0, /) -> None: ...
