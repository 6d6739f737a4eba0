"""FlashMLA's functions, against their meaning in float64."""

import pytest
import torch

import fp8_rows
import oracle
from rapt.compat import flash_mla
from samples import INF, assert_close, int32, normal

SINKS = torch.tensor([-INF, INF, 0.0, 3.0]).repeat(4)


@pytest.fixture
def call(target):
    if target.family:
        pytest.skip("these functions take the library's choice of kernels")

    def moved(x):
        return x.to(target.device) if torch.is_tensor(x) else x

    def run(function, *arguments, **keywords):
        results = function(*map(moved, arguments), **{n: moved(x) for n, x in keywords.items()})
        return [x.cpu() for x in results]

    return run


def meaning(q, keys, shown, scale, sinks):
    """`keys` is (..., k, dim) for each query. Returns the output, the largest score and the LSE."""
    scores = (scale * q.double() @ keys.double().mT).masked_fill(~shown[..., None, :], -INF)
    lse = scores.logsumexp(-1)
    total = lse if sinks is None else torch.logaddexp(lse, sinks.double())
    weights = (scores - total[..., None]).exp().nan_to_num(0)
    return weights @ keys[..., :512].double(), scores.amax(-1), lse.masked_fill(lse == -INF, INF)


def assert_near(got, exact):
    torch.testing.assert_close(got.double(), exact, rtol=0, atol=2e-3)


def test_dense_decoding(call):
    q, cache = normal(2, batch=3, heads=16, dim=576), normal(64, batch=6, dim=576)
    table, lengths = torch.randperm(6).int().view(3, 2), int32(128, 0, 70)
    schedule = flash_mla.get_mla_metadata(lengths, 32, 1)
    arguments = (q, cache, table, lengths, 512, *schedule)
    out, lse = call(flash_mla.flash_mla_with_kvcache, *arguments, causal=True)
    paged = {"page_table": table, "k_lengths": lengths, "causal": True}
    exact = oracle.Reference(q, cache, cache[..., :512], **paged)
    assert (lse[1] == INF).all() and lse.is_contiguous()
    exact.check(out=out, lse=lse.masked_fill(lse == INF, -INF).mT)


@pytest.mark.parametrize(("size", "whole"), [(656, True), (656, False), (584, False)])
def test_sparse_decoding(call, size, whole):
    """Unless it is `whole`, the call has sinks, lengths and a second cache."""
    dim = fp8_rows.dim_of(size)
    q = normal(2, batch=3, heads=16, dim=dim)
    caches = [fp8_rows.pack(normal(tokens, batch=4, dim=dim), size) for tokens in (64, 2)]
    if size == 656 and not whole:
        caches[0] = caches[0][:, :63]
    indices = [torch.randint(-1, x.shape[:2].numel(), (3, 2, 64)).int() for x in caches]
    lengths = [int32(64, 0, 9), int32(3, 0, 0)]
    keys = [fp8_rows.unpack(x).flatten(0, 2)[n] for x, n in zip(caches, indices, strict=True)]
    shown = [x >= 0 for x in indices]
    more = {}
    if not whole:
        for x, n in zip(shown, lengths, strict=True):
            x &= torch.arange(64) < n[:, None, None]
        more = {"attn_sink": SINKS, "topk_length": lengths[0], "extra_topk_length": lengths[1]}
        more |= {"extra_k_cache": caches[1], "extra_indices_in_kvcache": indices[1]}
    arguments = (q, caches[0].view(torch.float8_e4m3fn), None, None, 512, None)
    options = {"is_fp8_kvcache": True, "indices": indices[0], **more}
    out, lse = call(flash_mla.flash_mla_with_kvcache, *arguments, **options)
    keys, shown = (torch.cat(x[: 1 if whole else 2], 2) for x in (keys, shown))
    exact = meaning(q, keys, shown, dim**-0.5, more.get("attn_sink"))
    assert_close(out, exact[0])
    assert_near(lse.mT, exact[2])


@pytest.mark.parametrize("sinks", [None, SINKS], ids=["plain", "sinks"])
def test_sparse_prefill(call, sinks):
    q, kv = normal(5, batch=None, heads=16, dim=576), normal(90, batch=None, dim=576)
    indices, lengths = torch.randint(-5, 100, (5, 1, 128)).int(), int32(128, 0, 5, 70, 128)
    results = call(flash_mla.flash_mla_sparse_fwd, q, kv, indices, 0.05, 512, sinks, lengths)
    chosen = indices[:, 0]
    shown = (chosen >= 0) & (chosen < 90) & (torch.arange(128) < lengths[:, None])
    exact = meaning(q, kv[chosen.clamp(0, 89), 0], shown, 0.05, sinks)
    assert_close(results[0], exact[0])
    assert_near(results[1], exact[1])
    assert_near(results[2], exact[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "block_table and cache_seqlens must be given"),
        ({"is_fp8_kvcache": True}, "the cache has type torch.bfloat16"),
        ({"indices": int32(0).view(1, 1, 1), "causal": True}, "causal must be False"),
        ({"indices": int32(0).view(1, 1, 1), "extra_topk_length": int32(1)}, "given together"),
        ({"indices": int32(4).view(1, 1, 1)}, "key_indices has 4"),
    ],
)
def test_bad_calls_are_named(options, message):
    q, cache = normal(1, heads=2, dim=576), normal(4, dim=576)
    with pytest.raises(ValueError, match=message):
        flash_mla.flash_mla_with_kvcache(q, cache, None, None, 512, None, **options)
