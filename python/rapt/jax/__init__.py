"""Rapt inside JAX, on the CPU and CUDA. docs/jax.md is the guide."""

from rapt.jax._attention import attention
from rapt.jax._drop_in import dot_product_attention

__all__ = ["attention", "dot_product_attention"]
