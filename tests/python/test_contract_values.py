"""Values that have broken other libraries: masked rows, extreme scores, NaN, long sums."""

import pytest
import torch

import rapt
from oracle import relative_rms
from samples import (
    BF16,
    E4M3,
    F16,
    F32,
    INF,
    NAN,
    assert_close,
    assert_same_bits,
    constant,
    normal,
    problem,
)


def mean(v):
    return v.double().mean(1, keepdim=True)


@pytest.mark.parametrize("sink", [None, 0.75])
@pytest.mark.parametrize("by", ["mask", "bias"])
def test_row_with_no_key(target, by, sink):
    q, k, v, _ = problem(8, 8)
    keep = (torch.arange(8) != 7)[:, None].expand(8, 8).contiguous()
    options = {by: keep if by == "mask" else keep.to(BF16).log()}
    options["sinks"] = None if sink is None else torch.tensor([sink])
    r = target.check(q, k, v, constant(1, 8), **options)
    assert not r.out[0, 7].any() and not r.d_q[0, 7].any()
    assert r.lse[0, 7, 0] == (sink or -INF)
    # The row adds nothing to dK or dV, however large its dO.
    loud = constant(1, 8)
    loud[0, 7] = 1e30
    again = target.run(q, k, v, loud, **options)
    assert torch.equal(again.d_k, r.d_k) and torch.equal(again.d_v, r.d_v)


@pytest.mark.parametrize(
    ("dtype", "value"), [(BF16, -1e9), *((t, torch.finfo(t).min) for t in (BF16, F16, F32))]
)
@pytest.mark.parametrize("keys", [8, 512])
def test_finite_is_not_masked(target, dtype, value, keys):
    _, k, v, _ = problem(1, keys, dtype=dtype)
    q, d_out = constant(0, 1, dtype=dtype), constant(1, 1, dtype=dtype)
    r = target.check(q, k, v, d_out, bias=torch.full((1, keys), value, dtype=dtype))
    assert_close(r.out, mean(v))
    assert_close(r.d_v, 1 / keys)


@pytest.mark.parametrize("seen", [slice(630, 640), slice(0, 10), slice(315, 325)], ids=str)
@pytest.mark.parametrize("fill", [-INF, torch.finfo(BF16).min])
def test_whole_tiles_masked_by_the_bias(target, seen, fill):
    q, k, v, d_out = problem(70, 640)
    bias = torch.full((70, 640), fill, dtype=BF16)
    bias[:, seen] = 0
    r = target.check(q, k, v, d_out, bias=bias)
    assert_close(r.out, target.run(q, k[:, seen], v[:, seen]).out)


def test_very_low_scores(target):
    v = normal(8)
    r = target.check(constant(64, 8), constant(-64, 8), v, constant(1, 8))
    assert_close(r.out, mean(v))
    assert_close(r.d_v, 1)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("tokens", [1, 65, 192])
def test_tile_padding_in_backward(target, tokens, dtype):
    q, k, d_out = (constant(x, tokens, dtype=dtype) for x in (4, -4, 1))
    v = normal(tokens, dtype=dtype)
    r = target.check(q, k, v, d_out)
    assert_close(r.out, mean(v))
    assert_close(r.d_v, 1)
    assert r.d_q.isfinite().all() and r.d_k.isfinite().all()


@pytest.mark.parametrize("sign", [1, -1])
def test_one_huge_score(target, sign):
    x = constant(1.5e5, 1)
    r = target.check(sign * x, x, x, constant(1, 1))
    assert torch.equal(r.out, x) and (r.d_v == 1).all()


@pytest.mark.parametrize(("dtype", "keys"), [(F32, 4), (BF16, 4), (F16, 4), (BF16, 512)])
def test_equal_huge_scores(target, dtype, keys):
    q, k = constant(4096, 1, dtype=dtype), constant(4096, keys, dtype=dtype)
    v = normal(keys, dtype=dtype)
    r = target.check(q, k, v, constant(1, 1, dtype=dtype))
    assert_close(r.out, mean(v))
    assert_close(r.d_v, 1 / keys)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("course", ["rise", "creep", "jump", "fall", "saw", "some rows"])
def test_scores_that_rise_or_jump(target, course, dtype):
    q, k, v, d_out = problem(40, 700, dtype=dtype)
    j = torch.arange(700.0)
    scores = {"rise": j, "creep": j / 24, "jump": 500 * (j > 400), "fall": -j}
    k[0, :, 0, 0] = scores.get(course, 3 * (j % 150) + j / 4)
    q[0, :, 0, 0] = 8 * (torch.arange(40) % 3 - 1) if course == "some rows" else 8
    target.check(q, k, v, d_out)


@pytest.mark.parametrize("tokens", [5, 200])
def test_scale_zero_gives_the_running_mean(target, tokens):
    q, k, v, d_out = problem(tokens, tokens)
    r = target.check(q, k, v, d_out, causal=True, scale=0.0)
    assert_close(r.out, v.double().cumsum(1) / torch.arange(1, tokens + 1)[:, None, None])
    assert not r.d_q.any() and not r.d_k.any()


@pytest.mark.parametrize("tokens", [5, 200])
@pytest.mark.parametrize("scale", [-0.125, -8.0, 1e-30])
def test_scale_negative_or_tiny(target, tokens, scale):
    target.check(*problem(tokens, tokens), causal=True, scale=scale, extras=("lse", "max_logit"))


EXTREME_OPTIONS = {
    "no sink": {"sinks": torch.tensor([-INF])},
    "low sink": {"sinks": torch.tensor([-1e30])},
    "high sink": {"sinks": torch.tensor([200.0])},
    "huge sink": {"sinks": torch.tensor([3e38])},
    "tiny softcap": {"softcap": 1e-30},
    "huge softcap": {"softcap": 1e30},
    "softcap on huge scores": {"softcap": 20.0, "scale": 1e30},
    "softcap at scale zero": {"softcap": 20.0, "scale": 0.0},
    "huge scale": {"scale": 1e20},
    "steep slope": {"alibi_slopes": torch.tensor([1e4])},
    "negative slope": {"alibi_slopes": torch.tensor([-8.0])},
    "distant keys": {"alibi_slopes": torch.tensor([0.5]), "q_position": 2**28, "causal": True},
    "highest bias": {"bias": torch.finfo(F32).max * (torch.arange(200) == 150)},
    "lowest and highest bias": {"bias": torch.finfo(F32).max * (torch.arange(200) % 3 - 1)},
    "all dropped": {"dropout": 1.0, "seed": 1},
    "few dropped": {"dropout": 1e-9, "seed": 1},
    "largest seed": {"dropout": 0.5, "seed": 2**64 - 1, "offset": 2**64 - 1},
    "chunks of one": {"chunk": 1},
    "huge chunk": {"chunk": 2**40, "q_position": 2**28, "k_position": 2**28},
}


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("case", EXTREME_OPTIONS)
def test_extreme_option_values(target, case, queries):
    tensors = problem(queries, 200)
    target.check(*tensors[: 3 if queries == 2 else 4], **EXTREME_OPTIONS[case])


FLT_MAX, FLT_MIN = torch.finfo(F32).max, torch.finfo(F32).tiny


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize(
    ("softcap", "scale", "size"),
    [
        *[(cap, 0.125, 1) for cap in (1e36, 1e38, FLT_MAX, FLT_MIN)],
        (FLT_MAX, 1e-4, 32),
        (1e30, 1e-21, 1e10),  # scale / softcap is under fp32's range
        (1e-30, 1e30, 1),  # and over it
        (2e38, 1e35, 1),  # the cap bends these scores
        (None, 1e-38, 2e18),
        (30.0, 1e-38, 2e18),
    ],
)
def test_caps_and_scales_at_the_ends_of_fp32(target, softcap, scale, size, queries):
    q, k, v, d_out = problem(queries, 200)
    q[0, 0] = 0
    tensors = (q * size, k * size, v, d_out)
    target.check(*tensors[: 3 if queries == 2 else 4], softcap=softcap, scale=scale)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_tiny_and_huge_values_and_gradients(target, size):
    q, k, v, d_out = problem(70, 200)
    target.check(q, k, v * size, d_out / size)
    target.check(q * size, k / size, v, d_out)


@pytest.mark.parametrize("name", ["bias", "sinks", "alibi_slopes"])
def test_a_nan_option_is_not_hidden(target, name):
    assert target.run(*problem(70, 200)[:3], **{name: torch.tensor([NAN])}).out.isnan().all()


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("softcap", [None, 20.0])
def test_overflow_in_d_out_reaches_the_gradients(target, softcap, value):
    """Loss scaling relies on this."""
    q, k, v, d_out = problem(70, 200, dtype=F16)
    d_out[0, 33, 0, 5] = value
    r = target.run(q, k, v, d_out, softcap=softcap)
    assert not any(x.isfinite().all() for x in (r.d_q, r.d_k, r.d_v))
    assert r.d_q[0, :33].isfinite().all() and r.d_q[0, 34:].isfinite().all()


@pytest.mark.parametrize("keys", [8, 300])
def test_a_real_nan_stays_in_its_row(target, keys):
    q, k, v, _ = problem(8, keys)
    clean = target.run(q, k, v, invariant=True)
    q[0, 3, 0, 5] = NAN
    others = torch.arange(8) != 3
    for r in (target.run(q, k, v), target.run(q, k, v, invariant=True)):
        assert r.out[0, 3].isnan().all() and r.lse[0, 3].isnan().all()
        assert_close(r.out[0, others], clean.out[0, others])
    assert_same_bits(r.out[0, others], clean.out[0, others])


def test_a_nan_key_reaches_only_the_rows_that_see_it(target):
    q, k, v, _ = problem(200, 200)
    clean = target.run(q, k, v, causal=True)
    k[0, 150, 0, 9] = NAN
    r = target.run(q, k, v, causal=True)
    assert r.out[0, 150:].isnan().all()
    assert_close(r.out[0, :150], clean.out[0, :150])


@pytest.mark.parametrize("splits", [None, 1])
def test_large_sums(target, splits):
    q, k, v = constant(0, 1, dtype=F16), normal(4096, dtype=F16), constant(1000, 4096, dtype=F16)
    assert (target.run(q, k, v, splits=splits).out == 1000).all()


@pytest.mark.parametrize("queries", [1, 130])
def test_fp8_over_a_long_context(target, queries):
    keys = 8192 if target.emulated else 131072
    q, k, v = (constant(*x, dtype=E4M3) for x in ((0, queries), (1, keys), (1, keys)))
    assert (target.run(q, k, v, splits=1).out == 1).all()


def test_backward_uses_an_fp32_output_under_an_offset_in_v(target):
    q, k, v, d_out = problem(256, 256)
    v += 64
    exact = target.exact(q, k, v, d_out).d_q
    assert relative_rms(target.run(q, k, v, d_out, out_dtype=F32).d_q, exact) < 0.03
    # With a bf16 output, its rounding enters every dQ. docs/guarantees.md gives both figures.
    assert relative_rms(target.run(q, k, v, d_out).d_q, exact) < 0.13 * 1.3


def test_merging_an_empty_result_changes_nothing(target):
    r = target.run(*problem(5, 9, heads=2)[:3])
    real = r.out.to(target.device), r.lse.to(target.device)
    empty = torch.zeros_like(real[0]), torch.full_like(real[1], -INF)
    for parts, expected in [((empty, empty), empty), ((empty, real), real), ((real, empty), real)]:
        out, lse = rapt.merge(*map(list, zip(*parts, strict=True)))
        assert torch.equal(out, expected[0]) and torch.equal(lse, expected[1])


@pytest.mark.parametrize("queries", [1, 70])
def test_more_splits_than_keys(target, queries):
    target.check(*problem(queries, 3)[:3], splits=8, causal=True)


def test_gradient_of_lse_alone(target):
    q, k, v, d_out = problem(70, 90)
    r = target.check(q, k, v, 0 * d_out, torch.ones(1, 70, 1))
    probs = (q[0, :, 0].double() @ k[0, :, 0].double().T / 8).softmax(-1)
    assert_close(r.d_q[0, :, 0], probs @ k[0, :, 0].double() / 8)
    assert not r.d_v.any()


def test_gradient_of_the_bias_alone(target):
    r = target.check(*problem(70, 90), bias=torch.randn(70, 90).to(BF16), gradients=["d_bias"])
    assert r.d_bias.any()


@pytest.mark.parametrize(("align", "expected"), [("top_left", 0), ("bottom_right", 1.5)])
def test_causal_alignment(target, align, expected):
    v = constant(1, 4) * torch.arange(4.0).to(BF16)[:, None, None]
    r = target.check(constant(0, 1), normal(4), v, constant(1, 1), causal=True, align=align)
    assert (r.out == expected).all()


@pytest.mark.parametrize(
    "window", [(2, 2**31 - 1), (2, 3), (0, 0), (2**63 - 1, 0), (-1, 4), (5, -2), (-3, 1)], ids=str
)
@pytest.mark.parametrize(("queries", "keys"), [(8, 2), (2, 8)])
def test_window_edges(target, queries, keys, window):
    v = torch.eye(keys, 64, dtype=BF16)[None, :, None]
    r = target.check(constant(0, queries), normal(keys), v, normal(queries), window=window)
    seen = [
        [-window[0] <= j - (i + keys - queries) <= window[1] for j in range(keys)]
        for i in range(queries)
    ]
    assert (r.out[0, :, 0, :keys] != 0).tolist() == seen
