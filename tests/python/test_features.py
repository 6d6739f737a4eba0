"""No family ignores a field. Each is set on each family, where it must change the result to the
oracle's, or be refused by name as the family's list says."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import rapt
import support_table
from functions import Written
from guarded import Call, bits
from samples import E4M3, F32, int32
from targets import compare

ROOT = Path(__file__).parents[2]
BATCH, QUERIES, KEYS, HEADS, DIM = 2, 5, 32, 2, 16
GENERATOR = torch.Generator().manual_seed(0)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=GENERATOR).to(dtype)


def tokens(count):
    return normal(BATCH, count, HEADS, DIM)


def int64(value):
    return torch.tensor([value])


class Probe(NamedTuple):
    features: str  # the words of all that the changed call has
    change: dict
    start: dict = {}  # noqa: RUF012
    hint: bool = False  # it may change how the result is computed, and so need not change it


Q, K, V, D_OUT = tokens(QUERIES), tokens(KEYS), tokens(KEYS), tokens(QUERIES)
PLAIN = {"q": Q, "k": K, "v": V, "d_out": D_OUT, "gradients": ("d_q", "d_k", "d_v")}
CAUSAL = {"causal": True}
FP8_CACHE = {"k": K.to(E4M3), "v": V.to(E4M3)}
FP8 = {"q": Q.to(E4M3), **FP8_CACHE}
FNUZ = {name: PLAIN[name].to(torch.float8_e4m3fnuz) for name in "qkv"}
FACTORS = torch.full((BATCH, HEADS), 0.5)
TOKEN_FACTORS = {f"{x}_token_descale": normal(BATCH, KEYS, HEADS, dtype=F32) for x in "kv"}
BIAS = {"bias": normal(1, HEADS, QUERIES, KEYS)}
SINKS = {"sinks": normal(HEADS, dtype=F32) + 3}
BLOCKS = {"block_mask": torch.tensor([[[[True, False], [False, True]]]]), "block_size": (3, 16)}
DROPOUT = {"dropout": 0.5, "seed": 1}
PACKED_Q = {"q": Q.flatten(0, 1), "d_out": D_OUT.flatten(0, 1), "q_offsets": int32(0, 5, 10)}
PACKED_K = {"k": K.flatten(0, 1), "v": V.flatten(0, 1), "k_offsets": int32(0, 32, 64)}
PAGES = {"k": K.view(4, 16, HEADS, DIM), "v": V.view(4, 16, HEADS, DIM)}
PAGES["page_table"] = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32)
ALIKE = PAGES | {"page_table": torch.tensor([[3, 0], [3, 2]], dtype=torch.int32)}
HELD = {"k_lengths": int32(9, 4)}
APPEND = {**HELD, "k_new": tokens(QUERIES), "v_new": tokens(QUERIES)}
PACKED_NEW = {name: APPEND[name].flatten(0, 1) for name in ("k_new", "v_new")}
ANGLES = normal(KEYS, DIM // 2, dtype=F32)
ROTARY = {**APPEND, "rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}
GAIN = {"score_mod": Written("score * t[h]", lambda c: c.score * c.read("t", c.h))}
GAIN["captured"] = {"t": torch.tensor([2.0, -1.0])}
STRIPES = {"mask_mod": Written("kv_idx % n", lambda c: c.kv_idx % c.n != 0), "captured": {"n": 3}}
LISTS = {"key_indices": torch.randint(-1, 8, (BATCH, QUERIES, HEADS, 6), generator=GENERATOR).int()}
ROWS = torch.randint(64, (BATCH, KEYS, 1, 656), generator=GENERATOR).byte()
LATENT = {"q": normal(BATCH, QUERIES, HEADS, 576), "k": ROWS, "v": ROWS}
APPENDS, ROTATES = "lengths append", "lengths append rotary"

# A key names the rows of fields.def that its probe sets, or else says what it does.
PROBES = {
    "fp32 inputs": Probe("fp32", {name: PLAIN[name].float() for name in ("q", "k", "v", "d_out")}),
    "e4m3 inputs": Probe("e4m3", FP8),
    "e4m3fnuz inputs": Probe("e4m3fnuz", FNUZ),
    "an fp8 cache": Probe("fp8_cache", FP8_CACHE),
    "an fp32 result": Probe("wide_out", {"out_dtype": F32}),
    "an fp32 gradient": Probe("wide_d_out", {"d_out": normal(*Q.shape, dtype=F32)}),
    "q_descale": Probe("e4m3 descale", {"q_descale": FACTORS}, FP8),
    "k_descale": Probe("e4m3 descale", {"k_descale": FACTORS}, FP8),
    "v_descale": Probe("e4m3 descale", {"v_descale": FACTORS}, FP8),
    "k_token_descale v_token_descale": Probe("fp8_cache token_descale", TOKEN_FACTORS, FP8_CACHE),
    "scale RAPT_HAS_SCALE": Probe("", {"scale": 0.1}),
    "softcap": Probe("softcap", {"softcap": 1.0}),
    "alibi_slopes": Probe("alibi", {"alibi_slopes": torch.tensor([0.5, 0.1])}),
    "qv": Probe("qv", {"qv": tokens(QUERIES)}),
    "bias": Probe("bias", BIAS),
    "sinks": Probe("sinks", SINKS),
    "mask": Probe("mask", {"mask": normal(1, 1, QUERIES, KEYS) > 0}),
    "block_mask": Probe("block_mask", BLOCKS),
    "draft_mask draft_width": Probe("draft_mask", {"draft_mask": torch.eye(QUERIES).bool()}),
    "key_indices index_count": Probe("key_indices", LISTS),
    "key_block": Probe("key_indices", {"key_block": 3}, LISTS),
    "DeepSeek's rows": Probe("fp8_rows", {"scale": 0.5}, LATENT),
    "block_q": Probe("block_mask", {"block_size": (4, 16)}, BLOCKS),
    "block_k": Probe("block_mask", {"block_size": (3, 20)}, BLOCKS),
    "score_mod": Probe("score_mod", GAIN),
    "mask_mod": Probe("mask_mod", STRIPES),
    "captured captured_count": Probe("score_mod", {"captured": {"t": torch.ones(2)}}, GAIN),
    "numbers number_count": Probe("mask_mod", {"captured": {"n": 2}}, STRIPES),
    "d_captured": Probe("score_mod d_captured", {"gradients": ("d_q", "d_captured_t")}, GAIN),
    "RAPT_CAUSAL": Probe("causal", CAUSAL),
    "RAPT_TOP_LEFT": Probe("causal top_left", {"align": "top_left"}, CAUSAL),
    "window_left RAPT_HAS_WINDOW_LEFT": Probe("window", {"window": (3, None)}),
    "window_right RAPT_HAS_WINDOW_RIGHT": Probe("window", {"window": (None, 1)}),
    "chunk": Probe("chunk", {"chunk": 10}),
    "queries.offsets": Probe("offsets", {"q_offsets": int32(0, 3, 10)}, PACKED_Q),
    "keys.offsets": Probe("offsets", {"k_offsets": int32(0, 20, 64)}, PACKED_Q | PACKED_K),
    "queries.starts": Probe("starts", {"q_starts": int32(1, 2)}),
    "keys.starts": Probe("starts", {"k_starts": int32(1, 2)}),
    "queries.lengths": Probe("lengths", {"q_lengths": int32(4, 2)}),
    "keys.lengths": Probe("lengths", HELD),
    "queries.length_sums": Probe("lengths", {"q_length_sums": int32(0, 4, 6)}),
    "keys.length_sums": Probe("lengths", {"k_length_sums": int32(0, 9, 13)}),
    "queries.position": Probe("causal", {"q_position": 2}, CAUSAL),
    "keys.position": Probe("causal", {"k_position": 2}, CAUSAL),
    "queries.positions": Probe("causal positions", {"q_positions": int32(0, 2)}, CAUSAL),
    "keys.positions": Probe("causal positions", {"k_positions": int32(0, 2)}, CAUSAL),
    "dropout": Probe("dropout", DROPOUT),
    "dropout_seed": Probe("dropout", {"seed": 2}, DROPOUT),
    "dropout_offset": Probe("dropout", {"offset": 2}, DROPOUT),
    "dropout_seed_at": Probe("dropout", {"seed": int64(2)}, DROPOUT),
    "dropout_offset_at": Probe("dropout", {"offset": int64(2)}, DROPOUT),
    "first_batch": Probe("dropout", {"first_batch": 1}, DROPOUT),
    "shard_origin": Probe("dropout", {"shard_origin": int32(3, 1)}, DROPOUT),
    "first_head": Probe("dropout", {"first_head": 1}, DROPOUT),
    "page_table page_table_stride page_size page_count": Probe("page_table", PAGES),
    "shared_prefix": Probe("page_table shared_prefix", {"shared_prefix": 16}, ALIKE, hint=True),
    "cache_index cache_entries": Probe("cache_index", {"cache_index": int32(1, 0)}),
    "k_new v_new len_new": Probe(APPENDS, APPEND, HELD),
    "new_keys.offsets": Probe(APPENDS, {**PACKED_NEW, "new_offsets": int32(0, 3, 10)}, APPEND),
    "new_keys.lengths": Probe(APPENDS, {"new_lengths": int32(3, 1)}, APPEND),
    "rotary_cos rotary_sin rotary_rows rotary_dim": Probe(ROTATES, ROTARY, APPEND),
    "rotary_positions": Probe(ROTATES, {"rotary_positions": int32(1, 20)}, ROTARY),
    "RAPT_ROTARY_INTERLEAVED": Probe(ROTATES, {"rotary_interleaved": True}, ROTARY),
    "RAPT_ROTARY_FIXED_QUERY": Probe(ROTATES, {"rotary_fixed_query": True}, ROTARY),
    "max_logit": Probe("max_logit", {"extras": ("max_logit",)}),
    "probs": Probe("probs", {"extras": ("probs",)}),
    "dropout_mask": Probe("dropout dropout_mask", {"extras": ("dropout_mask",)}, DROPOUT),
    "d_lse": Probe("d_lse", {"d_lse": normal(BATCH, QUERIES, HEADS, dtype=F32)}),
    "d_bias": Probe("bias d_bias", {"gradients": ("d_q", "d_bias")}, BIAS),
    "d_sinks": Probe("sinks d_sinks", {"gradients": ("d_q", "d_sinks")}, SINKS),
    "splits": Probe("splits", {"splits": 2}, hint=True),
    "reserved_sms": Probe("", {"reserved_sms": 1}, hint=True),
    "queries.max_length": Probe("offsets", {"max_q_length": 1}, PACKED_Q, hint=True),
    "keys.max_length": Probe("lengths", {"max_k_length": 1}, HELD, hint=True),
    "RAPT_DETERMINISTIC": Probe("deterministic", {"deterministic": True}, hint=True),
    "RAPT_INVARIANT": Probe("invariant", {"invariant": True}, hint=True),
    "RAPT_ANY_LAYOUT": Probe("any_layout", {"any_layout": True}, hint=True),
    "RAPT_JOIN_D_V": Probe("join_d_v", {"join_d_v": True}, hint=True),
    "RAPT_FAST_ACCUMULATE": Probe("e4m3 fast_accumulate", {"fast_accumulate": True}, FP8, True),
}
IN_EVERY_CALL = "q k v out lse stats d_out d_q d_k d_v batch len_q len_k heads_q heads_kv"
IN_EVERY_CALL += " dim_qk dim_v"
IN_EVERY_CALL += " t_q t_k t_v t_out t_lse"  # of a tangent pass
# Code that all the families share reads these.
NOT_FOR_FAMILIES = "faults dropout_state RAPT_CHECK_INDICES RAPT_SHARED_PAGE_TABLE"
NOT_FOR_FAMILIES += " mask_memo mask_memo_size"


def test_every_field_and_feature_has_a_probe():
    rows = r"^RAPT_(?:TENSOR\(\w+,\s*|\w+\()([\w.]+)"
    fields = set(re.findall(rows, (ROOT / "src/core/fields.def").read_text(), re.MULTILINE))
    assert len(fields) > 80
    assert fields <= set(" ".join((*PROBES, IN_EVERY_CALL, NOT_FOR_FAMILIES)).split())
    probed = {word for probe in PROBES.values() for word in probe.features.split()}
    assert probed == set(support_table.all_features())


def test_the_support_page_is_current():
    page = support_table.PAGE.read_text()
    assert page == support_table.refreshed(page), "run tests/python/support_table.py"


@functools.cache
def taken(target, pass_name):
    """By the forced family, or else by any."""
    if target.emulated:
        arch = target.arch
    else:
        arch = "cpu" if target.device == "cpu" else rapt.devices()[-1].arch
    lists = support_table.lists(arch, pass_name)
    return set().union(*(words for name, words in lists.items() if target.family in (None, name)))


def call_of(options, backward):
    options = PLAIN | options | ({} if backward else {"d_out": None, "d_lse": None})
    return Call(**options)


@functools.cache
def unchanged_results(target, backward, name):
    return call_of(PROBES[name].start, backward).run(target.device, target.kernels, target.kernels)


def differ(a, b):
    return a is None or a.dtype != b.dtype or not torch.equal(bits(a), bits(b))


@pytest.mark.parametrize("name", PROBES)
def test_a_field_changes_the_result_or_is_refused(target, name):
    probe = PROBES[name]
    features = set(probe.features.split())
    of_backward = features & set(support_table.lists("cpu", "bwd")["cpu"])
    only_backward = of_backward - set(support_table.lists("cpu", "fwd")["cpu"])
    of_forward = features - only_backward
    has_backward = bool(taken(target, "bwd"))
    inputs_allow = not features - of_backward - {"max_logit", "probs", "dropout_mask", "splits"}
    backward = inputs_allow and (has_backward or bool(only_backward))
    call = call_of(probe.start | probe.change, backward)

    refusal = None
    if unlisted := of_forward - taken(target, "fwd"):
        refusal = "".join(rf"(?=.*does not take .*\b{word}\b)" for word in unlisted)
    elif backward and not has_backward:
        refusal = "it has no backward pass"
    elif backward and (unlisted := of_backward - taken(target, "bwd")):
        refusal = "".join(rf"(?=.*does not take .*\b{word}\b)" for word in unlisted)
    if refusal:
        with pytest.raises(rapt.UnsupportedError, match=refusal):
            call.run(target.device, target.kernels, target.kernels)
        return

    results = call.run(target.device, target.kernels, target.kernels)
    compare(target.reference(call), results)
    if not probe.hint:
        before = unchanged_results(target, backward, name if probe.start else "softcap")
        assert any(differ(before.get(n), x) for n, x in results.items() if n != "kernels")
