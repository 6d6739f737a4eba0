"""The wide family, which takes backward at large head dims a piece at a time."""

import pytest
import torch

import rapt
import soak
from guarded import Call
from samples import assert_same_bits, problem
from targets import EMULATING, SLOW, compare

CUTS = ("piece_tiles=1", "piece_tiles=2", "piece_tiles=5", "piece_tiles=40")


@pytest.fixture
def card(hopper_card):
    return hopper_card


def run(card, call, settings):
    return call.run(card.device, "family=portable", f"family=wide,panels=3,{settings}")


def test_mixes_of_options(card):
    for seed in range(6 if EMULATING and not SLOW else 60):
        mix = soak.make(card, "pieces", seed, longest=300 if EMULATING else 700)
        mix.call.gradients.pop("d_bias", None)
        compare(card.reference(mix.call), run(card, mix.call, CUTS[seed % len(CUTS)]))


def test_the_bits_do_not_depend_on_the_pieces_or_on_what_the_workspace_held(card):
    tensors = problem(200, 260, heads=2, kv_heads=1, dim=40)
    whole, cut = (
        run(card, Call(*tensors, causal=True, workspace_byte=byte), settings)
        for byte, settings in ((0, "piece_tiles=12"), (255, "piece_tiles=2"))
    )
    for name in ("d_q", "d_k", "d_v"):
        assert_same_bits(cut[name], whole[name])


def plan_for(card, tokens, dim, heads=1, **options):
    x = torch.empty(1, tokens, heads, dim, dtype=torch.bfloat16, device=card.device)
    lse = x.new_empty(x.shape[:-1], dtype=torch.float32)
    return rapt.plan_backward(x, x, x, x, x, lse=lse, **options)


@pytest.mark.parametrize(
    ("tokens", "dim", "window", "family"),
    [
        (512, 512, None, "wide"),
        (512, 264, None, "wide"),
        (16, 512, None, "portable"),
        (8192, 512, (1024, 0), "wide"),
        (8192, 512, (128, 0), "portable"),
    ],
)
def test_it_is_chosen_for_wide_heads_that_fill_its_tiles(card, tokens, dim, window, family):
    assert plan_for(card, tokens, dim, window=window).kernels[0].startswith(family)


@pytest.mark.parametrize(
    ("tokens", "dim", "options", "family"),
    [
        (1024, 256, {}, "wide"),
        (1024, 200, {"causal": True}, "wide"),
        (16384, 256, {}, "wide"),
        (16384, 256, {"causal": True}, "hopper"),
        (16384, 256, {"causal": True, "deterministic": True}, "wide"),
        (1024, 192, {}, "hopper"),
        (128, 256, {}, "hopper"),
        (4096, 256, {"window": (128, 0)}, "hopper"),
        (1024, 256, {"kernels": "dk_first=1"}, "hopper"),
    ],
)
def test_it_takes_the_hopper_familys_widest_heads_if_its_pieces_are_even(
    card, tokens, dim, options, family
):
    assert plan_for(card, tokens, dim, **options).kernels[0].startswith(family)


@pytest.mark.parametrize(("tokens", "heads"), [(4096, 16), (65536, 1)])
def test_the_workspace_does_not_grow_with_the_scores(card, tokens, heads):
    plan = plan_for(card, tokens, 512, heads)
    assert plan.kernels[0].startswith("wide")
    scores, sums_of_dq, sums_of_dk_and_dv = 3 * 132 << 20, 16 << 20, tokens * 2 * 512 * 4
    assert plan.workspace_size <= scores + sums_of_dq + sums_of_dk_and_dv
