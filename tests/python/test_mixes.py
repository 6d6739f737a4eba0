"""Seeded mixes of options agree with the oracle. soak.py runs more of them, and replays one."""

import pytest

import rapt
import soak
from mixes import SUITES, all_pairs, pairs
from targets import SLOW, PredictedRefusal

MIXES = 500


@pytest.mark.parametrize("name", ["training", "aligned", "serving"])
def test_the_mixes_hold_every_pair_of_choices(name):
    suite = SUITES[name]
    seen = set().union(*(pairs(suite.choices(seed)) for seed in range(MIXES)))
    assert seen == all_pairs(suite.compiled | suite.free)


def assert_right(target, suite, seeds):
    """Returns how many mixes were refused, each as its family's list or limits predict."""
    failures, refused = [], 0
    for seed in seeds:
        mix = soak.make(target, suite, seed)
        try:
            soak.check(target, mix, seed)
        except PredictedRefusal:
            refused += 1
        except (AssertionError, RuntimeError, rapt.UnsupportedError) as error:
            flags = f"--suite {suite} " * bool(suite) + f"--seed {seed}"
            failures.append(f"soak.py {target.name} {flags}: {mix}\n    {error}")
    assert not failures, "\n".join([f"{len(failures)} mixes are wrong", *failures[:10]])
    return refused


def sample(target, usual, emulated):
    return emulated if target.emulated and not SLOW else usual


@pytest.mark.parametrize("part", range(4))
def test_training_mixes(target, part):
    seeds = range(part, sample(target, MIXES, 60 if target.family == "brief" else 100), 4)
    refused = assert_right(target, None, seeds)
    # Each family gets a suite that it takes whole, but decoding has no dropout, and the brief
    # kernels have limits that depend on the lengths.
    assert refused <= {"decode": len(seeds), "brief": len(seeds) // 2}.get(target.family, 0)


def test_serving_mixes(target):
    seeds = range(sample(target, MIXES, 60))
    suite = "blackwell-serving" if target.family == "blackwell" else "serving"
    assert assert_right(target, suite, seeds) < len(seeds)


@pytest.mark.parametrize("suite", ["training-wide", "serving-wide"])
def test_wide_mixes(target, suite):
    assert_right(target, suite, range(150 if target.name == "cpu" else 20))


@pytest.mark.parametrize("use", ["training", "serving"])
@pytest.mark.parametrize(("kind", "usual", "emulated"), [("lists", 40, 4), ("latent", 6, 1)])
def test_mixes_with_lists_of_keys(target, use, kind, usual, emulated):
    if target.family not in (None, "portable", "latent"):
        pytest.skip(f"{target.family} takes no lists of keys")
    seeds = range(sample(target, usual, emulated))
    refused = assert_right(target, f"{use}-{kind}", seeds)
    assert not refused or target.family == "latent"


def test_mixes_in_the_tangent_passes(target):
    if target.family not in (None, "portable"):
        pytest.skip(f"{target.family} leaves some or all of them to the portable family")
    assert_right(target, "tangents", range(60 if target.name == "cpu" else sample(target, 12, 2)))


@pytest.mark.parametrize("use", ["training", "serving"])
def test_mixes_with_one_pair_of_functions(target, use):
    seeds = range(sample(target, 40, 16))
    assert assert_right(target, f"{use}-one-function", seeds) < len(seeds)


@pytest.mark.parametrize("use", ["training", "serving"])
def test_mixes_with_drawn_functions(target, use):
    if target.emulated and not SLOW:
        pytest.skip("compiles for each function, which is slow here; run with RAPT_SLOW=1")
    assert_right(target, f"{use}-functions", range(300 if target.name == "cpu" else 12))
