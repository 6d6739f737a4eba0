"""The two tangent passes on every back end."""

import pytest
import torch

import oracle
import rapt
import rapt.torch
from functions import Written
from guarded import bits, laid_out
from samples import BF16, F16, F32, int32
from tangents import GRADIENTS, check, largest, run


def draw(queries=70, keys=150, heads=(4, 2), dims=(64, 64), dtype=BF16, batch=(2,)):
    shapes = {
        "q": (queries, heads[0], dims[0]),
        "k": (keys, heads[1], dims[0]),
        "v": (keys, heads[1], dims[1]),
    }
    shapes |= {f"t_{name}": shape for name, shape in shapes.items()}
    shapes["d_out"] = (queries, heads[0], dims[1])
    return {name: torch.randn(*batch, *shape).to(dtype) for name, shape in shapes.items()}


@pytest.fixture(autouse=True)
def has_tangents(target):
    if target.family not in (None, "hopper", "portable"):
        pytest.skip(f"the {target.family} family has no tangent pass")


def skip_beyond_hopper(target, reason):
    if target.family == "hopper":
        pytest.skip(f"Hopper leaves {reason} to the portable family")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dtype", "dim"), [(BF16, 64), (F16, 128)])
def test_several_tiles_of_grouped_heads(target, dtype, dim, causal):
    x = draw(200, 270, (2, 1), (dim, dim), dtype, batch=(1,))
    _, kernels = check(target, x, {"causal": causal})
    assert kernels.count("tangent") >= 2


@pytest.mark.parametrize(
    ("dtype", "dims"),
    [(F32, (64, 64)), (F32, (136, 128)), (BF16, (13, 31)), (F16, (192, 128)), (BF16, (509, 512))],
)
def test_other_types_and_head_dims(target, dtype, dims):
    skip_beyond_hopper(target, "these")
    check(target, draw(37, 70, (2, 1), dims, dtype, batch=(1,)), {"causal": True, "softcap": 4.0})


@pytest.mark.parametrize(
    ("family", "dim", "settings"),
    [
        ("hopper", 64, ("consumers=3 turns=0 counted=0", "")),
        ("hopper", 72, ("tile_k=80 stages=2", "")),
        ("portable", 64, ("row_warps=2 row_blocks=2", "row_warps=2 column_warps=2 row_blocks=2")),
        ("portable", 64, ("chunk=32", "fused=0 stages=1")),
    ],
)
def test_other_tilings(target, family, dim, settings):
    if target.family != family:
        pytest.skip(f"these are settings of the {family} family")
    x = draw(260, 200, (2, 1), (dim, dim), batch=(1,))
    check(target, x, {"causal": True, "reserved_sms": 1000}, settings=settings)


def test_deterministic_mode_repeats_its_bits(target):
    x = draw(40, 300, (2, 1), batch=(1,))
    first, second = (run(target, x, {"deterministic": True})[0] for _ in range(2))
    assert all(torch.equal(bits(first[name]), bits(second[name])) for name in first)


def bias():
    values = torch.randn(1, 4, 70, 150).to(BF16)
    return values.masked_fill(torch.rand(values.shape) < 0.1, -oracle.INF)


def mask_with_empty_rows():
    mask = torch.rand(2, 1, 70, 150) < 0.7
    mask[:, :, 5], mask[1, :, :, :128] = False, False
    return mask


STRIPES = Written("(q_idx + kv_idx) % 3", lambda c: (c.q_idx + c.kv_idx) % 3 != 0)
OPTIONS = {
    "window": lambda: {"window": (20, 9), "scale": -0.2},
    "chunk": lambda: {"chunk": 48, "align": "top_left", "causal": True, "q_position": 5},
    "lengths": lambda: {
        **{"q_starts": int32(3, 0), "q_lengths": int32(60, 9)},
        **{"k_starts": int32(0, 7), "k_lengths": int32(40, 0), "causal": True},
    },
    "softcap": lambda: {"softcap": 1.5},
    "sinks": lambda: {"sinks": torch.randn(4) + 3, "alibi_slopes": torch.rand(4) / 8},
    "bias": lambda: {"bias": bias(), "softcap": 2.0},
    "mask": lambda: {"mask": mask_with_empty_rows()},
    "block_mask": lambda: {"block_mask": torch.rand(1, 4, 3, 5) < 0.5, "block_size": 32},
    "mask_mod": lambda: {"mask_mod": STRIPES},
    "out_dtype": lambda: {"out_dtype": F32, "deterministic": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(target, name):
    if name in ("bias", "mask", "block_mask", "mask_mod", "out_dtype"):
        skip_beyond_hopper(target, name)
    x = draw() | {"d_lse": torch.randn(2, 70, 4)}
    if name == "out_dtype":
        x["d_out"] = x["d_out"].float()
    check(target, x, OPTIONS[name]())


def test_packed_sequences_ignore_their_neighbours(target):
    x = draw(200, 260, (2, 1), batch=())
    options = {"q_offsets": int32(2, 3, 3, 140, 197), "k_offsets": int32(1, 30, 45, 200, 255)}
    got, _ = check(target, x, options | {"causal": True})
    for name, tensor in x.items():  # spoil all but the third sequence
        first, end = (3, 140) if len(tensor) == 200 else (45, 200)
        x[name] = torch.full_like(tensor, torch.nan)
        x[name][first:end] = tensor[first:end]
    spoilt, _ = run(target, x, options | {"causal": True})
    for name in ("t_out", "t_lse", "d_k", "d_v"):
        own = slice(45, 200) if name in ("d_k", "d_v") else slice(3, 140)
        assert torch.equal(bits(spoilt[name][own]), bits(got[name][own])), name
    assert spoilt["d_q"][3:140].isfinite().all()


def test_rising_scores_rescale_both_sums(target):
    x = draw(20, 300, (1, 1), dtype=F16, batch=(1,))
    x["q"][..., 0], x["k"][..., 0] = 8, torch.linspace(-20, 20, 300)[:, None]
    x["t_q"] *= 64  # fp16 weights times such tangents must not overflow
    check(target, x, gradients=())


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_strong_key_cancels_its_own_tangent(target, dtype):
    """Each row has one key that takes all the weight, so moving the scores moves nothing."""
    x = draw(40, 150, (1, 1), dtype=dtype, batch=(1,))
    x["q"] = 8 * x["k"][:, 110:]
    x["t_q"] *= 64
    got, _ = check(target, x, gradients=())
    # The scores' tangents reach 200, so this is fp32's rounding. That of fp16 would be 0.1.
    torch.testing.assert_close(got["t_out"], x["t_v"][:, 110:], atol=1e-4, rtol=2**-7)


@pytest.mark.parametrize("layout", ["head_major", "inner_stride_2", "misaligned"])
def test_tangents_may_lie_unlike_their_tensors(target, layout):
    if layout != "head_major":
        skip_beyond_hopper(target, "this layout")
    x = draw(33, 40, (2, 2))
    check(target, x | {n: laid_out(x[n], layout) for n in ("t_q", "t_k", "t_v")}, layout=layout)


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_by_itself(target, name):
    check(target, draw(33, 40, (2, 1)), gradients=(name,))


@pytest.mark.parametrize(("queries", "keys"), [(0, 9), (9, 0), (1, 1)])
def test_the_smallest_problems(target, queries, keys):
    got, _ = run(target, x := draw(queries, keys, (2, 2)), {})
    expected = x["t_v"] if queries == keys else torch.zeros_like(x["q"])
    torch.testing.assert_close(got["t_out"], expected, rtol=0, atol=0.04 * (queries == keys))
    assert largest(got["d_v"]) <= 1e-3 * (queries == keys)


@pytest.mark.parametrize(
    ("word", "options"),
    [
        ("dropout", {"dropout": 0.5, "seed": 1}),
        ("score_mod", {"score_mod": "score * score"}),
        ("invariant", {"invariant": True}),
        ("qv", {"qv": torch.zeros(2, 70, 4, 64, dtype=BF16)}),
    ],
)
def test_what_is_not_covered_is_refused_by_name(target, word, options):
    with pytest.raises(rapt.UnsupportedError, match=f"does not take {word}"):
        run(target, draw(), options)


def test_a_missing_or_misshapen_tangent_is_named(target):
    x = draw(5, 6)
    with pytest.raises(ValueError, match="t_k has shape"):
        run(target, x | {"t_k": x["q"]}, {})
    with pytest.raises(ValueError, match="t_q is fp32, but here it must be bf16"):
        run(target, x | {"t_q": x["q"].float()}, {})
    del x["t_v"]
    with pytest.raises(ValueError, match="t_v is absent"):
        run(target, x, {})
