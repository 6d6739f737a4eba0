"""The attention function: turns a transformers layer's call into one of rapt.attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rapt

from ._documents import DOCUMENTS_KEYWORD, Documents
from ._indexer import as_mask, chosen_blocks, with_chosen_keys
from ._mask import LazyMask, Options
from ._models import current
from ._weights import with_weights

Sizes = tuple[int, int, int]  # the batch, the queries and the keys

# Keywords that change the result and that Rapt has no path for. Layers also forward keywords that
# mean nothing to attention, so other unknown ones must be let through.
_REFUSED = {
    "sinks": "a sink for each query",
    "block_table": "continuous batching",
    "k_cache": "continuous batching",
}


def _refuse_unsupported(keywords: dict[str, Any]) -> None:
    for name, feature in _REFUSED.items():
        if keywords.get(name) is not None:
            raise rapt.UnsupportedError(
                f'attn_implementation="rapt" does not support {feature} (the keyword {name})'
            )
    if type(keywords.get("cache")).__name__ == "PagedAttentionCache":
        raise rapt.UnsupportedError(
            'attn_implementation="rapt" does not support continuous batching'
        )


def _stated_band(is_causal: bool | None, window: int | tuple[int, int] | None) -> Options:
    """What a layer asks for when it passes no mask. Its attribute `is_causal` is no request:
    eager attention never reads it, so it is true in many layers that see every key."""
    causal = bool(is_causal)
    if isinstance(window, int):
        window = (window - 1, window - 1)
    sides = window and tuple(None if side < 0 else side for side in window)
    return {"causal": causal, "window": sides}


def _mask_options(mask: Tensor, sizes: Sizes, need_dense: bool, has_offsets: bool) -> Options:
    """With offsets, a function's indices would count from each sequence, and not from the row."""
    if isinstance(mask, LazyMask):
        fits = mask.sizes == (sizes[0], 1, *sizes[1:])
        unpackable = need_dense and "q_offsets" in mask.options
        unpackable |= has_offsets and "mask_mod" in mask.options
        if mask.built is None and fits and not unpackable:
            return dict(mask.options)
        mask = mask.dense()
    return {"mask" if mask.dtype == torch.bool else "bias": mask[..., : sizes[2]]}


def _offsets_apply(
    offsets: Tensor, documents: Documents | None, module: Any, mask: Any, sizes: Sizes
) -> bool:
    """A model's cu_seq_lens_q also reaches its other towers and its cross-attention."""
    if documents is None or offsets is not documents.offsets:
        return True
    if isinstance(mask, LazyMask) and mask.has_documents:
        return False
    config = getattr(module, "config", None)
    if sizes[1] != sizes[2] or not documents.cover(config, *sizes[:2]):
        return False
    if not documents.kept_apart:  # a compiled checkpoint allows no needless write
        documents.kept_apart = True
    return True


def _attend(
    query: Tensor, key: Tensor, value: Tensor, options: Options, wants_weights: bool
) -> tuple[Tensor, Tensor | None]:
    # Each view costs the host a step of autograd, and most calls need none but the output's. The
    # layout must not depend on `wants_weights`, which a checkpoint's second run does not know.
    is_packed = "q_offsets" in options
    heads_first = not is_packed and "key_indices" not in options
    heads_first = heads_first and query.stride(1) <= query.stride(2)
    q, k, v = (x if heads_first else x.transpose(1, 2) for x in (query, key, value))
    if is_packed:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    drops = "dropout" in options
    asked = {"return_probs": True, "return_dropout_mask": drops} if wants_weights else {}
    results = rapt.attention(q, k, v, heads_first=heads_first, **options, **asked)
    out, *pairs = results if wants_weights else (results,)
    if is_packed:
        out = out.unflatten(0, (query.shape[0], query.shape[2]))
    out, weights = out.transpose(1, 2) if heads_first else out, None
    if wants_weights:
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        out, weights = with_weights(out, *pairs, inputs=(q, k, v), options=options)
    return out.contiguous(), weights  # layers merge the heads with `view`


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = False,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """The function that `register` gives to transformers' AttentionInterface.

    Takes (batch, heads, tokens, dim) tensors and returns (batch, tokens, heads, dim) with the
    weights, if asked for. As in eager attention, a mask that is given settles causality
    and windows; `is_causal` and `sliding_window` speak only when there is none.
    """
    _refuse_unsupported(keywords)
    batch = key.shape[0] if query.shape[0] == 1 else query.shape[0]  # learned queries broadcast
    if not query.shape[0] == key.shape[0] == value.shape[0]:
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
    sizes = (batch, query.shape[2], key.shape[2])
    # These are indexed by (row, query, key), which packing several rows into one would break.
    per_pair = position_bias is not None or indices is not None
    offsets = None
    if (
        cu_seq_lens_q is not None
        and cu_seq_lens_k is not None
        and _offsets_apply(
            cu_seq_lens_q, keywords.get(DOCUMENTS_KEYWORD), module, attention_mask, sizes
        )
    ):
        offsets = {"q_offsets": cu_seq_lens_q, "k_offsets": cu_seq_lens_k}

    if attention_mask is None:
        # transformers' own layers pass their window for flash-attention's sake, even where the
        # model has chosen to mask nothing.
        is_stock = type(module).__module__.startswith("transformers.")
        options = _stated_band(is_causal, None if is_stock else sliding_window)
    else:
        options = _mask_options(
            attention_mask, sizes, need_dense=per_pair, has_offsets=offsets is not None
        )
    if offsets:
        if batch > 1 and (per_pair or "mask" in options or "bias" in options):
            raise ValueError("cu_seq_lens_q with a dense mask or bias needs a batch of one row")
        if "align" in options or "k_starts" in options:
            raise ValueError("cu_seq_lens_q cannot be combined with padding, chunks or a cache")
        options |= {name: x.to(query.device, torch.int32) for name, x in offsets.items()}
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias

    options |= {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if dropout:
        options["dropout"] = dropout
    if deterministic:
        options["deterministic"] = True

    wants_weights = bool(output_attentions or current.wants_weights)
    if indices is not None:
        options = with_chosen_keys(indices, query, key, options)
    if block_indices is not None:
        plain = attention_mask is None and not offsets and not wants_weights
        options |= chosen_blocks(module, block_indices, sizes[2], keywords, plain)
    if not wants_weights or indices is None or "key_indices" not in options:
        return _attend(query, key, value, options, wants_weights)

    # Lists give no weights. They must still make the output, as in a checkpoint's second run.
    out, masked = (
        _attend(query, key, value, options, False)[0],
        as_mask(indices, query, key, options),
    )
    with torch.no_grad():
        probs = _attend(query, key, value, masked, True)[1]
    assert probs is not None
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return with_weights(out, probs.float(), inputs=(q, k, v), options=masked)
