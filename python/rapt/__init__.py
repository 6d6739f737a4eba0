"""Fused attention, forward, backward and cached decoding, on GPUs and CPUs.

out = rapt.attention(q, k, v, causal=True)  # (batch, tokens, heads, dim)
"""

import importlib
import sys
from types import ModuleType

from rapt._api import (
    attention,
    backward,
    flex_attention,
    forward,
    merge,
    plan_backward,
    plan_forward,
    scaled_dot_product_attention,
)
from rapt._devices import Device, devices, load_pack
from rapt._memo import MaskMemo
from rapt._native import UnsupportedError
from rapt._native import version as __version__
from rapt._store import store
from rapt._types import Fault, Forward, Gradients, Plan

__all__ = [
    "Device",
    "Fault",
    "Forward",
    "Gradients",
    "MaskMemo",
    "Plan",
    "UnsupportedError",
    "__version__",
    "attention",
    "backward",
    "devices",
    "flex_attention",
    "forward",
    "load_pack",
    "merge",
    "plan_backward",
    "plan_forward",
    "scaled_dot_product_attention",
    "store",
]


def _register_with_pytorch() -> None:
    """Offer "RAPT" to activate_flash_attention_impl, without importing anything."""
    registry = sys.modules.get("torch.nn.attention")
    if register := getattr(registry, "register_flash_attention_impl", None):
        register("RAPT", register_fn=lambda: __getattr__("torch").enable())


_register_with_pytorch()


def __getattr__(name: str) -> ModuleType:
    """Import on first use the parts that need PyTorch or JAX."""
    if name in ("compat", "distributed", "jax", "torch", "transformers"):
        return importlib.import_module(f"rapt.{name}")
    raise AttributeError(f"module 'rapt' has no attribute {name!r}")
