"""A memo changes no result, spares later calls the search for tiles, and notices every change."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import rapt
from samples import int32
from targets import CHOSEN, EMULATING, TARGETS

TOKENS, HEADS = 256, 2
DOCUMENTS = "t[q_idx] == t[kv_idx] && q_idx - kv_idx < width"
# These families share the code that makes a tile map, so the emulator needs only one.
MAPPING = [t for t in CHOSEN if t.family == "hopper" or t.name == "portable"]


@pytest.fixture(
    params=[
        pytest.param(t, id=t.name, marks=[pytest.mark.gpu] * (t.device == "cuda")) for t in MAPPING
    ]
)
def card(request):
    with request.param.active():
        yield request.param


def inputs(card):
    return list(torch.randn(3, 1, TOKENS, HEADS, 64).bfloat16().to(card.device))


def documents(card):
    """Two of them, and room for positions that have been moved."""
    return (torch.arange(2 * TOKENS, device=card.device) >= 128).int()


def masks(card, kind):
    t = documents(card)
    same = t[:TOKENS, None] == t[:TOKENS]
    return {
        "mask": {"mask": same},
        "block_mask": {"block_mask": same[::64, ::64].clone(), "block_size": 64},
        "mask_mod": {"mask_mod": DOCUMENTS, "captured": {"t": t, "width": 999}},
    }[kind] | {"kernels": card.kernels}


def tensor_of(options):
    return options["captured"]["t"] if "captured" in options else next(iter(options.values()))


def with_gradients(q, k, v, **options):
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = rapt.attention(*leaves, deterministic=True, **options)
    return out, *torch.autograd.grad(out, leaves, q)


@pytest.mark.parametrize("kind", ["mask", "block_mask", "mask_mod"])
def test_the_masks_are_asked_once_until_they_are_written(card, kind):
    qkv, options, memo = inputs(card), masks(card, kind), rapt.MaskMemo()
    plain = with_gradients(*qkv, **options)
    assert all(map(torch.equal, plain, with_gradients(*qkv, mask_memo=memo, **options)))

    # A write that is not counted shows that neither pass looks for the hidden tiles again.
    tensor_of(options).data.fill_(1)
    buffer, known = memo._kept.buffer, memo._kept.buffer.clone()
    stale = with_gradients(*qkv, mask_memo=memo, **options)
    assert memo._kept.buffer is buffer and torch.equal(buffer, known)

    torch.autograd.graph.increment_version(tensor_of(options))
    out = rapt.attention(*qkv, mask_memo=memo, **options)
    assert torch.equal(out, rapt.attention(*qkv, **options)) and not torch.equal(out, stale[0])


def test_each_change_is_noticed(card):
    qkv, options = inputs(card), masks(card, "mask_mod")
    t = options["captured"]["t"]
    starts, positions = int32(0).to(card.device), int32(0).to(card.device)
    options |= {"k_starts": starts, "q_positions": positions}
    shorter = [qkv[0][:, :128], *qkv[1:]]
    memo, previous = rapt.MaskMemo(), torch.empty(0, device=card.device)

    def check(tensors=qkv, **changes):
        nonlocal previous
        options.update(changes)
        out = rapt.attention(*tensors, mask_memo=memo, **options)
        assert torch.equal(out, rapt.attention(*tensors, **options))
        assert not torch.equal(out, previous)
        previous = out

    check()
    check(captured={"t": t, "width": 5})
    check(captured={"t": t[64:], "width": 999})
    check(captured={"t": t, "width": 999})
    check(q_position=128)
    check(k_position=128)
    check(q_position=0, k_position=0)
    positions += 128
    check()
    starts += 64
    check(q_positions=positions * 0)
    check(shorter, k_starts=starts * 0)
    check(shorter, align="top_left")
    t.data = 1 - t.roll(-64)
    check(shorter)


def test_views_and_the_tensors_of_score_mod_may_differ_by_layer(card):
    qkv, options, memo = inputs(card), masks(card, "mask"), rapt.MaskMemo()
    mask, kept = options.pop("mask"), []
    for _ in range(2):
        gains = {"gain": torch.rand(HEADS, device=card.device)}
        layer = {"mask": mask[None], "score_mod": "score * gain[h]", "captured": gains}
        rapt.attention(*qkv, mask_memo=memo, **layer, **options)
        kept.append(memo._kept.buffer)
    assert kept[0] is kept[1] and kept[0].shape == (16,) and kept[0].all()
    assert copy.deepcopy(memo)._kept is None


def test_an_inference_tensor_is_not_trusted(card):
    qkv, memo = inputs(card), rapt.MaskMemo()
    with torch.inference_mode():
        options = masks(card, "mask")
        rapt.attention(*qkv, mask_memo=memo, **options)
        options["mask"].fill_(True)
        out = rapt.attention(*qkv, mask_memo=memo, **options)
        assert torch.equal(out, rapt.attention(*qkv, **options))


class Lent(rapt.MaskMemo):
    """Hands the library a buffer as a C program would."""

    def __init__(self, buffer):
        self._buffer_for = lambda *arguments: buffer


def test_a_small_buffer_is_refused_with_the_size_that_is_needed(card):
    buffer = torch.zeros(15, dtype=torch.uint8, device=card.device)
    with pytest.raises(ValueError, match="size is 15, but these masks need 16 bytes"):
        rapt.attention(*inputs(card), mask_memo=Lent(buffer), **masks(card, "mask"))
    assert not buffer.any()


def test_a_map_of_more_entries_than_the_grid_takes_at_once(card):
    heads, keys = 2, 64 * (160 if EMULATING else 20_000)
    q = torch.randn(1, 64, heads, 64).bfloat16().to(card.device)
    k, v = torch.randn(2, 1, keys, 1, 64, device=card.device).bfloat16()
    mask = torch.zeros(heads, 1, keys, dtype=torch.bool, device=card.device)
    mask[0, :, 70], mask[1, :, -1] = True, True
    memo = rapt.MaskMemo()
    for _ in range(2):
        out = rapt.attention(q, k, v, mask=mask, mask_memo=memo, kernels=card.kernels)
        assert torch.equal(out, v[:, [70, -1], 0][:, None].expand_as(out))
        assert memo._kept.buffer.all()
        memo._kept.buffer[-1] = 0


@pytest.mark.parametrize(
    "name", ["emulated" if EMULATING else pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_flex_attention_keeps_a_memo_for_each_block_mask(name):
    from rapt.torch import _flex

    card = TARGETS[name]
    q, k, v = (x.transpose(1, 2) for x in inputs(card))
    t = documents(card)
    keeps = lambda b, h, i, j: t[i] == t[j]  # noqa: E731
    mask = create_block_mask(keeps, None, None, TOKENS, TOKENS, card.device, BLOCK_SIZE=TOKENS)
    with card.active():
        first = rapt.flex_attention(q, k, v, block_mask=mask)
        buffer = _flex._memos[mask]._kept.buffer
        assert torch.equal(first, rapt.flex_attention(q, k, v, block_mask=mask))
        assert _flex._memos[mask]._kept.buffer is buffer
        t.zero_()
        out = rapt.flex_attention(q, k, v, block_mask=mask)
        torch.testing.assert_close(out, rapt.flex_attention(q, k, v), atol=1e-2, rtol=0)


def test_a_cuda_graph_keeps_nothing(gpu):
    card = TARGETS["gpu"]
    qkv, options, memo = inputs(card), masks(card, "mask"), rapt.MaskMemo()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        rapt.attention(*qkv, mask_memo=memo, **options)
    with torch.cuda.graph(graph, stream=stream):
        out = rapt.attention(*qkv, mask_memo=memo, **options)
    options["mask"].fill_(True)
    graph.replay()
    assert torch.equal(out, rapt.attention(*qkv, **options))


def test_calls_that_keep_nothing_take_a_memo():
    q, memo = torch.randn(1, 8, 2, 16), rapt.MaskMemo()
    mask = torch.ones(8, 8, dtype=torch.bool).tril()
    expected = rapt.attention(q, q, q, mask=mask)
    by_mask = lambda x: rapt.attention(x, x, x, mask=mask, mask_memo=memo)  # noqa: E731
    keeps = lambda b, h, i, j: j <= i  # noqa: E731
    by_function = lambda x: rapt.attention(x, x, x, mask_mod=keeps, mask_memo=memo)  # noqa: E731
    for call in (by_mask, by_function):
        torch.testing.assert_close(call(q), expected)
        torch.testing.assert_close(
            torch.compile(call, backend="eager", fullgraph=True)(q), expected
        )
    torch.testing.assert_close(torch.vmap(by_mask)(q[None])[0], expected)
    gradient = torch.func.grad(lambda x: by_mask(x).sum())(q)
    torch.testing.assert_close(
        gradient, torch.autograd.grad(by_mask(q.requires_grad_()).sum(), q)[0]
    )
    x = q.detach().numpy()
    out = rapt.attention(x, x, x, mask=mask.numpy(), mask_memo=memo)
    np.testing.assert_array_equal(out, expected)
    assert memo._kept is None


def test_misuse_is_named():
    q = torch.randn(1, 8, 2, 16)
    with pytest.raises(ValueError, match="mask_memo is set, which needs mask, block_mask or"):
        rapt.attention(q, q, q, mask_memo=rapt.MaskMemo())
    for x in (q, q.to("meta")):
        with pytest.raises(TypeError, match=r"mask_memo must be a rapt\.MaskMemo, not Tensor"):
            rapt.attention(x, x, x, mask_mod="true", mask_memo=torch.zeros(9))
