"""The padding helpers and the rotary embedding."""

import pytest
import torch

from rapt.compat import padding
from rapt.compat.rotary import RotaryEmbedding, apply_rotary, apply_rotary_emb


@pytest.fixture
def states():
    return torch.arange(1.0, 17.0).view(2, 4, 2).requires_grad_()


def test_unpad_then_pad_keeps_the_real_tokens(states):
    mask = torch.tensor([[0, 1, 0, 1], [1, 1, 1, 0]])
    rows, indices, offsets, longest, used = padding.unpad_input(states, mask)
    assert (indices.tolist(), offsets.tolist()) == ([1, 3, 4, 5, 6], [0, 2, 5])
    assert (indices.dtype, offsets.dtype, used.dtype) == (torch.int64, torch.int32, torch.int32)
    assert type(longest) is int and longest == 3 and used.tolist() == [2, 3]
    padded = padding.pad_input(rows, indices, 2, 4)
    assert torch.equal(padded, states * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), states)[0][..., 0], mask.float())


def test_unused_tokens_are_kept_but_not_counted(states):
    mask, unused = torch.tensor([[[1, 1, 0, 0], [1, 0, 0, 0]], [[0, 0, 1, 0], [0, 0, 0, 0]]]).bool()
    _, indices, offsets, longest, used = padding.unpad_input(states, mask, unused)
    assert (indices.tolist(), offsets.tolist()) == ([0, 1, 2, 4], [0, 3, 4])
    assert (longest, used.tolist()) == (3, [2, 1])


def test_concatenated_sequences(states):
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    rows, indices, offsets, longest = padding.unpad_input_for_concatenated_sequences(
        states, lengths
    )
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    assert torch.equal(rows, states.flatten(0, 1)[indices])


def test_the_residual_gather_adds_both_gradients(states):
    picked, whole = padding.index_first_axis_residual(states, torch.tensor([1]))
    (gradient,) = torch.autograd.grad(picked.sum() + whole.sum(), states)
    assert gradient[:, 0, 0].tolist() == [1, 2]


def test_a_mask_of_another_shape_is_refused(states):
    with pytest.raises(ValueError, match=r"mask must be \(batch, tokens\) = \(2, 4\)"):
        padding.unpad_input(states, torch.ones(2, 3))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_rotary_is_a_complex_product(interleaved, packed):
    torch.manual_seed(0)
    x, angles, first_rows = torch.randn(2, 3, 2, 10), torch.randn(9, 4), torch.tensor([5, 1])
    real, imaginary = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(4), slice(4, 8))
    turns = torch.exp(1j * torch.stack([angles[5:8], angles[1:4]]))[:, :, None]
    product = torch.complex(x[..., real], x[..., imaginary]) * turns
    expected = x.clone()
    expected[..., real], expected[..., imaginary] = product.real, product.imag

    given = x.flatten(0, 1) if packed else x
    offsets = torch.tensor([0, 3, 6], dtype=torch.int32) if packed else None
    for inplace in (False, True):
        out = apply_rotary_emb(
            given, angles.cos(), angles.sin(), interleaved, inplace, first_rows, offsets, 3
        )
        torch.testing.assert_close(out.view_as(x), expected)
        assert (out is given) == inplace


def test_rotary_tables_wider_than_the_head_are_refused():
    with pytest.raises(ValueError, match="at most 4"):
        apply_rotary_emb(torch.zeros(1, 2, 1, 8), torch.zeros(2, 5), torch.zeros(2, 5))


def test_the_conjugate_rotation_undoes_it():
    x, angles = torch.randn(2, 3, 2, 8), torch.randn(9, 4)
    turned = apply_rotary(x, angles.cos(), angles.sin(), 2, None, None, True)
    torch.testing.assert_close(
        turned, apply_rotary_emb(x, angles.cos(), angles.sin(), True, False, 2)
    )
    back = apply_rotary(turned, angles.cos(), angles.sin(), 2, interleaved=True, conjugate=True)
    torch.testing.assert_close(back, x)


@pytest.mark.parametrize("scale_base", [None, 8.0])
@pytest.mark.parametrize("layout", ["stacked", "joined", "apart"])
def test_the_rotary_module(layout, scale_base):
    q, k, v = (torch.randn(2, 5, 2, 8, requires_grad=True) for _ in range(3))
    positions, pairs = torch.arange(3, 8)[:, None, None], torch.arange(4) / 4
    turns = torch.exp(1j * positions / 100**pairs)
    decay = ((pairs + 0.4) / 1.4) ** ((positions - 4) / scale_base) if scale_base else 1
    products = (
        torch.complex(*x.chunk(2, -1)) * turns * by for x, by in ((q, decay), (k, 1 / decay))
    )
    expected = torch.stack([*(torch.cat([z.real, z.imag], -1) for z in products), v], 2)

    module = RotaryEmbedding(8, 100, scale_base=scale_base)
    if layout == "stacked":
        got = module(torch.stack([q, k, v], 2), seqlen_offset=3)
    elif layout == "joined":
        got = module(torch.cat([q, k, v], 2), None, torch.tensor([3, 3]), num_heads_q=2)
    else:
        turned_q, kv = module(q, torch.stack([k, v], 2), 3, 8)
        got = torch.cat([turned_q[:, :, None], kv], 2)
    torch.testing.assert_close(got.view_as(expected), expected)
    ours, true = (torch.autograd.grad(x.pow(3).sum(), (q, k, v)) for x in (got, expected))
    torch.testing.assert_close(ours, true, atol=1e-4, rtol=1e-4)


def test_the_rotary_module_works_in_place_without_autograd():
    qkv = torch.ones(1, 3, 3, 1, 8)
    assert RotaryEmbedding(8)(qkv) is qkv
    assert (qkv[:, 1:, :2] != 1).all() and (qkv[:, :, 2] == 1).all()
