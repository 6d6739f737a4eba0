"""Rapt inside PyTorch. Importing this registers the `rapt::` operators."""

import sys

from rapt import _register_with_pytorch
from rapt.torch import _store as _store
from rapt.torch._enable import disable, enable, is_enabled

__all__ = ["disable", "enable", "is_enabled"]

_register_with_pytorch()
if "torch.distributed.tensor" in sys.modules:
    from rapt.torch import dtensor as dtensor
