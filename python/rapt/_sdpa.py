"""Turns the arguments of PyTorch's scaled_dot_product_attention into Rapt's."""

from typing import Any

from rapt._buffers import check_axes
from rapt._types import Array, Named


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """Broadcast shapes that have the same number of axes."""
    result = []
    for sizes in zip(*shapes, strict=True):
        wide = [size for size in sizes if size != 1]
        if any(size != wide[0] for size in wide):
            raise ValueError(
                f"the batch and head axes of query, key and value, {shapes}, do not broadcast; "
                "for grouped heads pass enable_gqa=True"
            )
        result.append(wide[0] if wide else 1)
    return tuple(result)


def _with_axes(array: Array, axes: int) -> Array:
    return array[(None,) * (axes - array.ndim)] if array.ndim < axes else array


def _repeat_heads(calls: Any, array: Array, heads: int) -> Array:
    """Repeat each head in place. It is a view if there is one head, or already enough."""
    *batch, own, tokens, dim = array.shape
    if own == heads:
        return array
    repeated = calls.expand(array[..., None, :, :], (*batch, own, heads // own, tokens, dim))
    return repeated.reshape(*batch, heads, tokens, dim)


def _head_counts(q: Array, k: Array, v: Array, grouped: bool) -> tuple[int, int]:
    heads, keys, values = (x.shape[-3] for x in (q, k, v))
    if not grouped:
        (heads,) = _broadcast([(heads,), (keys,), (values,)])
    elif not keys or not values or heads % keys or heads % values:
        raise ValueError(
            f"key and value have {keys} and {values} heads, which must divide query's {heads}"
        )
    return heads, keys if keys == values else heads


def _attend_broadcast(
    calls: Any, q: Array, k: Array, v: Array, options: Named, grouped: bool
) -> Array:
    for name, array in (("query", q), ("key", k), ("value", v)):
        check_axes(name, array)
        if getattr(array, "is_nested", False):
            raise ValueError(f"{name} is nested, so all three need 4 axes, and no axis broadcasts")
        if array.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(array.shape)}; it needs at least 2 axes")
    result_axes = max(q.ndim, k.ndim, v.ndim)
    axes = max(result_axes, 4)
    q, k, v = (_with_axes(x, axes) for x in (q, k, v))
    heads, kv_heads = _head_counts(q, k, v, grouped)
    batch = _broadcast([tuple(x.shape[:-3]) for x in (q, k, v)])
    shape = (*batch, heads, q.shape[-2], v.shape[-1])[axes - result_axes :]

    def spread(x: Array, count: int) -> Array:
        return calls.expand(_repeat_heads(calls, x, count), (*batch, count, *x.shape[-2:]))

    out = calls.attention(spread(q, heads), spread(k, kv_heads), spread(v, kv_heads), (), options)
    return out.reshape(shape)


def _causal_align(bias: Any, q: Array, k: Array, is_causal: bool) -> str:
    """Read a torch.nn.attention.bias.CausalBias, which holds no data."""
    if bias.variant.name == "UPPER_LEFT":
        return "top_left"  # the same triangle at every size
    check_axes("query", q)
    check_axes("key", k)
    own, wanted = (bias.seq_len_q, bias.seq_len_kv), (*q.shape[-2:-1], *k.shape[-2:-1])
    if own != wanted:
        raise ValueError(f"attn_mask is causal_lower_right{own}; its sizes must be {wanted}")
    # Of two triangles, the smaller lies within the other.
    return "top_left" if is_causal and own[0] <= own[1] else "bottom_right"


def attend(
    calls: Any,
    query: Array,
    key: Array,
    value: Array,
    mask: Array,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
) -> Array:
    options: Named = {"heads_first": True, "scale": scale}
    if is_causal:
        options["causal"] = is_causal
        options["align"] = "top_left"
    if type(dropout) is not float or dropout:
        options["dropout"] = dropout
    if mask is not None:
        if hasattr(mask, "variant"):
            options["align"] = _causal_align(mask, query, key, is_causal)
            options["causal"] = True
        else:
            options.update(calls.mask_options(mask))
    try:
        q, k, v = query.shape, key.shape, value.shape
    except AttributeError:
        q = k = v = []  # the general path names the argument
    if (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (grouped or q[1] == k[1])
    ):
        return calls.attention(query, key, value, (), options)
    return _attend_broadcast(calls, query, key, value, options, grouped)
