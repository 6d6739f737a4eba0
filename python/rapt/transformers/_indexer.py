"""An indexer's choice of keys, as Rapt's options."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import rapt
from rapt._lists import marked

if TYPE_CHECKING:
    from ._mask import Options

# A layer that passes blocks passes no mask, so the model's call sends its padding under this name.
PADDING_KEYWORD = "rapt_padding"

# A mask lets a tile of queries share each key that is read, and a list lets only one query's heads.
# From this many queries on, that is worth weighing: a read costs about as much as this many scores.
_MANY_QUERIES = 256
_SCORES_PER_READ = 32


def _mask_is_faster(queries: int, keys: int, group: int, width: int) -> bool:
    return queries >= _MANY_QUERIES and width * max(_SCORES_PER_READ, group) >= keys * group


def _first_keys(options: Options, queries: int) -> Tensor | int:
    """Where each query's sequence starts in its row, shaped to broadcast over the lists."""
    first: Tensor | int = 0
    if "k_offsets" in options:
        offsets = options["q_offsets"]
        tokens = torch.arange(queries, device=offsets.device)
        sequences = torch.bucketize(tokens, offsets[1:-1], right=True)
        first = options["k_offsets"][sequences][:, None, None]
    elif "k_starts" in options:
        first = options["k_starts"][:, None, None, None]
    return first


def _as_lists(chosen: Tensor, options: Options) -> Options:
    """Eager attention counts a repeated key once, and a key outside the sequence not at all."""
    lists = chosen.transpose(1, 2).sort().values
    repeated = lists.diff(prepend=lists[..., :1] - 1) == 0
    lists = (lists - _first_keys(options, lists.shape[1])).masked_fill(repeated, -1).int()
    lists = lists[0] if "q_offsets" in options else lists
    return {"key_indices": lists, "faults": lists.new_zeros(1)}


def _by_head(indices: Tensor) -> Tensor:
    return indices[:, None] if indices.ndim == 3 else indices


def as_mask(indices: Tensor, query: Tensor, key: Tensor, options: Options) -> Options:
    """The options, with a dense mask in place of any lists."""
    chosen, keys = _by_head(indices), key.shape[2]
    keeps = marked(chosen, (chosen >= 0) & (chosen < keys), keys)
    if keeps.shape[1] > 1:
        keeps = keeps.repeat_interleave(query.shape[1] // keeps.shape[1], 1)
    others = {name: x for name, x in options.items() if name not in ("key_indices", "faults")}
    return others | {"mask": keeps & options["mask"] if "mask" in options else keeps}


def with_chosen_keys(indices: Tensor, query: Tensor, key: Tensor, options: Options) -> Options:
    """`indices` is (batch, queries, top k), or has heads as its second axis.

    Lists give a bias no gradient. The attention weights then take a second call, which would not
    drop what the first did.
    """
    chosen, (batch, heads, queries, _) = _by_head(indices), query.shape
    learns = "bias" in options and options["bias"].requires_grad
    fits = chosen.shape[1] in (1, key.shape[1]) and not learns and "dropout" not in options
    if not fits or _mask_is_faster(queries, key.shape[2], heads // key.shape[1], chosen.shape[-1]):
        return as_mask(indices, query, key, options)
    return options | _as_lists(chosen.expand(batch, -1, -1, -1), options)


def padding_keyword(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """For a model whose layers pass blocks: its (batch, keys) mask, or True if it has none."""
    mask = arguments.get("attention_mask")
    is_known = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
    if not hasattr(model.config, "index_block_size"):
        return {}
    return {PADDING_KEYWORD: (True if mask is None else mask) if is_known else None}


def chosen_blocks(
    module: Any, blocks: Tensor, keys: int, keywords: dict[str, Any], plain: bool
) -> Options:
    """From (batch, KV heads, queries, top k) blocks, within which attention is causal. The call is
    `plain` if it has no offsets or mask, and wants no weights."""
    padding, positions = keywords.get(PADDING_KEYWORD), keywords.get("cache_position")
    if positions is None:
        raise rapt.UnsupportedError(
            'attn_implementation="rapt" cannot take the keyword block_indices without '
            "cache_position; transformers 5.27 passes both"
        )
    if padding is None or not plain:
        raise rapt.UnsupportedError(
            'attn_implementation="rapt" takes the keyword block_indices only from a model that is '
            "called with no mask or a (batch, keys) mask, and without packing or attention weights"
        )
    options = {
        "key_indices": blocks.transpose(1, 2).int(),
        "key_block": module.config.index_block_size,
        "causal": True,
        "align": "top_left",
        "q_positions": positions[:1].int().repeat(len(blocks)),
    }
    if padding is not True:
        keeps = torch.nn.functional.pad(padding != 0, (0, keys - padding.shape[1]))
        options["mask"] = keeps[:, None, None]
    return options
