"""draft_mask: a mask over each sequence's own last keys."""

import pytest
import torch

import oracle
import rapt
from caches import (
    check,
    dense_cache,
    device_or_emulator,  # noqa: F401
    indices,
    normal,
    offsets_of,
    paged,
)

HEADS, KV_HEADS, DIM = 8, 2, 64


def binary_tree(nodes, device):
    """Row i is true on node i and its ancestors."""
    mask = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        mask[node] |= mask[(node - 1) // 2]
    return mask.to(device)


def caches(lengths, device):
    return [dense_cache(lengths, max(lengths), KV_HEADS, DIM, device) for _ in "kv"]


@pytest.mark.parametrize("nodes", [1, 7, 32, 150])
def test_each_node_sees_the_prefix_and_its_ancestors(device, nodes):
    lengths, tree = [nodes + 250, nodes], binary_tree(nodes, device)
    q, (k, v) = normal(2, nodes, HEADS, DIM, device=device), caches(lengths, device)
    *pools, table = paged(k, v, 16, lengths)
    out = check(
        q, *pools, page_table=table, k_lengths=indices(lengths, device), draft_mask=tree
    ).out
    for b, length in enumerate(lengths):
        whole = torch.cat((tree.new_ones(nodes, length - nodes), tree), 1)
        own = (x[b : b + 1, :length] for x in (k, v))
        oracle.Reference(q[b : b + 1], *own, mask=whole).check(out=out[b : b + 1])


@pytest.mark.parametrize("hint", [None, 16])
def test_trees_packed_beside_decoding_and_a_prompt(device, hint):
    """The prompt is wider than the mask, and its rows are all true."""
    queries, lengths, width = [7, 1, 0, 90, 20], [300, 41, 9, 90, 140], 20
    mask = torch.ones(sum(queries), width, dtype=torch.bool, device=device)
    mask[:7, :7], mask[-20:] = binary_tree(7, device), binary_tree(20, device)
    q, (k, v) = normal(sum(queries), HEADS, DIM, device=device), caches(lengths, device)
    options = {"q_offsets": offsets_of(queries, device), "k_lengths": indices(lengths, device)}
    options |= {"causal": True, "max_q_length": hint}
    out = check(q, k, v, draft_mask=mask, **options).out
    prompt = oracle.Reference(q[None, 8:98], k[3:4, :90], v[3:4, :90], causal=True)
    prompt.check(out=out[None, 8:98])


@pytest.mark.parametrize("nodes", [5, 40])
def test_appended_drafts_are_the_last_keys(device, nodes):
    k, v = (dense_cache([100, 3], 150, KV_HEADS, DIM, device) for _ in "kv")
    q, k_new, v_new = (normal(2, nodes, n, DIM, device=device) for n in (HEADS, KV_HEADS, KV_HEADS))
    mask = torch.rand(2, nodes, nodes, device=device) < 0.5
    check(q, k, v, k_new=k_new, v_new=v_new, k_lengths=indices([100, 3], device), draft_mask=mask)


def test_more_drafts_than_keys_and_a_row_that_sees_nothing(device):
    q, (k, v) = normal(1, 40, HEADS, DIM, device=device), caches([25], device)
    mask = torch.rand(40, 40, device=device) < 0.5
    mask[33] = False
    result = check(q, k, v, draft_mask=mask)
    assert not result.out[0, 33].any() and (result.lse[0, 33] == -torch.inf).all()


def test_hopper_keeps_its_heads_packed(hopper_device):
    device = hopper_device
    q, (k, v) = normal(16, 32, HEADS, DIM, device=device), caches([64] * 16, device)
    options = {"draft_mask": binary_tree(32, device), "causal": True}
    assert "hopper_forward" in rapt.plan_forward(q, k, v, **options).kernels[0]
    check(q, k, v, kernels="family=hopper,pack_shift=2", **options)


@pytest.fixture
def hopper_device(device):
    try:
        x = normal(1, 64, 1, DIM, device=device)
        rapt.plan_forward(x, x, x, kernels="family=hopper")
    except (rapt.UnsupportedError, ValueError):
        pytest.skip("this is no Hopper card")
    return device


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.ones(4, 3, dtype=torch.bool), ValueError, "width is 3, but .* has 4 queries"),
        (torch.ones(3, 4, dtype=torch.bool), ValueError, "draft_mask"),
        (torch.ones(4, dtype=torch.bool), ValueError, r"draft_mask.*\(queries, drafts\)"),
        (torch.ones(1, HEADS, 4, 4, dtype=torch.bool), ValueError, "draft_mask"),
        (torch.ones(4, 4), (TypeError, ValueError), "draft_mask"),
    ],
)
def test_a_misshapen_mask_is_refused(mask, error, message):
    x = normal(1, 4, HEADS, DIM, device="cpu")
    with pytest.raises(error, match=message):
        rapt.attention(x, x, x, draft_mask=mask)


def test_backward_refuses_it():
    x = normal(1, 4, HEADS, DIM, device="cpu").requires_grad_()
    out = rapt.attention(x, x, x, draft_mask=binary_tree(4, "cpu"))
    with pytest.raises(rapt.UnsupportedError, match="draft_mask"):
        out.sum().backward()
