"""Several batch axes: the results of the flattened call, with no bias repeated along an axis."""

import pytest
import torch

import rapt
from api_inputs import assert_near, assert_same_function, normal, with_gradients

HEADS, QUERIES, KEYS = 2, 5, 8
# The batch, then the batch and head axes of the bias and of the mask, and the mask's queries.
CASES = {
    "triangle": ((2, 8), (2, 1, HEADS), (2, 8, 1), 1),
    "triangles": ((9, 3), (9, 1, HEADS), (9, 3, 1), 1),
    "windows": ((3, 4), (4, HEADS), (3, 1, 1), 1),
    "many windows": ((3, 9), (1, 9, 1), (3, 1, 1), QUERIES),
    "shared": ((2, 3), (HEADS,), (2, 3, 1), QUERIES),
    "three axes": ((2, 3, 2), (2, 1, 2, HEADS), (1, 3, 1, 1), 1),
}


@pytest.fixture
def biases(monkeypatch):
    """How many elements each bias that the extension is given has."""
    sizes, run = [], rapt._native.run

    def noted(backward, q, k, v, buffers, options):
        sizes.extend([] if backward else [options["bias"].numel()])
        return run(backward, q, k, v, buffers, options)

    monkeypatch.setattr(rapt._native, "run", noted)
    return sizes


def inputs(device, case):
    batch, bias, mask, rows = CASES[case]
    q = normal(device, *batch, QUERIES, HEADS, 32)
    k, v = normal(device, 2, *batch, KEYS, 1, 32)
    return (q, k, v, normal(device, *bias, QUERIES, KEYS)), normal(device, *mask, rows, KEYS) > -1


def flattened(q, k, v, bias, mask, **options):
    scores = (*q.shape[:-3], HEADS, QUERIES, KEYS)
    q, k, v, bias, mask = (
        x.flatten(0, -4) for x in (q, k, v, bias.expand(scores), mask.expand(scores))
    )
    out, lse = rapt.attention(q, k, v, bias=bias, mask=mask, return_lse=True, **options)
    return (out + lse[..., None].clamp(min=-9).to(out.dtype)).unflatten(0, scores[:-3])


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_bias_and_a_mask_broadcast_over_either_axis(device, case, heads_first, biases):
    tensors, mask = inputs(device, case)

    def attend(q, k, v, bias):
        rows = [x.transpose(-2, -3) if heads_first else x for x in (q, k, v)]
        options = {"bias": bias, "mask": mask, "heads_first": heads_first, "causal": True}
        out, lse = rapt.attention(*rows, return_lse=True, **options)
        out = out + lse[..., None].clamp(min=-9).to(out.dtype)
        return out.transpose(-2, -3) if heads_first else out

    got = with_gradients(attend, *tensors)
    assert sum(biases) <= tensors[3].numel() * HEADS // tensors[3].shape[-3]
    wide = [x.float() for x in tensors]
    wanted = with_gradients(lambda *x: flattened(*x, mask, causal=True), *wide)
    for a, b in zip(got, wanted, strict=True):
        assert_near(a / b.abs().max(), b.to(a.dtype) / b.abs().max())


def test_sdpa_takes_an_expanded_bias_as_shared(biases):
    (q, k, v, bias), _ = inputs("cpu", "triangle")

    def attend(function, q, k, v, bias):
        rows = [x.transpose(-2, -3) for x in (q, k, v)]
        return function(*rows, bias.expand(2, 8, -1, -1, -1), enable_gqa=True)

    ours, theirs = (
        rapt.scaled_dot_product_attention,
        torch.nn.functional.scaled_dot_product_attention,
    )
    assert_same_function(lambda *x: attend(ours, *x), lambda *x: attend(theirs, *x), q, k, v, bias)
    assert sum(biases) == bias.numel()


@pytest.mark.parametrize("case", ["triangle", "many windows"])
def test_numpy_and_the_compiler_take_them_too(case):
    (q, k, v, bias), mask = inputs("cpu", case)
    wanted = rapt.attention(q, k, v, bias=bias, mask=mask)
    out = rapt.attention(q.numpy(), k.numpy(), v.numpy(), bias=bias.numpy(), mask=mask.numpy())
    assert_near(torch.from_numpy(out), wanted)
    compiled = torch.compile(rapt.attention, backend="eager", fullgraph=True, dynamic=False)
    assert_near(compiled(q, k, v, bias=bias, mask=mask), wanted)


def test_lengths_sinks_and_dropout_follow_their_sequences():
    (q, k, v, bias), _ = inputs("cpu", "triangles")
    lengths, sinks = torch.randint(KEYS, (9, 3)), torch.randn(HEADS)
    options = {"sinks": sinks, "dropout": 0.3, "seed": 1}
    out = rapt.attention(q, k, v, bias=bias, k_lengths=lengths, **options)
    q, k, v, bias = (x.flatten(0, 1) for x in (q, k, v, bias.expand(9, 3, -1, -1, -1)))
    wanted = rapt.attention(q, k, v, bias=bias, k_lengths=lengths.flatten(), **options)
    assert_near(out.flatten(0, 1), wanted)


def test_what_needs_one_batch_axis_is_named():
    (q, k, v, bias), _ = inputs("cpu", "triangle")
    with pytest.raises(ValueError, match="return_probs can have only one"):
        rapt.attention(q, k, v, return_probs=True)
    with pytest.raises(ValueError, match="a function of b"):
        rapt.attention(q, k, v, score_mod="score + b")
    with pytest.raises(ValueError, match=r"bias has shape \(3, 1, 2, 5, 8\), but q's batch"):
        rapt.attention(q, k, v, bias=bias[:1].expand(3, -1, -1, -1, -1))
