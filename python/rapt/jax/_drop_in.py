"""jax.nn.dot_product_attention on Rapt, which also serves as Flax's `attention_fn`."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from rapt._native import UnsupportedError
from rapt._types import Array, Named
from rapt.jax._attention import attention

# What JAX puts in place of a hidden score.
_HIDDEN = -0.7 * float(jnp.finfo(jnp.float32).max)


def _flax_dropout(rate: float, key: Array, broadcast: bool) -> Named:
    if broadcast:
        raise UnsupportedError(
            "Rapt drops each sequence and head on its own; give the layer broadcast_dropout=False"
        )
    return {"dropout": rate, "seed": key}


def _one_batch_axis(x: Array, batch: tuple[int, ...], is_shareable: bool = False) -> Array:
    """`x` ends in three axes of its own."""
    own = (1, 1, 1, *x.shape)[-3:]
    if x.ndim <= 3 or (is_shareable and math.prod(x.shape[:-3]) == 1):
        return x.reshape(1, *own)
    if len(batch) == 1:
        return x
    return jnp.broadcast_to(x, (*batch, *own)).reshape(math.prod(batch), *own)


def _can_hide_a_row(options: Named, queries: int, keys: int) -> bool:
    left, right = options.get("window", (queries, 0))
    return (
        "mask" in options
        or "k_lengths" in options
        or not min(left, right, keys + left - queries) >= 0
    )


def _attend(q: Array, k: Array, v: Array, options: Named, return_residual: bool) -> Any:
    """Returns the output and, if it is asked for, the LSE."""
    can_hide = k.shape[1] and _can_hide_a_row(options, q.shape[1], k.shape[1])
    if not can_hide and not return_residual:
        return attention(q, k, v, **options), None
    out, lse = attention(q, k, v, return_lse=True, **options)
    lse = jax.lax.stop_gradient(lse)
    if can_hide:  # JAX gives a row that sees no key the mean of all the values
        is_blind = lse == -jnp.inf
        if "q_lengths" in options:
            is_blind &= jnp.arange(q.shape[1])[:, None] < options["q_lengths"][:, None, None]
        mean = v.mean(1, keepdims=True)[..., None, :]
        groups = (*q.shape[:2], v.shape[2], q.shape[2] // v.shape[2])
        out = jnp.where(is_blind.reshape(*groups, 1), mean, out.reshape(*groups, v.shape[3]))
    return out.reshape(*q.shape[:3], v.shape[3]), jnp.maximum(lse, _HIDDEN).astype(k.dtype)


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array = None,
    mask: Array = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Array = None,
    key_value_seq_lengths: Array = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Any = None,
    return_residual: bool = False,
    # Flax passes these. Its linen layers leave out, in silence, any that a function does not name.
    dropout_rng: Array = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool | None = None,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> Any:
    """Compute JAX's function of the same name, on (batch, tokens, heads, dim) arrays.

    An `implementation` of "xla" or "cudnn" hands the call to JAX. Every `precision` is met, since
    Rapt multiplies at the inputs' full precision.
    """
    if module is not None or qk_attn_weights_einsum or attn_weights_value_einsum:
        raise UnsupportedError("Rapt forms no attention weights, to sow or to give to an einsum")
    q, k, v = (jnp.asarray(x, dtype) for x in (query, key, value))
    if deterministic is not None:  # only Flax passes it; it promotes types, and masks with floats
        q, k, v = (x.astype(jnp.result_type(q, k, v)) for x in (q, k, v))
        mask = None if mask is None else jnp.asarray(mask, bool)
    options: Named = {"align": "top_left", "causal": is_causal}
    if dropout_rate and not deterministic:
        if implementation is not None:
            raise ValueError(f"implementation={implementation!r} has no dropout")
        options |= _flax_dropout(dropout_rate, dropout_rng, broadcast_dropout)
    if implementation is not None:
        return jax.nn.dot_product_attention(  # type: ignore[call-overload]
            *(q, k, v, bias, mask),
            scale=scale,
            is_causal=is_causal,
            query_seq_lengths=query_seq_lengths,
            key_value_seq_lengths=key_value_seq_lengths,
            local_window_size=local_window_size,
            implementation=implementation,
            return_residual=return_residual,
        )

    shape, batch = q.shape, q.shape[:-3]
    if len(batch) > 1 and not batch == k.shape[:-3] == v.shape[:-3]:
        raise ValueError(f"query, key and value differ in their batch: {shape, k.shape, v.shape}")
    q, k, v = (_one_batch_axis(x, batch) for x in (q, k, v))
    if isinstance(scale, jax.core.Tracer):
        q, scale = (q.astype(jnp.float32) * scale).astype(q.dtype), 1.0
    options["scale"] = scale
    if bias is not None:
        bias = jnp.asarray(bias)
        is_taken = bias.dtype in (jnp.float16, jnp.bfloat16)
        options["bias"] = _one_batch_axis(
            bias if is_taken else bias.astype(jnp.float32), batch, True
        )
    if mask is not None:
        options["mask"] = _one_batch_axis(jnp.asarray(mask), batch, True)
    for name, lengths, x in (("q", query_seq_lengths, q), ("k", key_value_seq_lengths, k)):
        if lengths is not None:
            options[f"{name}_lengths"] = jnp.clip(jnp.asarray(lengths), 0, x.shape[1])
    if local_window_size is not None:
        is_pair = isinstance(local_window_size, (tuple, list))
        options["window"] = local_window_size if is_pair else (local_window_size,) * 2
    out, lse = _attend(q, k, v, options, return_residual)
    out = out.reshape(*shape[:-1], v.shape[-1])
    return (out, lse.reshape(shape[:-1])) if return_residual else out
