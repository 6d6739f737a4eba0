"""The interfaces of FlashAttention-2, 3 and 4 and of FlashMLA, on Rapt.

Import a facade by its own name, as in `from rapt.compat.fa2 import flash_attn_func`, or call
`install()` and leave the code that imports `flash_attn` as it is.
"""

from __future__ import annotations

import importlib
from types import ModuleType

from ._install import install

__all__ = ["install"]


def __getattr__(name: str) -> ModuleType:
    if name in ("fa2", "fa3", "fa4", "flash_mla", "padding", "rotary"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
