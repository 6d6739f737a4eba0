"""Which calls a forced kernel family may refuse: those with a feature that is not on its list, and
those past one of its documented limits. Both are worked out from the call, not from the refusal."""

import functools
import subprocess

import torch

from rapt.bench._cases import _program
from samples import E4M3, F32

# The features that some family lacks. One that is missing here predicts no refusal.
FEATURES = {
    "fp32": lambda q, k, o: q.dtype == F32,
    "e4m3fnuz": lambda q, k, o: q.dtype == torch.float8_e4m3fnuz,
    "fp8_cache": lambda q, k, o: k.dtype not in (q.dtype, torch.uint8),
    "fp8_rows": lambda q, k, o: k.dtype == torch.uint8,
    "key_indices": lambda q, k, o: "key_indices" in o,
    "token_descale": lambda q, k, o: "k_token_descale" in o,
    "qv": lambda q, k, o: "qv" in o,
    "splits": lambda q, k, o: o.get("splits", 0) > 1,
    "dropout": lambda q, k, o: o.get("dropout"),
    "invariant": lambda q, k, o: o.get("invariant"),
    "any_layout": lambda q, k, o: o.get("any_layout"),
    "e4m3": lambda q, k, o: q.dtype == E4M3,
    "wide_out": lambda q, k, o: o.get("out_dtype") == F32 != q.dtype,
    "chunk": lambda q, k, o: o.get("chunk"),
    "offsets": lambda q, k, o: o.keys() & {"q_offsets", "k_offsets"},
    "starts": lambda q, k, o: o.keys() & {"q_starts", "k_starts"},
    "lengths": lambda q, k, o: any(name.endswith(("_lengths", "_length_sums")) for name in o),
    "positions": lambda q, k, o: o.keys() & {"q_positions", "k_positions"},
}
for _name in ("mask", "block_mask", "mask_mod", "draft_mask", "page_table", "cache_index"):
    FEATURES[_name] = lambda q, k, o, name=_name: name in o


@functools.cache
def lists_of(arch):
    """The words of the features that each (family, pass) takes."""
    command = [_program(), "info", "--features", arch]
    rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    cells = (row.split("\t") for row in rows)
    return {(family, name): set(words.split()) for _, family, name, words in cells}


def is_aligned(x):
    steps = [step for step, size in zip(x.stride()[:-1], x.shape, strict=False) if size > 1]
    sizes = (x.shape[-1], x.storage_offset(), *steps)
    return x.stride(-1) == 1 and all(n * x.element_size() % 16 == 0 for n in sizes)


def has_unaligned_rows(call, backward):
    outputs = {"out", *call.gradients} & {"out", "d_q", "d_k", "d_v"}
    return not all(map(is_aligned, [*call.inputs.values(), *[call.d_out] * backward])) or any(
        call.layouts.get(name) in ("inner_stride_2", "misaligned") for name in outputs
    )


def brief_limits(call, backward):
    q, k, v = call.inputs.values()
    d_bias = call.gradients.get("d_bias")
    whole = (len(q) if q.dim() == 4 else 1, q.shape[-2], q.shape[-3], k.shape[-3])
    shape = whole if d_bias is None else (1, 1, 1, *d_bias.shape)[-4:]
    batch, heads, *others = (size < extent for size, extent in zip(shape, whole, strict=True))
    roomy = max(q.shape[-1], v.shape[-1]) <= 64
    grouped_queries = q.shape[-3] * q.shape[-2] // k.shape[-2]
    return {
        "many keys": k.shape[-3] > 1024,
        "wide heads": max(q.shape[-1], v.shape[-1]) > 128,
        "unaligned rows": has_unaligned_rows(call, backward),
        "huge strides": any(max(x.stride()) >= 2**31 for x in (q, k, v)),
        "fp32 gradients": backward and call.grad_dtype == F32,
        "this sum of d_bias": any(others) or (heads and not batch and whole[0] > 1),
        "a summed d_bias this large": (batch or heads) and (grouped_queries > 512 or not roomy),
        "deterministic dQ over several tiles of keys": call.options.get("deterministic")
        and "d_q" in call.gradients
        and k.shape[-3] > (64 if roomy and not (batch or heads) else 16),
    }


def is_crowded(call):
    sequences = len(call.options.get("q_offsets", ())) - 1
    return sequences > 64 and 16 * sequences > len(call.inputs["q"])


def hopper_limits(call, backward):
    (q, k, v), o = call.inputs.values(), call.options
    tensors = [q, k, v, *[call.d_out] * backward]
    dims, fp8 = (q.shape[-1], v.shape[-1]), q.dtype == E4M3
    scale, cap = abs(o.get("scale", dims[0] ** -0.5)), o.get("softcap", 0)
    hides_first_keys = o.get("window", [None])[0] is not None or o.keys() & {
        "chunk",
        "mask",
        "block_mask",
    }
    sequences = len(o.get("q_offsets", ())) - 1
    may_be_long = (o.get("max_q_length") or len(q)) > 128 and len(q) > 128
    is_swarm = may_be_long and "k_offsets" in o and 16 * sequences > len(k)
    return {
        "wide heads": max(dims) > (256 if backward or k.element_size() == 1 else 512),
        "unaligned rows": has_unaligned_rows(call, backward),
        "tokens that share an address": any(x.shape[-3] > 1 and not x.stride(-3) for x in tensors),
        "dropout in fp8": fp8 and o.get("dropout"),
        "invariant fp8 that hides its first keys": fp8 and o.get("invariant") and hides_first_keys,
        "no d_q, d_k or d_v": backward and not call.gradients.keys() & {"d_q", "d_k", "d_v"},
        "many short sequences": backward and is_crowded(call) and not is_swarm,
        "a scale or cap at the end of fp32": scale > 2.0**126
        or cap > 2.0**100
        or (cap and scale and not 2.0**-126 <= scale / cap <= 2.0**100),
    }


def blackwell_limits(call, backward):
    q, k, v = call.inputs.values()
    limits = hopper_limits(call, backward)
    del limits["invariant fp8 that hides its first keys"]
    return limits | {
        "wide heads": q.shape[-1] > (128 if backward else 192) or v.shape[-1] > 128,
        "many short sequences": backward and is_crowded(call),
        "a deterministic d_q over many keys": call.options.get("deterministic")
        and "d_q" in call.gradients
        and k.shape[-3] > 256,
    }


def decode_limits(call, _):
    return {
        "unaligned k or v": not all(is_aligned(call.inputs[name]) for name in "kv"),
        "max_logit with token descales": "max_logit" in call.extras
        and "v_token_descale" in call.options,
    }


LIMITS = {
    "blackwell": blackwell_limits,
    "brief": brief_limits,
    "hopper": hopper_limits,
    "decode": decode_limits,
}


def predicted(family, arch, call):
    """Why the family may refuse the call: an empty list if it must take it."""
    q, k, _ = call.inputs.values()
    lists = lists_of(arch)
    backward = bool(call.gradients) and (family, "bwd") in lists
    features = {word for word, has in FEATURES.items() if has(q, k, call.options)}
    unlisted = (features | set(call.extras) & {"max_logit"}) - lists[family, "fwd"]
    if backward:
        features |= {"wide_d_out"} if call.d_out.dtype != q.dtype else set()
        features |= {"d_captured" for name in call.gradients if name.startswith("d_captured")}
        unlisted |= features - {"splits"} - lists[family, "bwd"]
    limits = LIMITS[family](call, backward) if family in LIMITS else {}
    return [*sorted(unlisted), *(name for name, passed in limits.items() if passed)]
