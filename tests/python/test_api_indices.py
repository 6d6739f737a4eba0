"""On the CPU a bad index is refused by name before anything is written, and PyTorch is told of
every append that was not refused."""

import random

import pytest
import torch

import rapt
from samples import F32, int32, normal


def appending(paged):
    """Two sequences of 5 and 9 tokens, in caches of 12, which each gain 2."""
    shape = {"dim": 8, "dtype": F32}
    q, k_new, v_new = (normal(2, batch=2, **shape) for _ in range(3))
    k, v = (normal(4 if paged else 12, batch=6, **shape) for _ in range(2))
    cos, sin = torch.randn(2, 11, 2)
    return {
        **{"q": q, "k": k, "v": v, "k_new": k_new, "v_new": v_new, "k_lengths": int32(5, 9)},
        **{"rotary_cos": cos, "rotary_sin": sin, "cache_index": int32(0, 1)},
        "page_table": int32([0, 1, -1], [3, 4, 5]) if paged else None,
    }


BAD_VALUES = [
    ({"k_lengths": int32(5, 11)}, r"k_lengths\[1\] is 11 and k_new adds 2, but sequence 1 has"),
    ({"k_lengths": int32(5, -1)}, r"k_lengths\[1\] is -1, but sequence 1 has room for 12"),
    ({"k_starts": int32(0, 13)}, r"k_starts\[1\] is 13, but sequence 1"),
    ({"q_lengths": int32(2, 3)}, r"q_lengths\[1\] is 3, but sequence 1 has room for 2"),
    ({"q_length_sums": int32(0, 2, 1)}, "q_length_sums gives sequence 1 a length of -1"),
    ({"new_lengths": int32(2, 3)}, r"new_lengths\[1\] is 3"),
    ({"k_positions": int32(0, -1)}, r"k_positions\[1\] is -1"),
    ({"q": normal(4, batch=None, dim=8, dtype=F32), "q_offsets": int32(0, 2, 5)}, "tokens 2 to 5"),
    ({"cache_index": int32(0, 2)}, r"cache_index\[1\] is 2, but sequence 1"),
    ({"page_table": int32([0, 1, -1], [3, 4, 6])}, r"page_table\[1\]\[2\] is 6, but sequence 1"),
    ({"page_table": int32([0, 1, -1], [-1, 4, 5])}, r"page_table\[1\]\[0\] is -1"),
    ({"rotary_positions": int32(0, 10)}, r"rotary_positions\[1\] gives sequence 1 the rows 10 to"),
    ({"k_lengths": int32(5, 10)}, r"k_lengths\[1\] gives sequence 1 the rows 10 to 11"),
]


def through_the_operator(**arguments):
    with torch.utils._python_dispatch.BaseTorchDispatchMode():
        return rapt.attention(**arguments)


ROADS = [rapt.attention, rapt.forward, through_the_operator]


@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize(("change", "message"), BAD_VALUES)
def test_a_refused_append_changes_nothing(road, change, message):
    arguments = appending(paged=True) | change
    caches = arguments["k"], arguments["v"]
    before = [x.clone() for x in caches]
    with pytest.raises(ValueError, match=message):
        road(**arguments)
    assert all(map(torch.equal, caches, before))


@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("faulty", [False, True])
def test_pytorch_is_told_of_an_append(road, faulty):
    arguments = appending(paged=False)
    if faulty:
        arguments |= {"k_lengths": int32(5, 11), "faults": int32(0)}
    versions = arguments["k"]._version, arguments["v"]._version
    road(**arguments)
    assert arguments["k"]._version > versions[0] and arguments["v"]._version > versions[1]


@pytest.mark.parametrize(
    "hiding",
    [
        {"window": (4, 0)},
        {"mask": torch.arange(12) >= 4},
        {"block_mask": torch.arange(3) > 0, "block_size": 4},
        {"q_lengths": int32(2, 0)},
    ],
)
def test_a_page_that_no_query_sees_may_be_freed(hiding):
    arguments = appending(paged=True) | hiding
    expected = rapt.attention(**arguments)
    arguments["page_table"][1, 0] = -1
    assert torch.equal(rapt.attention(**arguments), expected)


def test_what_is_refused_is_what_faults_reports():
    rng, refusals = random.Random(0), 0
    for _ in range(600):
        arguments = appending(paged=rng.random() < 0.5) | {"causal": rng.random() < 0.5}
        arguments |= {name: int32(2, 2) for name in ("q_lengths", "new_lengths")}
        arguments |= {name: int32(0, 0) for name in ("k_starts", "k_positions", "rotary_positions")}
        words = [x for x in arguments.values() if getattr(x, "dtype", None) == torch.int32]
        changed = rng.choice(words).view(-1)
        changed[rng.randrange(len(changed))] = rng.choice([*range(-1, 14), 2**31 - 1, -(2**31)])
        faults = int32(0)
        rapt.attention(**arguments, faults=faults)
        try:
            rapt.attention(**arguments)
        except ValueError:
            refusals += 1
            assert faults.item(), arguments
        else:
            assert not faults.item(), arguments
    assert 100 < refusals < 500


@pytest.mark.parametrize("run", [rapt.attention, through_the_operator])
def test_int64_indices_mean_the_same_and_never_wrap(run):
    def widened(x):
        return x.long() if x.dtype == torch.int32 else x

    arguments = appending(paged=True)
    wide = {name: widened(x) for name, x in arguments.items()}
    assert torch.equal(run(**wide), run(**arguments))
    with pytest.raises(ValueError, match=r"k_lengths\[1\] is 2147483647"):
        run(**wide | {"k_lengths": torch.tensor([5, 2**32 + 9])})


def test_int64_offsets_train_and_serve_numpy():
    x, offsets = torch.randn(9, 2, 8, requires_grad=True), torch.tensor([0, 4, 9])
    outs = [rapt.attention(x, x, x, q_offsets=o, k_offsets=o) for o in (offsets, offsets.int())]
    assert torch.equal(*(torch.autograd.grad(out.square().sum(), x)[0] for out in outs))
    arrays = {"q_offsets": offsets.numpy(), "k_offsets": offsets.numpy()}
    out = rapt.attention(*[x.detach().numpy()] * 3, **arrays)
    torch.testing.assert_close(torch.from_numpy(out), outs[1].detach())
