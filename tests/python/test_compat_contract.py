"""The inputs that broke other libraries, through each facade that can express them."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import oracle
from flash_calls import FACADES, check, int32, into_pages, normal
from rapt.compat import fa2, fa3, fa4

DIM = 64


@pytest.fixture(params=FACADES)
def facade(request):
    return FACADES[request.param]


def qkv(device, queries, keys, dtype=torch.bfloat16, batch=(1,)):
    shapes = [(*batch, tokens, 1, DIM) for tokens in (queries, keys, keys)]
    return normal(device, *shapes, dtype=dtype)


def fill(*pairs):
    for leaf, value in pairs:
        leaf.detach().fill_(value)


def gradients(out, *leaves):
    return torch.autograd.grad(out, leaves, torch.ones_like(out))


def same_bits(results, expected):
    return all(torch.equal(a, b) for a, b in zip(results, expected, strict=True))


def test_row_with_no_key(facade, device):
    q, k, v = qkv(device, 8, 7)
    out, lse = facade.dense(q, k, v, causal=True)
    results = check(out, q, k, v, causal=True)
    assert lse[0, 0].item() == facade.no_key and lse[0, 1:].isfinite().all()
    assert not out[0, 0].any() and not results["d_q"][0, 0].any()


def test_row_with_no_key_has_its_sink_as_lse(device):
    sink = torch.tensor([1.5], device=device)
    out, lse = fa4.flash_attn_func(*qkv(device, 8, 7), causal=True, learnable_sink=sink)
    assert lse[0, 0, 0].item() == pytest.approx(1.5) and not out[0, 0].any()


def test_leading_tiles_masked(facade, device):
    q, k, v = qkv(device, 1, 640)
    check(facade.dense(q, k, v, window_size=(9, 0))[0], q, k, v, window=(9, 0))


@pytest.mark.parametrize(("size", "tokens"), [(64, 8), (4, 1), (4, 65), (4, 192)])
def test_very_low_scores_and_tile_padding(facade, device, size, tokens):
    q, k, v = qkv(device, tokens, tokens)
    fill((q, size), (k, -size))
    out, _ = facade.dense(q, k, v)
    results = check(out, q, k, v, d_out=torch.ones_like(out))
    torch.testing.assert_close(results["d_v"], torch.ones_like(v))


@pytest.mark.parametrize(
    ("dtype", "size", "keys"), [(torch.bfloat16, 1.5e5, 1), (torch.float32, 4096, 4)]
)
def test_huge_scores(facade, device, dtype, size, keys):
    q, k, v = qkv(device, 1, keys, dtype)
    fill((q, size), (k, size), (v, size))
    out, _ = facade.dense(q, k, v)
    torch.testing.assert_close(out, v[:, :1])
    torch.testing.assert_close(gradients(out, v)[0], torch.full_like(v, 1 / keys))


def test_scores_that_rise(facade, device):
    q, k, v = qkv(device, 4, 640)
    fill((q, 1))
    k.detach().add_(torch.linspace(0, 80, 640, device=device)[:, None, None])
    out, lse = facade.dense(q, k, v)
    check(out, q, k, v, lse=lse)


@pytest.mark.parametrize("scale", [0.0, -0.125])
def test_scale_zero_or_negative(facade, device, scale):
    q, k, v = qkv(device, 5, 5)
    out, lse = facade.dense(q, k, v, softmax_scale=scale, causal=True)
    check(out, q, k, v, lse=lse, scale=scale, causal=True)


def test_a_real_nan(facade, device):
    q, k, v = qkv(device, 8, 8)
    clean, _ = facade.dense(q, k, v)
    q.detach()[0, 3, 0, 5] = math.nan
    out, _ = facade.dense(q, k, v)
    others = [0, 1, 2, 4, 5, 6, 7]
    assert out[0, 3].isnan().all() and torch.equal(out[0, others], clean[0, others])


def test_large_sums(facade, device):
    q, k, v = qkv(device, 1, 4096, torch.float16)
    fill((q, 0), (v, 1000))
    assert (facade.dense(q, k, v)[0] == 1000).all()


def test_fp8_over_a_long_context(device):
    q = torch.zeros(1, 1, 1, DIM, device=device).to(torch.float8_e4m3fn)
    v = torch.ones(1, 131072, 1, DIM, device=device, dtype=torch.bfloat16).to(q.dtype)
    assert (fa3.flash_attn_func(q, v, v, num_splits=1) == 1).all()


@pytest.mark.parametrize("page_size", [None, 16])
@torch.no_grad()
def test_garbage_outside_the_lengths(facade, device, page_size):
    q, k, v = qkv(device, 1, 128, batch=(2,))
    lengths = int32(device, [1, 65])
    unused = (torch.arange(128, device=device) >= lengths[:, None])[..., None, None]

    def attend(garbage):
        caches, table = [x.masked_fill(unused, garbage) for x in (k, v)], None
        if page_size:
            caches, (table, _) = zip(*(into_pages(x, page_size) for x in caches), strict=True)
        return facade.cached(q, *caches, lengths, table)

    assert same_bits(attend(math.nan), attend(0))


def test_packed_next_to_a_nan_sequence(facade, device):
    offsets = int32(device, [0, 5, 70])

    def attend(garbage):
        inputs = qkv(device, 70, 70, batch=())
        for x in inputs:
            x.detach()[5:] = garbage
        out, _ = facade.packed(*inputs, offsets, offsets, 65, 65, deterministic=True)
        return [x[:5] for x in (out, *gradients(out, *inputs))]

    assert same_bits(attend(math.nan), attend(0))


@pytest.mark.parametrize(
    ("rows", "q_offsets", "k_offsets", "stated"),
    [
        pytest.param(16, [0, 5, 12], [0, 5, 12], 7, id="rows in no sequence"),
        pytest.param(12, [0, 0, 5], [0, 7, 12], 7, id="keys without queries"),
        pytest.param(305, [0, 5, 305], [0, 5, 305], 64, id="stale maximum length"),
    ],
)
def test_packing(facade, device, rows, q_offsets, k_offsets, stated):
    q, k, v = qkv(device, rows, rows, batch=())
    q_offsets, k_offsets = int32(device, q_offsets), int32(device, k_offsets)
    out, _ = facade.packed(q, k, v, q_offsets, k_offsets, stated, stated)
    check(out, q, k, v, q_offsets=q_offsets, k_offsets=k_offsets)  # zeros must be exact


def test_a_nan_call_leaves_nothing_behind(facade, device):
    def attend(factor):
        inputs = [x * factor for x in qkv(device, 130, 300)]
        out, lse = facade.dense(*inputs, deterministic=True)
        return out, lse, *gradients(out, *inputs)

    before = attend(1)
    attend(math.nan)
    assert same_bits(attend(1), before)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 3, 0), (1, 0, 3), (0, 3, 3)])
def test_nothing_to_do(facade, device, batch, queries, keys):
    q, k, v = qkv(device, queries, keys, batch=(batch,))
    out, lse = facade.dense(q, k, v)
    assert out.shape == q.shape and (lse == facade.no_keys_at_all).all()
    assert not any(x.any() for x in (out, *gradients(out, q, k, v)))


@torch.no_grad()
def test_more_splits_than_keys(facade, device):
    q, k, v = qkv(device, 1, 3)
    out, lse = facade.cached(q, k, v, int32(device, [3]), num_splits=8)
    check(out, q, k, v, lse=lse)


@torch.no_grad()
def test_merging_empty_partial_results(device):
    out, lse = normal(device, (1, 3, 2, DIM), (1, 3, 2), dtype=torch.float32)
    empty = torch.zeros_like(out), torch.full_like(lse, -math.inf)
    for other in (empty, (out, lse)):
        parts = (torch.stack(pair) for pair in zip(empty, other, strict=True))
        torch.testing.assert_close(fa3.flash_attn_combine(*parts), other)


@pytest.mark.parametrize("spread", range(3), ids=["q", "k", "v"])
def test_offsets_past_two_to_the_31(facade, device, spread):
    def attend(inputs):
        out, lse = facade.dense(*inputs, deterministic=True)
        return out, lse, *gradients(out, *inputs)

    inputs = qkv(device, 3, 3)
    compact = attend(inputs)
    storage = torch.empty(2**31 + DIM, dtype=torch.bfloat16, device=device)  # hardly touched
    wide = storage.as_strided((1, 3, 1, DIM), (0, 2**30, DIM, 1))
    inputs[spread] = wide.copy_(inputs[spread].detach()).requires_grad_()
    assert same_bits(attend(inputs), compact)


@pytest.mark.parametrize("shape", [(65537, 1, 1), (1, 1, 65537), (65537, 1)])
@torch.no_grad()
def test_grid_limits(facade, device, shape):
    (v,) = normal(device, (*shape, 8))
    offsets = torch.arange(65538, dtype=torch.int32, device=device)
    out, _ = (
        facade.dense(v, v, v) if v.ndim == 4 else facade.packed(v, v, v, offsets, offsets, 1, 1)
    )
    assert torch.equal(out, v)


@torch.no_grad()
def test_skewed_batch(facade, device):
    (v,) = normal(device, (8192, 1, 8))
    offsets = int32(device, [*range(4097), 8192])
    out, lse = facade.packed(v, v, v, offsets, offsets, 4096, 4096, causal=True)
    assert lse.untyped_storage().nbytes() == 4 * 8192 and torch.equal(out[:4097], v[:4097])


LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: torch.cat([x, x], 2)[:, :, :2],
    "expanded": lambda x: x[:1].expand_as(x),
    "inner stride 2": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "off alignment": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(facade, device, layout):
    tensors = normal(device, *[(2, 33, 2, DIM)] * 4)
    q, k, v, d_out = (LAYOUTS[layout](x.detach()).requires_grad_() for x in tensors)
    check(facade.dense(q, k, v, causal=True)[0], q, k, v, d_out=d_out.detach(), causal=True)


@pytest.mark.parametrize(("dim", "dim_v"), [(1, 1), (7, 7), (72, 100), (100, 72), (512, 512)])
def test_odd_head_dims(facade, device, dim, dim_v):
    q, k, v = normal(device, (1, 9, 2, dim), (1, 20, 1, dim), (1, 20, 1, dim_v))
    out, lse = facade.dense(q, k, v)
    check(out, q, k, v, lse=lse)


@pytest.mark.parametrize("causal", [False, True])
def test_minus_one_on_both_sides_is_no_window(facade, device, causal):
    q, k, v = (x.detach() for x in normal(device, *[(1, 20, 1, 64)] * 3))
    offsets = torch.tensor([0, 20], dtype=torch.int32, device=device)
    masks = {"causal": causal, "window_size": (-1, -1)}
    check(facade.dense(q, k, v, **masks)[0], q, k, v, causal=causal)
    check(facade.cached(q, k, v, offsets[1:], **masks)[0], q, k, v, causal=causal)
    out, _ = facade.packed(q[0], k[0], v[0], offsets, offsets, 20, 20, **masks)
    check(out[None], q, k, v, causal=causal)


@pytest.mark.parametrize("window", [(2, 2**31 - 1), (2, 3), (0, 0)])
def test_window_edges(facade, device, window):
    q, k, v = qkv(device, 8, 2)
    check(facade.dense(q, k, v, window_size=window)[0], q, k, v, window=window)


def test_causal_is_aligned_bottom_right(facade, device):
    q, k, v = qkv(device, 1, 4)
    fill((q, 0))
    v.detach().copy_(torch.arange(4, device=device)[:, None, None])
    assert (facade.dense(q, k, v, causal=True)[0] == 1.5).all()


def test_lse_has_a_gradient(facade, device):
    q, k, v = qkv(device, 9, 20)
    out, lse = facade.dense(q, k, v)
    d_q, d_k, d_v = gradients(lse, q, k, v)
    reference = oracle.Reference(q, k, v, torch.zeros_like(out), torch.ones_like(lse))
    reference.check(d_q=d_q, d_k=d_k, d_v=d_v)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_replay(device, checkpointed):
    q, k = normal(device, *[(1, 128, 1, 128)] * 2)
    identity = torch.eye(128, dtype=q.dtype, device=device).view_as(q)
    v = identity.clone().requires_grad_()

    def attend():
        if checkpointed:
            return checkpoint(fa2.flash_attn_func, q, k, v, 0.5, causal=True, use_reentrant=False)
        return fa2.flash_attn_func(q, k, v, 0.5, causal=True)

    out = attend()
    (d_v,) = torch.autograd.grad(out, v, identity)
    torch.testing.assert_close(d_v[0, :, 0], out[0, :, 0].T)
    assert not torch.equal(out == 0, attend() == 0)


def test_determinism(facade, device):
    tokens, runs = (256, 5) if torch.device(device).type == "cpu" else (1024, 100)
    inputs = normal(device, (1, tokens, 8, DIM), *[(1, tokens, 2, DIM)] * 2)
    first, *others = (
        gradients(facade.dense(*inputs, deterministic=True)[0], *inputs) for _ in range(runs)
    )
    assert all(same_bits(other, first) for other in others)


@torch.no_grad()
def test_batch_invariance(device):
    q, k, v = qkv(device, 300, 300, batch=(8,))

    def attend(*inputs):
        return fa4.flash_attn_varlen_func(*inputs, causal=True, seqlen_k_per_split=128)[0]

    among_others = attend(q, k, v)[:1]
    assert torch.equal(attend(q[:1], k[:1], v[:1]), among_others)
    assert torch.equal(attend(q[:1, -1:], k[:1], v[:1]), among_others[:, -1:])


@pytest.mark.parametrize(("length", "page"), [(33, 0), (32, 99)], ids=["length", "page"])
@torch.no_grad()
def test_bad_device_side_indices(facade, device, length, page):
    q, k, v = normal(device, (1, 1, 1, DIM), *[(2, 16, 1, DIM)] * 2)
    arguments = q, k, v, int32(device, [length]), int32(device, [[1, page]])
    if q.is_cpu:
        with pytest.raises(ValueError, match=r"(?i)length|page"):
            facade.cached(*arguments)
    else:  # a GPU call does not wait to find out, and stays in bounds
        assert facade.cached(*arguments)[0].isfinite().all()


@pytest.mark.parametrize("page_size", [1, 16, 48, 256])
@torch.no_grad()
def test_pages(facade, device, page_size):
    q, k, v = qkv(device, 3, 300, batch=(2,))
    lengths = int32(device, [300, 40])
    (k_pages, table), (v_pages, _) = into_pages(k, page_size), into_pages(v, page_size)
    table[1, -(-40 // page_size) :] = -1
    out, lse = facade.cached(q, k_pages, v_pages, lengths, table, causal=True)
    check(out, q, k, v, lse=lse, k_lengths=lengths, causal=True)


def test_a_fresh_thread_and_stream(facade, device):
    def attend():
        stream = None if torch.device(device).type == "cpu" else torch.cuda.Stream()
        with torch.cuda.stream(stream):
            q, k, v = qkv(device, 9, 20)
            check(facade.dense(q, k, v)[0], q, k, v)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(attend).result()


@pytest.mark.parametrize(
    ("function", "keywords"),
    [(fa2.flash_attn_func, {"return_attn_probs": True}), (fa3.flash_attn_func, {})],
    ids=["fa2", "fa3"],
)
def test_a_numpy_dropout_rate_under_compile(device, function, keywords):
    """The compiler traces such a rate as a tensor, so no facade may branch on it."""
    q, k, v = qkv(device, 8, 8)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    outs = []
    for attend, rate in ((compiled, np.float32(0.5)), (function, 0.5), (function, 0.0)):
        torch.manual_seed(0)
        result = attend(q, k, v, dropout_p=rate, **keywords)
        outs.append(result[0] if keywords else result)
    assert torch.equal(outs[0], outs[1]) and not torch.equal(outs[0], outs[2])
