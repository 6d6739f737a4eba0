"""fp8 weights have little range, but many faint keys behind a strong one must keep their share."""

import pytest
import torch

from samples import E4M3, F32, assert_same_bits

# Which keys are strong, as a function of the length.
PLACES = {
    "newest": lambda keys: [keys - 1],
    "oldest": lambda keys: [0],
    "middle": lambda keys: [keys // 2 + 37],
    "several": lambda keys: [5, keys // 3, keys - 700, keys - 2],
    "run": lambda keys: list(range(keys - 300, keys)),
}


def problem(keys, strong, score, queries=130):
    """Scores are N(0,1) but for the strong keys. V's even columns are 1; the odd ones mark the
    tail, so that dropping it from the denominator too would show."""
    q, k, v = torch.zeros(1, queries, 1, 128), torch.zeros(1, keys, 1, 128), torch.ones(keys, 128)
    q[..., 0] = 1
    k[..., 0].normal_()
    k[0, strong, 0, 0] = score
    v[strong, 1::2] = 0
    return [x.to(E4M3) for x in (q, k, v[None, :, None])]


@pytest.mark.parametrize("score", [8, 10, 12, 14])
@pytest.mark.parametrize("place", PLACES)
def test_a_tail_behind_strong_keys_keeps_its_weight(target, place, score):
    for keys in (4096,) if target.emulated or target.device == "cpu" else (4096, 32768, 131072):
        q, k, v = problem(keys, PLACES[place](keys), score, 17 if target.emulated else 130)
        exact = k[0, :, 0, 0].double().softmax(0) @ v[0, :, 0].double()
        r = target.run(q, k, v, scale=1.0, splits=1, out_dtype=F32)
        assert (r.out - exact).abs().max() < 3e-2
        assert (r.lse - k[0, :, 0, 0].double().logsumexp(0)).abs().max() < 1e-3


def test_the_largest_score_outlasts_a_faint_tail(target):
    q, k, v = problem(2048, [2047], 12)
    assert target.run(q, k, v, scale=1.0, extras=("max_logit",)).max_logit == 12


def test_following_a_tail_changes_no_other_row(target):
    q, k, v = problem(2304, [1500, 2200], 12, queries=32)
    q = (q.float() * torch.linspace(0, 1.5, 32)[:, None, None]).to(E4M3)
    options = {"scale": 1.0, "invariant": True, "out_dtype": F32}
    together = target.run(q, k, v, **options).out
    for row in (0, 3, 20):
        alone = target.run(q[:, row : row + 1], k, v, **options).out
        assert_same_bits(alone, together[:, row : row + 1])
