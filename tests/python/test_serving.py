"""Decoding and mixed batches over dense and paged caches, against float64."""

import pytest
import torch

import oracle
import rapt
from caches import (
    check,
    dense_cache,
    device_or_emulator,  # noqa: F401
    dirty_forward,
    indices,
    normal,
    offsets_of,
    paged,
)

LENGTHS = [1, 400, 0, 65, 130]
BATCH, HEADS, KV_HEADS, DIM = len(LENGTHS), 8, 2, 64


def decoding(device, tokens=1, lengths=LENGTHS, dtype=torch.bfloat16):
    k, v = (dense_cache(lengths, max(lengths) + 20, KV_HEADS, DIM, device, dtype) for _ in "kv")
    q = normal(len(lengths), tokens, HEADS, DIM, device=device)
    return q, k, v, {"k_lengths": indices(lengths, device), "causal": True}


@pytest.mark.parametrize("tokens", [1, 4, 7, 16])
def test_ragged_batch(device, tokens):
    q, k, v, options = decoding(device, tokens)
    result = check(q, k, v, **options)
    assert device == "cpu" or result.kernels[0].startswith("decode")


@pytest.mark.parametrize(("batch", "keys"), [(1, 1), (1, 3001), (66, 260), (7, 513), (300, 20)])
def test_uniform_batch(device, batch, keys):
    q = normal(batch, 1, KV_HEADS, DIM, device=device)
    check(q, *(normal(batch, keys, KV_HEADS, DIM, device=device) for _ in "kv"))


def test_more_sequences_than_threads(device):
    lengths = [270, *torch.randint(9, (299,)).tolist(), 270]
    k, v = (dense_cache(lengths, 270, 1, 16, device) for _ in "kv")
    check(normal(301, 1, 1, 16, device=device), k, v, k_lengths=indices(lengths, device))


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (14, 2), (71, 1), (22, 11)])
def test_head_groups(device, heads, kv_heads):
    lengths = [333, 5]
    k, v = (dense_cache(lengths, 340, kv_heads, DIM, device) for _ in "kv")
    check(normal(2, 2, heads, DIM, device=device), k, v, k_lengths=indices(lengths, device))


@pytest.mark.parametrize(("dim", "dim_v"), [(64, 64), (72, 40), (192, 128), (256, 256)])
def test_head_dims_in_fp16(device, dim, dim_v):
    k, v = (dense_cache(LENGTHS, 400, 2, d, device, torch.float16) for d in (dim, dim_v))
    q = normal(BATCH, 1, HEADS, dim, device=device, dtype=torch.float16)
    check(q, k, v, k_lengths=indices(LENGTHS, device))


@pytest.mark.parametrize("page_size", [1, 16, 48, 256])
def test_pages(device, page_size):
    q, k, v, options = decoding(device, 2)
    k, v, table = paged(k, v, page_size, LENGTHS)
    check(q, k, v, page_table=table, **options)


def test_pages_that_left_the_window_may_be_freed(device):
    q, k, v, options = decoding(device)
    k, v, table = paged(k, v, 16, LENGTHS)
    options |= {"page_table": table, "window": (99, None)}
    before = check(q, k, v, **options).out
    freed = (400 - 100) // 16
    k[table[1, :freed].long()] = v[table[1, :freed].long()] = torch.nan
    table[1, :freed] = -1
    faults = indices([0], device)
    assert torch.equal(rapt.attention(q, k, v, faults=faults, **options), before)
    assert faults.item() == 0


def test_head_major_cache_with_an_index_and_left_padding(device):
    lengths, starts, order = [300, 17, 90], [5, 0, 200], [2, 0, 1]
    k, v = (
        dense_cache(lengths, 310, KV_HEADS, DIM, device, starts=starts)
        .transpose(1, 2)
        .contiguous()
        .transpose(1, 2)
        for _ in "kv"
    )
    check(
        normal(3, 1, HEADS, 2 * DIM, device=device)[..., ::2],
        k,
        v,
        cache_index=indices(order, device),
        k_starts=indices([starts[i] for i in order], device),
        k_lengths=indices([lengths[i] for i in order], device),
    )


@pytest.mark.parametrize("splits", [1, 2, 7, 40, 1000])
def test_any_number_of_splits(device, splits):
    q, k, v, options = decoding(device, 3)
    check(q, k, v, splits=splits, sinks=torch.randn(HEADS, device=device), **options)


def test_prefill_takes_splits(device):
    q, k, v, options = decoding(device, 40, [300, 45])
    check(q, k, v, splits=3, **options)


def test_splits_that_would_not_fit_the_workspace(device):
    q, k, v, options = decoding(device, 16, [4100, *LENGTHS])
    assert rapt.plan_forward(q, k, v, splits=256, **options).workspace_size <= 32 << 20
    check(q, k, v, splits=256, **options)


@pytest.mark.parametrize("band", [{"window": (200, None)}, {"window": (0, 0)}, {"chunk": 96}])
def test_windows_and_chunks(device, band):
    q, k, v, options = decoding(device, 4)
    check(q, k, v, **band, **options)


def test_softcap_alibi_bias_and_sinks(device):
    q, k, v, options = decoding(device, 2)
    options |= {
        "softcap": 3.0,
        "alibi_slopes": torch.rand(BATCH, HEADS, device=device) / 50,
        "bias": normal(HEADS, 2, k.shape[1], device=device),
        "sinks": normal(HEADS, device=device) * 4,
        "out_dtype": torch.float32,
    }
    check(q, k, v, **options)


def test_largest_logit(device):
    q, k, v, options = decoding(device)
    _, largest = rapt.attention(q, k, v, return_max_logit=True, **options)
    oracle.Reference(q, k, v, **options).check(max_logit=largest)


def test_a_tree_of_drafts_equals_its_branches(device):
    parents, cached = [-1, 0, 0, 2], 400
    q, k, v, _ = decoding(device, len(parents), [cached + len(parents)])
    mask = torch.zeros(len(parents), k.shape[1], dtype=torch.bool, device=device)
    mask[:, :cached] = True
    for node, parent in enumerate(parents):
        mask[node] |= mask[max(parent, 0)]
        mask[node, cached + node] = True
    out = check(q, k, v, mask=mask, k_lengths=indices([cached + len(parents)], device)).out
    for node, seen in enumerate(mask):
        oracle.Reference(q[:, node, None], k[:, seen], v[:, seen]).check(out=out[:, node, None])


@pytest.mark.parametrize("hint", [None, 1, 150])
def test_prefill_chunks_drafts_and_decoding_in_one_call(device, hint):
    queries, lengths = [1, 150, 0, 4, 40, 16, 17, 1], [400, 150, 30, 260, 300, 16, 99, 1]
    _, k, v, options = decoding(device, lengths=lengths)
    k, v, table = paged(k, v, 16, lengths)
    q = normal(sum(queries) + 3, HEADS, DIM, device=device)
    options |= {"q_offsets": offsets_of(queries, device), "max_q_length": hint}
    check(q, k, v, page_table=table, **options)


@pytest.mark.parametrize(
    ("q_type", "cache_type"),
    [
        (torch.bfloat16, torch.float8_e4m3fn),
        (torch.float16, torch.float8_e4m3fnuz),
        (torch.float8_e4m3fn, torch.float8_e4m3fn),
    ],
)
def test_fp8_caches(device, q_type, cache_type):
    q, k, v, options = decoding(device, dtype=cache_type)
    k, v, table = paged(k, v, 16, LENGTHS)
    for name in "qkv" if q_type == cache_type else "kv":
        options[f"{name}_descale"] = torch.rand(BATCH, KV_HEADS, device=device) + 0.5
    check(q.to(q_type), k, v, page_table=table, **options)


@pytest.mark.parametrize(("form", "heads"), [("view", 16), ("view", 128), ("copy", 16), ("qv", 16)])
def test_latent_attention(device, form, heads):
    lengths = [290, 3] if heads == 16 else [70]
    cache = dense_cache(lengths, 320, 1, 576, device)
    cache, _, table = paged(cache, cache, 64, lengths)
    q, k, v = normal(len(lengths), 1, heads, 576, device=device), cache, cache[..., :512]
    options = {"page_table": table, "k_lengths": indices(lengths, device)}
    if form == "copy":
        v = -v
    if form == "qv":
        q, k, options["qv"] = q[..., 512:], cache[..., 512:], q[..., :512]
    check(q, k, v, **options)


@pytest.mark.parametrize("page_size", [None, 1, 16])
def test_garbage_changes_no_bit(device, page_size):
    q, k, v, options = decoding(device, 2)
    if page_size:
        k, v, options["page_table"] = paged(k, v, page_size, LENGTHS)
    dirty = dirty_forward(q, k, v, **options)
    clean = rapt.forward(q, k.nan_to_num(0), v.nan_to_num(0), lse=True, **options)
    assert torch.equal(dirty.out, clean.out) and torch.equal(dirty.lse, clean.lse)


def test_a_nan_query_spoils_only_its_own_row(device):
    q, k, v, options = decoding(device)
    expected = rapt.attention(q, k, v, **options)
    q[1, 0, 3, 5] = expected[1, 0, 3] = torch.nan
    out = rapt.attention(q, k, v, **options)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "at", "value", "fault"),
    [
        ("page_table", (1, 7), 10**9, rapt.Fault.PAGE),
        ("page_table", (1, 0), -1, rapt.Fault.PAGE),
        ("cache_index", 1, BATCH, rapt.Fault.PAGE),
        ("k_lengths", 1, 2**31 - 1, rapt.Fault.LENGTH),
        ("k_lengths", 1, -5, rapt.Fault.LENGTH),
    ],
)
def test_a_bad_index_is_reported_and_spares_other_sequences(device, name, at, value, fault):
    q, k, v, options = decoding(device)
    k, v, options["page_table"] = paged(k, v, 16, LENGTHS)
    options["cache_index"] = indices(range(BATCH), device)
    reference = oracle.Reference(q, k, v, **options)
    options[name][at] = value
    faults = indices([0], device)
    out = rapt.attention(q, k, v, faults=faults, **options)
    assert faults.item() & fault
    out[1] = reference.out[1]
    reference.check(out=out)


def test_a_graph_replays_as_lengths_change(gpu):
    capacity, budget = 1024, 200
    k, v = (normal(4, capacity, KV_HEADS, DIM, device=gpu) for _ in "kv")
    k, v, table = paged(k, v, 16, [capacity] * 4)
    q, k_new, v_new = (normal(budget, h, DIM, device=gpu) for h in (HEADS, KV_HEADS, KV_HEADS))
    offsets, lengths = offsets_of([1] * 4, gpu), indices([0] * 4, gpu)
    options = {"q_offsets": offsets, "new_offsets": offsets, "k_lengths": lengths}
    options |= {"page_table": table, "k_new": k_new, "v_new": v_new, "causal": True}
    rapt.plan_forward(q, k, v, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rapt.forward(q, k, v, **options).out

    for queries, cached in [
        ([1, 1, 1, 1], [1023, 0, 500, 64]),
        ([190, 1, 4, 0], [0, 900, 3, 77]),
        ([0, 0, 0, 0], [5, 5, 5, 5]),
        ([17, 16, 100, 1], [1000, 1, 129, 1023]),
    ]:
        offsets.copy_(offsets_of(queries, gpu))
        lengths.copy_(indices(cached, gpu))
        for x in (q, k_new, v_new):
            x.normal_()
        reference = oracle.Reference(q, k, v, **options)
        graph.replay()
        reference.check(out=out, k=k, v=v)


@pytest.mark.parametrize("cache_type", oracle.FP8)
@pytest.mark.parametrize("q_type", [torch.bfloat16, torch.float16])
def test_every_fp8_number_widens_exactly(device, q_type, cache_type):
    v = torch.arange(256).to(device, torch.uint8).view(4, 1, 1, DIM).view(cache_type)
    q = torch.zeros(v.shape, dtype=q_type, device=device)
    out = rapt.attention(q, q.to(cache_type), v)
    torch.testing.assert_close(out, v.to(q_type), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("batch", [3, 40])
def test_lengths_that_the_previous_kernel_is_still_writing(gpu, batch):
    """Rapt's kernels let the next one start early, so here one of them writes the lengths."""
    q, k, v, _ = decoding(gpu, lengths=[1500] * batch)
    wanted = torch.randint(256, 1500, (64,), dtype=torch.int32, device=gpu)
    expected = rapt.attention(q, k, v, k_lengths=wanted[:batch])
    # Read as bf16, these are ordinary numbers, and an average of equal values returns them.
    values = wanted.view(torch.bfloat16).repeat(1, 1 << 17, 1, 1)
    lengths = torch.empty_like(wanted)
    written = lengths.view(torch.bfloat16).view(1, 1, 1, -1)
    query = torch.zeros_like(written)
    for _ in range(3):
        lengths.fill_(7)
        rapt.forward(query, values, values, out=written, splits=1)
        assert torch.equal(rapt.attention(q, k, v, k_lengths=lengths[:batch]), expected)
        assert torch.equal(lengths, wanted)


def test_consumers_that_outrun_the_loads(gpu):
    """Gathering wide heads is slow, so a step often comes just as its consumers ask for it."""
    batch, keys, dim = 4, 8192, 256
    q = torch.randn(batch, 2048, 16, dim, dtype=torch.bfloat16, device=gpu)
    k, v = torch.randn(2, batch * keys, 1, 8, dim, dtype=torch.bfloat16, device=gpu)
    table = torch.randperm(batch * keys, dtype=torch.int32, device=gpu).view(batch, keys)
    first = rapt.attention(q, k, v, page_table=table, causal=True)
    dense = rapt.attention(q, k[table, 0], v[table, 0], causal=True)
    torch.testing.assert_close(first, dense, atol=2e-3, rtol=1.6e-2)
    for _ in range(100):
        assert torch.equal(rapt.attention(q, k, v, page_table=table, causal=True), first)
