"""Rapt inside PyTorch. Importing this registers the `rapt::` operators."""

from rapt.torch import _store as _store
from rapt.torch._enable import disable, enable, is_enabled

__all__ = ["disable", "enable", "is_enabled"]
