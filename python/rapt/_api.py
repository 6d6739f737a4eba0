"""The public functions. Each hands over to the module for its arrays' library."""

from collections.abc import Sequence
from typing import Any

import rapt
from rapt import _buffers, _functions, _native, _sdpa
from rapt._types import Array, Forward, Gradients, Named, Plan


def _calls_for(name: str, array: Array) -> Any:
    # The attribute imports on first use. torch.compile follows that, but could not follow a table
    # that the import fills in.
    if hasattr(array, "requires_grad"):
        return rapt.torch._calls  # type: ignore[attr-defined]
    _buffers.check_axes(name, array)
    from rapt import _numpy

    return _numpy


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: bool = False,
    return_max_logit: bool = False,
    return_probs: bool = False,
    return_dropout_mask: bool = False,
    **options: Any,
) -> Any:
    """Compute softmax(scale * q k^T) v on (batch, tokens, heads, dim) arrays, with autograd.

    Returns `out`, or a tuple of `out` and the results asked for. docs/python.md lists the options:

    masks      causal, align, window, chunk, mask, block_mask, block_size, draft_mask,
               key_indices, key_block, mask_memo
    scores     scale, softcap, bias, alibi_slopes, sinks, qv, q_descale, k_descale, v_descale,
               k_token_descale, v_token_descale
    functions  score_mod, mask_mod, captured
    dropout    dropout, seed, offset, first_batch, first_head, shard_origin
    sequences  q_ or k_ with offsets, starts, lengths, length_sums, position or positions;
               max_q_length, max_k_length
    caches     page_table, cache_index, k_new, v_new, new_offsets, new_lengths, rotary_cos,
               rotary_sin, rotary_positions, rotary_interleaved, rotary_fixed_query, shared_prefix
    execution  heads_first, out_dtype, deterministic, invariant, fast_accumulate, splits,
               reserved_sms, threads, faults, kernels, any_layout, join_d_v
    """
    extras: tuple[str, ...] = ("lse",) if return_lse else ()
    if return_max_logit:
        extras += ("max_logit",)
    if return_probs:
        extras += ("probs",)
    if return_dropout_mask:
        extras += ("dropout_mask",)
    calls = _calls_for("q", q)
    if _functions.has_any(options):
        return calls.attention_with_functions(q, k, v, extras, options)
    return calls.attention(q, k, v, extras, options)


def flex_attention(
    query: Array,
    key: Array,
    value: Array,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Compute PyTorch's function of the same name, on (batch, heads, tokens, dim) tensors.

    It needs no torch.compile. docs/functions.md says what `score_mod` and `mask_mod` may do.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not hasattr(x, "requires_grad"):
            raise TypeError(f"{name} must be a PyTorch tensor, not {type(x).__name__}")
    from rapt.torch import _flex

    return _flex.attend(
        query,
        key,
        value,
        score_mod,
        block_mask,
        scale,
        enable_gqa,
        return_lse,
        kernel_options,
        return_aux,
    )


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """Compute PyTorch's function of the same name, on (..., heads, tokens, dim) arrays.

    `is_causal` aligns the first query with the first key. A boolean `attn_mask` keeps where it is
    true; any other is added to the scores.
    """
    calls = _calls_for("query", query)
    out = _sdpa.attend(calls, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return calls.in_order_of(query, out)


def forward(
    q: Array,
    k: Array,
    v: Array,
    *,
    out: Array = True,
    lse: Array = None,
    stats: Array = None,
    max_logit: Array = None,
    probs: Array = None,
    dropout_mask: Array = None,
    dropout_state: Array = None,
    workspace: Array = None,
    **options: Any,
) -> Forward:
    """Run the forward pass with `attention`'s options and no autograd.

    Each output is True to have it allocated, an array to overwrite, or None to leave it out.
    """
    requests = {
        "out": out,
        "lse": lse,
        "stats": stats,
        "max_logit": max_logit,
        "probs": probs,
        "dropout_mask": dropout_mask,
        "dropout_state": _buffers.may_drop(options) if dropout_state is None else dropout_state,
        "workspace": workspace,
    }
    results = _calls_for("q", q).forward(q, k, v, requests, _functions.expanded(q, options))
    return Forward(*[results.get(name) for name in Forward._fields])


def backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    *,
    stats: Array = None,
    lse: Array = None,
    d_lse: Array = None,
    dropout_state: Array = None,
    d_q: Array = True,
    d_k: Array = True,
    d_v: Array = True,
    d_bias: Array = None,
    d_sinks: Array = None,
    d_captured: Any = None,
    grad_dtype: Any = None,
    workspace: Array = None,
    **options: Any,
) -> Gradients:
    """Run the backward pass, given forward's options, its `out` and its `stats` or `lse`.

    Each gradient is True to have it allocated, an array to overwrite, or None to leave it out.
    `d_captured` has an array to overwrite for each captured tensor whose gradient is wanted.
    """
    options = _functions.expanded(q, options)
    requests = {
        "d_out": d_out,
        "out": out,
        "stats": stats,
        "lse": lse,
        "d_lse": d_lse,
        "dropout_state": dropout_state,
        "d_q": d_q,
        "d_k": d_k,
        "d_v": d_v,
        "d_bias": d_bias,
        "d_sinks": d_sinks,
        **_functions.gradient_requests(d_captured, options),
        "workspace": workspace,
    }
    results = _calls_for("q", q).backward(q, k, v, requests, options, grad_dtype)
    return Gradients(*[results.get(name) for name in Gradients._fields])


def _take_requests(function: Any, arguments: Named) -> Named:
    """Remove a pass's own keywords from `arguments`, and return them with their defaults."""
    return {name: arguments.pop(name, default) for name, default in function.__kwdefaults__.items()}


def plan_forward(q: Array, k: Array, v: Array, **arguments: Any) -> Plan:
    """Compile what `forward` needs for these arguments, and run nothing."""
    requests = _take_requests(forward, arguments)
    arguments = _functions.expanded(q, arguments)
    if requests["dropout_state"] is None:
        requests["dropout_state"] = bool(arguments.get("dropout"))
    buffers = _buffers.for_forward(_calls_for("q", q).library, q, k, v, requests, arguments)
    return Plan(*_native.plan(False, q, k, v, buffers, arguments))


def plan_backward(d_out: Array, q: Array, k: Array, v: Array, out: Array, **arguments: Any) -> Plan:
    """Compile what `backward` needs for these arguments, and run nothing."""
    calls = _calls_for("q", q)
    requests = {"d_out": d_out, "out": out, **_take_requests(backward, arguments)}
    dtype = requests.pop("grad_dtype")
    arguments = _functions.expanded(q, arguments)
    requests |= _functions.gradient_requests(requests.pop("d_captured"), arguments)
    buffers = _buffers.for_backward(calls.library, q, k, v, requests, arguments, dtype)
    return Plan(*_native.plan(True, q, k, v, buffers, calls.backward_options(arguments)))


def _stacked(name: str, parts: Array | Sequence[Array]) -> Array:
    if not isinstance(parts, (list, tuple)):
        return parts
    if not parts:
        raise ValueError(f"{name} is empty; merge needs at least one part")
    return _calls_for(name, parts[0]).stack(parts)


def merge(
    outs: Array | Sequence[Array],
    lses: Array | Sequence[Array],
    out: Array = None,
    lse: Array = None,
    out_dtype: Any = None,
) -> tuple[Array, Array]:
    """Join results over disjoint sets of keys into `(out, lse)` over their union.

    `outs` and `lses` are lists, or arrays with the parts along their first axis.
    """
    outs, lses = _stacked("outs", outs), _stacked("lses", lses)
    merged: tuple[Array, Array] = _calls_for("outs", outs).merge(outs, lses, out, lse, out_dtype)
    return merged
