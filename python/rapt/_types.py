"""What the public functions return."""

import enum
from typing import Any, NamedTuple, TypeAlias

# A PyTorch tensor or a NumPy array. Neither library need be installed.
Array: TypeAlias = Any
# Arguments or results, by name.
Named: TypeAlias = dict[str, Any]


class Forward(NamedTuple):
    """The results of `forward`, with None for what was left out."""

    out: Array = None
    lse: Array = None
    stats: Array = None
    max_logit: Array = None
    probs: Array = None
    dropout_mask: Array = None
    dropout_state: Array = None
    kernels: tuple[str, ...] = ()


class Gradients(NamedTuple):
    """The results of `backward`, with None for what was left out."""

    d_q: Array = None
    d_k: Array = None
    d_v: Array = None
    d_bias: Array = None
    d_sinks: Array = None
    kernels: tuple[str, ...] = ()


class Plan(NamedTuple):
    """The kernels that a call runs, and the bytes of workspace that it needs."""

    kernels: tuple[str, ...]
    workspace_size: int


class Fault(enum.IntFlag):
    """The bits that a call sets in `faults` when it clamps a bad value."""

    OFFSET = 1
    LENGTH = 2
    PAGE = 4
    ROTARY = 8
    READ = 16
    INDEX = 32
