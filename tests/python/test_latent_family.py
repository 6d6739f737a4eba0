"""The latent family, on the paths that its sizes and options decide."""

import pytest
import torch

import fp8_rows
import rapt
from guarded import Call, laid_out
from samples import BF16, F16, F32, NAN, assert_close, int32, normal
from targets import compare


@pytest.fixture
def card(hopper_card):
    return hopper_card


def check(card, *tensors, backward_settings="", **options):
    call = Call(*tensors, **options)
    results = call.run(card.device, "family=latent", f"family=latent{backward_settings}")
    compare(card.reference(call), results)
    return results


def pages(count, size, dim=576, dtype=BF16):
    return normal(size, batch=count, dim=dim, dtype=dtype)


def shuffled(rows, columns):
    return torch.randperm(rows * columns).int().view(rows, columns)


def lists(q, width, entries):
    return torch.randint(-1, entries, (*q.shape[:-2], 1, width), dtype=torch.int32)


@pytest.mark.parametrize(
    ("heads", "tokens", "page", "lengths"),
    [(128, 1, 64, (256, 256, 256)), (16, 1, 1, (900,)), (80, 2, 48, (600, 0, 1, 333))],
    ids=["whole tiles", "one tile in parts", "ragged"],
)
def test_decoding_from_pages(card, heads, tokens, page, lengths):
    table = shuffled(len(lengths), -(-max(lengths) // page))
    q, cache = normal(tokens, batch=len(lengths), heads=heads, dim=576), pages(table.numel(), page)
    for row, length in zip(table, lengths, strict=True):
        unused = torch.arange(length, len(row) * page)
        cache[row[unused // page], unused % page] = NAN
    options = {"page_table": table, "k_lengths": int32(*lengths), "sinks": torch.randn(heads)}
    check(card, q, cache, cache[..., :512], causal=True, extras=("lse", "max_logit"), **options)


@pytest.mark.parametrize("mask", [{"causal": True}, {"window": (70, 3)}, {"chunk": 50}])
def test_packed_prefill_with_qv(card, mask):
    table = shuffled(3, 4)
    q, qv = (normal(150, batch=None, heads=5, dim=dim) for dim in (64, 512))
    options = {"q_offsets": int32(0, 1, 1, 149), "k_lengths": int32(200, 9, 180), **mask}
    check(card, q, pages(12, 64, 64), pages(12, 64, 512), qv=qv, page_table=table, **options)


@pytest.mark.parametrize("scale", [-0.05, 0.0, 40.0])
def test_a_dense_cache_with_no_rotary_columns(card, scale):
    q, k = normal(3, batch=2, heads=24, dim=512, dtype=F16), pages(3, 200, 512, F16)
    options = {"cache_index": int32(2, 0), "k_starts": int32(5, 70), "out_dtype": F32}
    check(card, q, k, k[..., :], scale=scale, **options)


def test_scores_that_keep_rising(card):
    q, k = normal(1, heads=64, dim=576).abs(), pages(1, 1500)
    k[..., 512:] = torch.linspace(0, 30, 1500)[:, None, None]
    check(card, q, k, k[..., :512])


@pytest.mark.parametrize("size", [656, 584])
def test_lists_over_fp8_rows(card, size):
    dim = fp8_rows.dim_of(size)
    cache, q = fp8_rows.pack(pages(6, 64, dim), size), normal(2, batch=2, heads=128, dim=dim)
    chosen = lists(q, 300, 150)
    chosen[1, 0, 0, 10:] = -1
    check(card, q, cache, cache, page_table=shuffled(2, 3), key_indices=chosen, causal=True)


@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "block"), [(128, 576, BF16, 1), (70, 576, BF16, 8), (20, 512, F16, 1)]
)
def test_training_with_lists(card, heads, dim, dtype, block):
    q, k = normal(4, batch=2, heads=heads, dim=dim, dtype=dtype), pages(2, 160, dim, dtype)
    d_out = normal(4, batch=2, heads=heads, dim=512, dtype=dtype)
    chosen = lists(q, 136 // block, 160 // block)
    chosen[0, 1], chosen[1, 2, 0, 5:] = -1, -1
    options = {"key_indices": chosen, "key_block": block, "sinks": torch.randn(heads)}
    check(card, q, k, k[..., :512], d_out, torch.randn(2, 4, heads), causal=True, **options)


@pytest.mark.parametrize("gradients", [("d_q", "d_k", "d_v"), ("d_q",), ("d_v",)])
def test_packed_training_in_several_chunks(card, gradients):
    q, k = normal(7, batch=None, heads=128, dim=576), normal(90, batch=None, dim=576)
    options = {"q_offsets": int32(0, 2, 6), "k_offsets": int32(0, 30, 85), "grad_dtype": F32}
    options |= {"key_indices": lists(q, 40, 30), "gradients": gradients}
    d_out = normal(7, batch=None, heads=128, dim=512)
    check(card, q, k, k[..., :512], d_out, backward_settings=",chunk_mb=0", **options)


def test_joined_gradients_add_up_to_the_same(card):
    q, k, d_out = normal(3, heads=128, dim=576), pages(1, 100), normal(3, heads=128, dim=512)
    options = {"key_indices": lists(q, 70, 100), "grad_dtype": F32}
    apart = check(card, q, k, k[..., :512], d_out, **options)
    joined = Call(q, k, k[..., :512], d_out, join_d_v=True, **options).run(card.device)
    apart["d_k"][..., :512] += apart["d_v"]
    assert_close(joined["d_k"], apart["d_k"])
    assert_close(joined["d_q"], apart["d_q"])
    assert not joined["d_v"].any()


def test_a_plan_also_runs_a_v_that_lies_elsewhere(card):
    q, k = normal(20, batch=None, heads=16, dim=576), pages(2, 100)
    options = {"q_offsets": int32(0, 1, 20), "k_lengths": int32(100, 60), "causal": True}
    inside = Call(q, k, k[..., :512], **options).run(card.device)
    assert "latent_forward" in str(inside["kernels"]) and "decode" in str(inside["kernels"])
    call = Call(q, k, pages(2, 100)[..., :512], **options)
    compare(card.reference(call), call.run(card.device))  # by the cached plan


def test_a_named_family_refuses_other_layouts(card):
    q, k = normal(1, heads=16, dim=576), pages(1, 71)
    with pytest.raises(rapt.UnsupportedError, match="v must be the first columns of k"):
        check(card, q, k, pages(1, 71, 512))
    with pytest.raises(rapt.UnsupportedError, match="aligned to 16 bytes"):
        check(card, laid_out(q, "misaligned"), k, k[..., :512])
