"""rapt.jax.attention, with its rules for grad and vmap."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from rapt import _buffers, _functions, _native
from rapt._types import Array, Named
from rapt.jax._call import WIDE_WORDS, Pass
from rapt.jax._sharding import run_sharded

_REPLACEMENTS = {
    "k_new": "a JAX array cannot be written: update the cache with .at[].set() before the call",
    "mask_memo": "a JAX array cannot be written: leave it out",
    "faults": "a JAX array cannot be written: pass return_faults=True",
}


def _run(call: Pass, *arrays: Array) -> Sequence[Array]:
    @custom_vmap
    def mappable(*arrays: Array) -> list[Array]:
        return list(run_sharded(call, *arrays))

    @mappable.def_vmap
    def over_one_more_axis(size: int, is_mapped: Sequence[bool], *arrays: Array) -> Any:
        own = (x if mapped else x[None] for x, mapped in zip(arrays, is_mapped, strict=True))
        return list(_run(replace(call, mapped=call.mapped + 1), *own)), [True] * len(call.results)

    return mappable(*arrays)  # type: ignore[no-any-return]


_run_last = jax.custom_jvp(_run, nondiff_argnums=(0,))


@_run_last.defjvp
def _no_second_derivative(*arguments: Any) -> Any:
    raise _native.UnsupportedError("rapt.jax does not compute second derivatives of attention")


def _forward(call: Pass, *primals: Any) -> Any:
    arrays = [x.value for x in primals]
    learned = [name for name, x in zip(call.inputs, primals, strict=True) if x.perturbed]
    for name in call.inputs:
        if not _native.fields[name][2]:
            raise _native.UnsupportedError(f"{name} is forward only, so this call has no gradient")
        if name in learned and f"d_{name}" not in _buffers.GRADIENTS:
            raise _native.UnsupportedError(
                f"{name} needs a gradient, which Rapt cannot give it; use jax.lax.stop_gradient"
            )
    *results, stats = _run_last(replace(call, results=(*call.results, "stats")), *arrays)
    # The keys of a dict are static, so they can tell backward which gradients to make.
    return results, (arrays, results[0], stats, dict.fromkeys(learned))


def _laid_out_as(like: Array, x: Array) -> Array:
    sharding = jax.typeof(like).sharding
    return jax.reshard(x, sharding) if sharding.mesh.explicit_axes else x


def _backward(call: Pass, saved: Any, incoming: Sequence[Array]) -> tuple[Array, ...]:
    arrays, out, stats, learned = saved
    pairs = zip(call.results, incoming, strict=True)
    given = {name: x for name, x in pairs if not isinstance(x, SymbolicZero)}
    rows = {"d_out": given["out"] if "out" in given else jnp.zeros_like(out)}
    rows |= {"out": out, "stats": stats} | ({"d_lse": given["lse"]} if "lse" in given else {})
    wanted = tuple(f"d_{name}" for name in learned)
    own = Pass(True, (*call.inputs, *rows), wanted, call.settings)
    gradients = dict(zip(learned, _run_last(own, *arrays, *rows.values()), strict=True))
    return tuple(
        _laid_out_as(x, gradients[name]) if name in learned else None
        for name, x in zip(call.inputs, arrays, strict=True)
    )


_differentiable = jax.custom_vjp(_run, nondiff_argnums=(0,))
_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


@partial(jax.jit, static_argnums=0, inline=True)
def _attend(call: Pass, *arrays: Array) -> list[Array]:
    # Inside shard_map, the gradient of an input that the devices share is summed by this cast.
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*varying)
    alike = [
        x if own == every else jax.lax.pcast(x, tuple(sorted(every - own)), to="varying")
        for x, own in zip(arrays, varying, strict=True)
    ]
    return [
        x if name in ("out", "lse") else jax.lax.stop_gradient(x)
        for name, x in zip(call.results, _differentiable(call, *alike), strict=True)
    ]


def _is_array(value: Any) -> bool:
    return isinstance(value, (jax.Array, np.ndarray))


def _wide_word(name: str, value: Any) -> Array:
    """Its two halves, the low one first. A number becomes an array too, and compiles nothing."""
    if isinstance(value, (int, np.integer)) or (isinstance(value, np.ndarray) and value.size == 1):
        word = int(np.asarray(value).item())
        if not -(2**63) <= word < 2**64:
            raise ValueError(f"{name} does not fit 64 bits")
        return np.array([word % 2**32, word // 2**32 % 2**32], np.uint32)
    if _is_array(value):
        is_raw_key = value.dtype == np.uint32 and value.shape == (2,)
        if is_raw_key or (jnp.issubdtype(value.dtype, jax.dtypes.prng_key) and not value.shape):
            return jax.random.bits(value, (2,), jnp.uint32)
        if jnp.issubdtype(value.dtype, jnp.integer) and value.size == 1:
            high = value >> 16 >> 16  # of a narrower type too, which it extends by its sign
            return jnp.stack([value.reshape(()), high.reshape(())]).astype(jnp.uint32)
    raise TypeError(f"{name} must be one integer or one random key, not {value!r}")


def _static(name: str, value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(_static(name, side) for side in value)
    if isinstance(value, jax.core.Tracer):
        remedy = "; to vary it, multiply q by it and pass scale=1" * (name == "scale")
        raise TypeError(f"{name} is traced, but must be known when the call is compiled{remedy}")
    return value.item() if _is_array(value) or isinstance(value, np.generic) else value


def _sorted_out(options: Named) -> tuple[Named, Named]:
    """The arrays, and the settings."""
    arrays, settings = {}, {}
    for name, value in options.items():
        if name not in _native.options:
            raise TypeError(f"unknown option {name!r}")
        if value is None:
            continue
        if name in _REPLACEMENTS:
            raise _native.UnsupportedError(f"{name} is written, and {_REPLACEMENTS[name]}")
        if name in WIDE_WORDS:
            arrays[name] = _wide_word(name, value)
        elif _native.fields[name][0] == "tensor":
            is_wide = _is_array(value) and value.dtype == np.int64 and "captured" not in name
            # A value that does not fit saturates, and so stays bad.
            arrays[name] = value.clip(-(2**31), 2**31 - 1).astype(np.int32) if is_wide else value
        else:
            settings[name] = _static(name, value)
    if settings.get("dropout"):
        arrays.setdefault("shard_origin", np.zeros(2, np.int32))
    return arrays, settings


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: bool = False,
    return_max_logit: bool = False,
    return_probs: bool = False,
    return_dropout_mask: bool = False,
    return_faults: bool = False,
    **options: Any,
) -> Any:
    """`rapt.attention` on JAX arrays of (batch, tokens, heads, dim), with the same options.

    Returns `out`, or a tuple of `out` and the results asked for. docs/jax.md lists what differs.
    """
    if _functions.has_callable(options):
        raise TypeError("a Python function needs PyTorch tensors; with JAX, give its C text")
    others, settings = _sorted_out(_functions.expanded(q, options))
    arrays = {"q": q, "k": k, "v": v, **dict(sorted(others.items()))}
    for name, x in arrays.items():
        if not _is_array(x):
            raise TypeError(f"{name} must be a JAX array, not {type(x).__name__}")
    asked = {
        "out": True,
        "lse": return_lse,
        "max_logit": return_max_logit,
        "probs": return_probs,
        "dropout_mask": return_dropout_mask,
        "faults": return_faults,
    }
    names = tuple(name for name, is_asked in asked.items() if is_asked)
    call = Pass(False, tuple(arrays), names, tuple(sorted(settings.items())), v is k)
    results = _attend(call, *arrays.values())
    return tuple(results) if len(results) > 1 else results[0]
