"""Each query attends to the keys in its list, with every other option on top."""

import numpy as np
import pytest
import torch

import oracle
import rapt
from guarded import Call
from samples import F32, NAN, assert_close, assert_same_bits, int32, normal, problem


def lists(q, heads, width, entries):
    """In no order, with repeats and gaps."""
    return torch.randint(-1, entries, (*q.shape[:-2], heads, width), dtype=torch.int32)


@pytest.mark.parametrize("block", [None, 5, 64])
@pytest.mark.parametrize("list_heads", [1, 2])
def test_lists_of_keys_and_of_blocks(target, block, list_heads):
    q, k, v, d_out = problem(5, 150, batch=2, heads=6, kv_heads=2)
    chosen = lists(q, list_heads, 3 if block == 64 else 70, -(-150 // (block or 1)))
    target.check(q, k, v, d_out, key_indices=chosen, key_block=block, causal=True)


@pytest.mark.parametrize(("heads", "dim", "queries"), [(64, 576, 2), (20, 512, 3)])
def test_one_latent_head(target, heads, dim, queries):
    q, k, _, d_out = problem(queries, 70, heads=heads, kv_heads=1, dim=dim, dim_v=512)
    options = {"key_indices": lists(q, 1, 128, 70), "sinks": torch.randn(heads)}
    target.check(q, k, k[..., :512], d_out, causal=True, **options)


def test_a_paged_latent_cache(target):
    q, cache = normal(2, batch=2, heads=8, dim=576), normal(64, batch=4, dim=576)
    lengths = int32(100, 9)
    chosen = lists(q, 1, 100, 100)
    chosen[chosen >= lengths[:, None, None, None]] = -1
    options = {"page_table": torch.randperm(4).int().view(2, 2), "k_lengths": lengths}
    target.check(q, cache, cache[..., :512], key_indices=chosen, causal=True, **options)
    split = {"qv": q[..., :512], **options}
    target.check(q[..., 512:], cache[..., 512:], cache[..., :512], key_indices=chosen, **split)


def test_entries_count_from_the_sequences_own_first_key(target):
    q, k, v, _ = problem(3, 30, batch=None, heads=2, kv_heads=1)
    packing = {"q_offsets": int32(0, 1, 3), "k_offsets": int32(0, 10, 30), "k_starts": int32(2, 4)}
    out = target.run(q, k, v, key_indices=int32(7, 0, 15).view(3, 1, 1), **packing).out
    assert torch.equal(out, v[[9, 14, 29]].expand(3, 2, -1))


def test_a_repeated_entry_counts_each_time(target):
    q, k, v, d_out = problem(1, 4)
    got = target.run(0 * q, k, v, d_out, key_indices=int32(2, 0, -1, 2, 2).view(1, 1, 1, 5))
    assert_close(got.out, (v[:, :1].double() + 3 * v[:, 2:3].double()) / 4)
    assert_close(got.lse, np.log(4))
    assert_close(got.d_v, torch.tensor([0.25, 0, 0.75, 0]).view(1, 4, 1, 1) * d_out)


@pytest.mark.parametrize("width", [0, 3])
def test_a_query_with_no_key_gets_zeros(target, width):
    q, k, v, d_out = problem(2, 9, heads=2)
    got = target.check(q, k, v, d_out, key_indices=torch.full((1, 2, 1, width), -1).int())
    assert not any(x.any() for x in (got.out, got.d_q, got.d_k, got.d_v))
    assert (got.lse == -torch.inf).all()


def test_a_key_that_is_not_listed_or_not_seen_is_never_read(target):
    q, k, v, d_out = problem(2, 80, heads=4, kv_heads=1)
    options = {"key_indices": int32(3, 70, -1, 40).expand(1, 2, 1, 4), "window": (50, None)}
    clean = target.run(q, k, v, d_out, **options)
    for x in (k, v):
        x[:, [n for n in range(80) if n not in (40, 70)]] = NAN
    dirty = target.run(q, k, v, d_out, **options)
    assert_same_bits(dirty.out, clean.out)
    assert_same_bits(dirty.d_q, clean.d_q)
    assert dirty.d_k.isfinite().all() and dirty.d_v.isfinite().all()


@pytest.mark.parametrize("block", [1, 16])
@pytest.mark.parametrize("bad", ["past the length", -2, -(2**31), 2**31 - 1])
def test_a_bad_entry_is_skipped_and_reported(target, block, bad):
    q, k, v, d_out = problem(2, 96, heads=2, kv_heads=1)
    options = {"key_block": block, "k_lengths": int32(48), "faults": int32(0)}
    options["deterministic"] = block > 1
    good = int32(1, -1, 2).repeat(1, 2, 1, 1)
    wrong = good.clone()
    wrong[0, 1, 0, 1] = 48 // block if isinstance(bad, str) else bad
    expected = target.run(q, k, v, d_out, key_indices=good, **options)
    got = target.run(q, k, v, d_out, key_indices=wrong, **options)
    assert (int(expected.faults), int(got.faults)) == (0, rapt.Fault.INDEX)
    for name in ("out", "d_q", "d_k", "d_v"):
        assert_close(getattr(got, name), getattr(expected, name))


def test_the_cpu_names_a_bad_entry_and_writes_nothing():
    q, k, v, _ = problem(2, 40)
    out = torch.ones_like(q)
    with pytest.raises(ValueError, match=r"has 3 for query 1 of sequence 0.* its 3 blocks"):
        rapt.forward(q, k, v, out=out, key_indices=int32(2, 3).view(1, 2, 1, 1), key_block=16)
    assert (out == 1).all()


def test_a_freed_page_that_no_list_has_is_no_fault(target):
    q, k, v, _ = problem(1, 16, batch=2)
    table, chosen = int32(1, -1, 0).view(1, 3), int32(3, 40).view(1, 1, 1, 2)
    out = target.run(q[:1], k, v, page_table=table, key_indices=chosen).out
    got = target.run(q[:1], k, v, page_table=table, key_indices=chosen, faults=int32(0))
    assert int(got.faults) == 0
    assert_same_bits(got.out, out)


@pytest.mark.parametrize("block", [1, 32])
def test_deterministic_gradients_repeat(target, block):
    q, k, v, d_out = problem(24, 64, heads=2, kv_heads=1, dim=32)
    options = {"key_indices": lists(q, 1, 6, 64 // block), "key_block": block}
    first, second = (target.run(q, k, v, d_out, deterministic=True, **options) for _ in "12")
    assert_same_bits(first, second)


def test_invariant_rows_do_not_depend_on_the_batch(target):
    q, k, v, _ = problem(6, 300, batch=2, heads=4, kv_heads=1)
    chosen = lists(q, 1, 260, 300)
    whole = target.run(q, k, v, key_indices=chosen, invariant=True).out
    alone = target.run(q[1:, 4:5], k[1:], v[1:], key_indices=chosen[1:, 4:5], invariant=True).out
    assert_same_bits(alone, whole[1:, 4:5])


def test_the_cpus_gradients_do_not_depend_on_its_threads():
    q, k, v, d_out = problem(40, 64, heads=4, kv_heads=2, dtype=F32)
    call = Call(q, k, v, d_out, key_indices=lists(q, 2, 30, 64))
    one, three = (call.run("cpu", f"workers={n}", f"workers={n}") for n in (1, 3))
    for name in ("d_q", "d_k", "d_v"):
        assert_same_bits(three[name], one[name])


@pytest.mark.parametrize("block", [1, 64])
def test_workspace_grows_with_the_tokens_and_not_with_their_square(target, block):
    def workspaces(tokens):
        def rows(heads, dim, dtype=torch.bfloat16):
            return torch.empty((1, tokens, heads, dim), dtype=dtype, device=target.device)

        q, k = rows(4, 64), rows(1, 64)
        options = {"key_indices": rows(1, 16, torch.int32), "key_block": block, "causal": True}
        backward = {"stats": rows(4, 2, F32), "kernels": target.backward_kernels}
        return (
            rapt.plan_forward(q, k, k, **options).workspace_size
            + rapt.plan_backward(q, q, k, k, q, **backward, **options).workspace_size
        )

    if target.family not in (None, "portable"):
        pytest.skip(f"{target.family} takes no lists at this head dim")
    assert workspaces(2**16) <= 16 * workspaces(2**12)


def test_heads_first_and_numpy():
    q, k, v, _ = problem(5, 20, heads=4, kv_heads=2, dtype=F32)
    chosen = lists(q, 2, 7, 20)
    exact = oracle.attention(q, k, v, key_indices=chosen)
    turned = [x.transpose(1, 2).numpy() for x in (q, k, v, chosen)]
    out = rapt.attention(*turned[:3], key_indices=turned[3], heads_first=True)
    assert_close(torch.from_numpy(out).transpose(1, 2), exact)


def test_compiled_training(device):
    q, k, v, d_out = (x.to(device) for x in problem(6, 40, heads=4, kv_heads=2))
    options = {"key_indices": lists(q, 1, 3, 10).long().to(device), "key_block": 4, "causal": True}
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = torch.compile(rapt.attention, backend="aot_eager", fullgraph=True)(*leaves, **options)
    d_q, d_k, d_v = torch.autograd.grad(out, leaves, d_out)
    oracle.Reference(q, k, v, d_out, **options).check(out=out, d_q=d_q, d_k=d_k, d_v=d_v)


CHOSEN = torch.zeros((1, 2, 1, 3), dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key_indices": CHOSEN.short()}, TypeError, "key_indices has type torch.int16.* int32"),
        ({"key_indices": CHOSEN[0]}, ValueError, r"key_indices has shape \(2, 1, 3\)"),
        ({"key_indices": CHOSEN.repeat(1, 1, 4, 1)}, ValueError, r"must be \(1, 2, 2, 3\)"),
        ({"key_block": 4}, ValueError, "key_block is set, which needs key_indices"),
        ({"key_indices": CHOSEN, "key_block": -1}, ValueError, "key_block is -1"),
        ({"key_indices": CHOSEN, "key_block": 2**28}, ValueError, r"at most 2\^28"),
        ({"key_indices": CHOSEN, "return_probs": True}, ValueError, "probs .* beside key_indices"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        rapt.attention(*problem(2, 8, heads=4, kv_heads=2)[:3], **options)


def test_a_bias_gets_no_gradient_in_silence():
    bias = torch.zeros(2, 8, requires_grad=True)
    out = rapt.attention(*problem(2, 8)[:3], bias=bias, key_indices=CHOSEN)
    with pytest.raises(ValueError, match="d_bias cannot be set beside key_indices"):
        out.sum().backward()
