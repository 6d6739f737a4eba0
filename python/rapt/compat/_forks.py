"""The keywords that vLLM's and SGLang's forks add to FlashAttention-3's functions."""

from __future__ import annotations

from typing import Any

import rapt

from ._conventions import Options

# They choose among the fork's kernels, or tune them.
_HINTS = {"fa_version", "ver", "scheduler_metadata", "rel_bias_prep_cache"}

# What Rapt has no path for, each with the value that turns it off.
_OFF: dict[str, Any] = {"cp_world_size": 1, "cp_rank": 0, "rel_bias_presheared": False}
_OFF |= dict.fromkeys(["cp_tot_seqused_k", "output_scale", "dynamic_causal", "rel_bias"])
_OFF |= dict.fromkeys(["score_mod", "mask_mod", "aux_tensors", "aux_tensor_leading_dims"])
_OFF |= dict.fromkeys(["block_sparse_tensors", "gather_kv_indices", "gather_kv_valid_length"])
_OFF |= dict.fromkeys(["sfq", "sfk", "sfv"])


def check_keywords(function: str, keywords: Options) -> None:
    for name, value in keywords.items():
        if name not in _HINTS and name not in _OFF:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
        if name in _OFF and value is not None and (_OFF[name] is None or value != _OFF[name]):
            raise rapt.UnsupportedError(f"{name} is not supported; it must be {_OFF[name]}")


def either(**synonyms: Any) -> Any:
    """The value of an argument that the forks spell in two ways."""
    given = [value for value in synonyms.values() if value is not None]
    if len(given) > 1:
        raise TypeError(f"{' and '.join(synonyms)} are the same argument; pass one")
    return given[0] if given else None
