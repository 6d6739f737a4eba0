"""The lists family, which sorts key_indices by block, on the paths that its sizes decide."""

import dataclasses

import pytest
import torch

import rapt
import soak
from caches import dense_cache, offsets_of, paged
from functions import Written
from guarded import Call
from samples import BF16, F16, F32, assert_same_bits, int32, problem
from targets import EMULATING, SLOW, compare

INDEX_FAULT, PAGE_FAULT, OFFSET_FAULT = 1 << 5, 1 << 2, 1 << 0
# Several rounds of several sections, and blocks with more picks than a tile takes.
SMALL = "section_lists=13,round_sections=3,tile_picks=7"


@pytest.fixture
def card(hopper_card):
    return dataclasses.replace(hopper_card, family="lists")


def run(card, call, settings=None):
    kernels = ",".join(filter(None, (card.kernels, settings)))
    return call.run(card.device, kernels, kernels)


def check(card, *tensors, settings=None, **options):
    call = Call(*tensors, **options)
    results = run(card, call, settings)
    compare(card.reference(call), results)
    return results


def random_lists(*shape, blocks):
    """With repeats, and gaps anywhere. `blocks` broadcasts against the lists."""
    return (torch.rand(shape) * (blocks + 1)).int() - 1


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dim_v", "block", "dtype", "settings"),
    [
        (32, 2, 128, 128, 64, BF16, None),
        (16, 1, 128, 128, 128, BF16, SMALL),
        (8, 2, 128, 128, 100, BF16, SMALL),
        (3, 3, 40, 72, 16, F16, None),
        (6, 1, 40, 72, 1000, F16, SMALL),
        (80, 1, 40, 72, 32, F16, "tile_picks=2"),
    ],
)
def test_groups_blocks_and_dims(card, heads, kv_heads, dim, dim_v, block, dtype, settings):
    shape = {"batch": 2, "heads": heads, "kv_heads": kv_heads, "dim": dim, "dim_v": dim_v}
    lists = random_lists(2, 30, kv_heads, 5, blocks=-(-270 // block))
    options = {"key_indices": lists, "key_block": block, "causal": True}
    check(card, *problem(30, 270, dtype=dtype, **shape), settings=settings, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "align": "top_left", "sinks": torch.linspace(-2, 3, 4)},
        {"window": (70, 3), "saved": "lse", "d_lse": torch.linspace(-1, 1, 320).view(2, 40, 4)},
        {"chunk": 48, "scale": -0.3, "grad_dtype": F32},
        {"q_lengths": int32(0, 33), "q_starts": int32(2, 5), "k_starts": int32(7, 0)},
        {"gradients": ["d_q"], "scale": 300.0},
        {"gradients": ["d_v"], "layouts": {"out": "sliced", "d_v": "head_major"}},
        {
            "softcap": 2.0,
            "alibi_slopes": torch.linspace(0.01, 0.1, 4),
            "score_mod": Written(
                "score * (1.0f + (h + q_idx + kv_idx) % 3)",
                lambda c: c.score * (1 + (c.h + c.q_idx + c.kv_idx) % 3),
            ),
        },
    ],
    ids="-".join,
)
def test_options_over_one_list_for_all_heads(card, options):
    tensors = problem(40, 150, batch=2, heads=4, kv_heads=2, dim=128)
    lists = random_lists(2, 40, 1, 3, blocks=3)
    check(card, *tensors, key_indices=lists, key_block=64, settings=SMALL, **options)


@pytest.mark.parametrize("use", ["training", "serving"])
def test_mixes_of_options(card, use):
    for seed in range(12 if EMULATING and not SLOW else 150):
        mix = soak.make(card, f"{use}-blocks", seed, longest=800)
        compare(card.reference(mix.call), run(card, mix.call))


@pytest.mark.parametrize(
    ("queries", "block", "invariant", "family"),
    [
        (4096, 64, False, "lists"),
        (4096, 16, False, "portable"),
        (1, 64, False, "portable"),
        (1, 64, True, "lists"),
    ],
)
def test_forward_is_chosen_where_queries_share_blocks(card, queries, block, invariant, family):
    q, k, v, _ = (x.to(card.device) for x in problem(queries, 4096, heads=16, kv_heads=1, dim=128))
    lists = torch.zeros(1, queries, 1, 16, dtype=torch.int32, device=card.device)
    plan = rapt.plan_forward(q, k, v, key_indices=lists, key_block=block, invariant=invariant)
    assert plan.kernels[0].startswith(family)


def packed(queries, keys):
    tensors = problem(sum(queries) + 3, sum(keys) + 3, batch=None, heads=8, kv_heads=2, dim=128)
    for x in tensors:
        x[-3:] = torch.nan
    blocks = -(-int32(*keys, 0) // 64)
    blocks = blocks.repeat_interleave(int32(*queries, 3))[:, None, None]
    offsets = {"q_offsets": offsets_of(queries, "cpu"), "k_offsets": offsets_of(keys, "cpu")}
    lists = random_lists(len(blocks), 2, 4, blocks=blocks)
    return tensors, offsets | {"key_indices": lists, "key_block": 64, "causal": True}


@pytest.mark.parametrize("settings", [None, SMALL])
def test_packed_sequences(card, settings):
    tensors, options = packed((1, 30, 0, 5, 2, 26), (200, 30, 70, 0, 1, 129))
    check(card, *tensors, settings=settings, **options)


def test_offsets_that_overlap_are_reported_and_write_nothing_astray(card):
    tensors, options = packed((10, 10, 10, 10), (64, 64, 64, 64))
    options |= {"q_offsets": int32(0, 40, 0, 40, 99), "faults": int32(0)}
    assert run(card, Call(*tensors, **options), SMALL)["faults"].item() == OFFSET_FAULT


def test_a_bad_entry_is_reported_and_skipped(card):
    tensors = problem(5, 100, heads=4, kv_heads=1, dim=128)
    lists = int32(0, 2, -7, 1, 2**31 - 1).repeat(1, 5, 1, 1)
    results = run(card, Call(*tensors, key_indices=lists, key_block=64, faults=int32(0)))
    assert results["faults"].item() == INDEX_FAULT
    compare(card.exact(*tensors), results)


def test_more_blocks_than_are_sorted_at_one_time(card):
    tensors = problem(2, 16 * 8200, heads=1, dim=8)
    lists = int32(8199, 0, 8192, 8191, 5, 8192, -1, 4000).view(1, 2, 1, 4)
    call = Call(*tensors[:3], key_indices=lists, key_block=16)
    compare(card.reference(call), run(card, call))


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_parts_hold_numbers_beyond_fp16(card, size):
    q, k, v, d_out = problem(9, 130, heads=4, kv_heads=1, dim=128)
    check(card, q, k, v * size, d_out, key_indices=random_lists(1, 9, 1, 4, blocks=3), key_block=64)


@pytest.mark.parametrize(("page", "block"), [(1, 64), (16, 64), (48, 128)])
def test_pages_that_no_query_sees_are_not_looked_up(card, page, block):
    lengths = (300, 150)
    k, v, table = paged(*(dense_cache(lengths, 320, 2, 128, "cpu") for _ in "kv"), page, lengths)
    q = torch.randn(2, 3, 8, 128).bfloat16()
    lists = int32(2, 0, -1, 1).clamp(max=150 // block).repeat(2, 3, 2, 1)
    options = {"key_indices": lists, "key_block": block, "k_lengths": int32(*lengths)}
    options |= {"window": (200, 0)}
    reference = card.exact(q, k, v, page_table=table, **options)
    table[0, : 97 // page] = -1
    results = run(card, Call(q, k, v, page_table=table, faults=int32(0), **options))
    assert results["faults"].item() == 0
    compare(reference, results)

    table[0, 97 // page] = -1
    results = run(card, Call(q, k, v, page_table=table, faults=int32(0), **options))
    assert results["faults"].item() == PAGE_FAULT


def test_a_rows_bits_do_not_depend_on_its_company(card):
    q, k, v, _ = problem(40, 200, heads=4, kv_heads=1, dim=128)
    lists = random_lists(1, 40, 1, 6, blocks=3)
    options = {"key_block": 64, "causal": True, "invariant": True}
    whole = run(card, Call(q, k, v, key_indices=lists, **options), SMALL)
    row = slice(20, 21)
    alone = run(card, Call(q[:, row], k[:, :181], v[:, :181], key_indices=lists[:, row], **options))
    for name in ("out", "lse"):
        assert_same_bits(alone[name], whole[name][:, row])
