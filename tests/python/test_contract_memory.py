"""Shapes and layouts that have broken other attention libraries: ragged, empty, strided, huge."""

import mmap

import pytest
import torch

import rapt
from guarded import LAYOUTS, laid_out
from samples import BF16, F32, INF, NAN, assert_same_bits, constant, int32, normal, problem
from targets import PERSISTENT, compare

TENSORS = ("q", "k", "v", "d_out", "out", "d_q", "d_k", "d_v")


def paged(x, page_size, table):
    """A dense cache's tokens in the pages that the table names. All other pages hold NaN."""
    pages = constant(NAN, page_size, batch=table.numel() + 1, heads=x.shape[2])
    blocks = x.unflatten(1, (-1, page_size))
    pages[table[table >= 0].long()] = blocks[table >= 0]
    return pages


def page_table(lengths, capacity, page_size):
    columns = capacity // page_size
    table = torch.randperm(len(lengths) * columns, dtype=torch.int32).view(-1, columns)
    return torch.where(torch.arange(columns) * page_size < lengths[:, None], table, -1)


def filled_outside(x, lengths, value):
    return x.masked_fill((torch.arange(x.shape[1]) >= lengths[:, None])[..., None, None], value)


@pytest.mark.parametrize("garbage", [NAN, INF])
@pytest.mark.parametrize("causal", [False, True])
def test_garbage_outside_the_lengths(target, causal, garbage):
    tensors, lengths = problem(128, 128, batch=2), int32(1, 65)
    options = {"q_lengths": lengths, "k_lengths": lengths, "causal": causal, "deterministic": True}
    clean = target.check(*(filled_outside(x, lengths, 0) for x in tensors), **options)
    dirty = target.run(*(filled_outside(x, lengths, garbage) for x in tensors), **options)
    assert_same_bits(dirty, clean)


SWARMS = {
    "padded": ([130, 1, 300, 64, *[0] * 200], None),
    "scattered": ([*[0] * 70, 129, *[0] * 100, 3, 0, 0, 257, *[1] * 4, *[0] * 33, 70], None),
    "unlike keys": ([200, 5, 0, 70, *[0] * 90, 65], [3, 260, 140, 0, *[0] * 90, 129]),
}


@pytest.mark.parametrize("name", SWARMS)
def test_offsets_with_mostly_empty_sequences(target, name):
    queries, keys = SWARMS[name]
    lengths = torch.tensor([queries, keys or queries])

    def options(lengths):
        ends = torch.nn.functional.pad(lengths, (1, 0)).cumsum(1).int()
        return {"q_offsets": ends[0], "k_offsets": ends[1], "causal": True}

    *tensors, d_out = problem(sum(queries) + 3, sum(keys or queries), batch=None)
    exact = target.exact(*tensors, d_out, **options(lengths[:, lengths.any(0)]))
    for gradient in (None, d_out):
        compare(exact, vars(target.run(*tensors, gradient, **options(lengths))))


def test_a_bad_offset_among_empty_sequences_is_reported(target):
    offsets = int32(0, 130, *[300] * 80, 999, *[300] * 80)
    options = {"q_offsets": offsets, "k_offsets": offsets, "faults": int32(0)}
    assert target.run(*problem(300, 300, batch=None), **options).faults == rapt.Fault.OFFSET


def test_garbage_in_the_bias_outside_the_lengths(target):
    tensors, lengths = problem(128, 128), int32(65)
    results = []
    for garbage in (0, NAN):
        bias = torch.full((128, 128), garbage, dtype=BF16)
        bias[:65, :65] = 0.5
        options = {"q_lengths": lengths, "k_lengths": lengths, "deterministic": True}
        results.append(target.run(*tensors, bias=bias, **options))
    assert_same_bits(*results)


@pytest.mark.parametrize("queries", [1, 70])
def test_garbage_in_the_last_page(target, queries):
    (q, k, v, _), lengths = problem(queries, 128, batch=2), int32(1, 65)
    table = page_table(lengths, 128, 64)

    def run(garbage):
        caches = (paged(filled_outside(x, lengths, garbage), 64, table) for x in (k, v))
        return target.run(q, *caches, page_table=table, k_lengths=lengths)

    clean = run(0)
    assert clean.out.isfinite().all()
    assert_same_bits(run(NAN), clean)


def test_packed_between_nan_sequences(target):
    tensors, offsets = problem(200, 200, batch=None), int32(0, 37, 102, 200)
    options = {"q_offsets": offsets, "k_offsets": offsets, "deterministic": True}
    clean = target.check(*tensors, **options)
    for x in tensors:
        x[:37] = x[102:] = NAN
    dirty = target.run(*tensors, **options)
    for name in ("out", "lse", "d_q", "d_k", "d_v"):
        assert_same_bits(getattr(dirty, name)[37:102], getattr(clean, name)[37:102])


@pytest.mark.parametrize("first", [0, 2])
def test_rows_in_no_sequence(target, first):
    offsets = int32(first, 5, 12)
    r = target.check(*problem(16, 16, batch=None), q_offsets=offsets, k_offsets=offsets)
    for x in (r.out, r.d_q, r.d_k, r.d_v):
        assert not x[12:].any() and not x[:first].any()


@pytest.mark.parametrize(("queries", "splits"), [(200, None), (1, 3)])
def test_dirty_workspace(target, queries, splits):
    tensors = problem(queries, 300, heads=2, kv_heads=1)
    options = {"causal": True, "deterministic": True, "splits": splits}
    clean = target.run(*tensors, workspace_byte=0, **options)
    target.run(*(torch.full_like(x, NAN) for x in tensors), **options)
    assert_same_bits(target.run(*tensors, workspace_byte=0xFF, **options), clean)
    assert clean.d_q.isfinite().all()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 5, 0), (1, 0, 5), (0, 5, 5), (1, 0, 0)])
def test_nothing_to_do(target, batch, queries, keys):
    r = target.check(*problem(queries, keys, batch=batch))
    assert not any(x.any() for x in (r.out, r.d_q, r.d_k, r.d_v))
    assert (r.lse == -INF).all()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 5, 0), (1, 0, 5), (0, 5, 5)])
def test_a_bias_broadcast_over_nothing_has_no_gradient(target, batch, queries, keys):
    bias = torch.ones(1, 1, queries or 1, keys or 1, dtype=torch.bfloat16)
    assert not target.check(*problem(queries, keys, batch=batch), bias=bias).d_bias.any()


def test_keys_without_queries(target):
    tensors = problem(5, 12, batch=None)
    r = target.check(*tensors, q_offsets=int32(0, 0, 5), k_offsets=int32(0, 7, 12))
    assert not r.d_k[:7].any() and not r.d_v[:7].any() and r.d_v[7:].all()


def sparse(elements, dtype, device):
    """Memory that costs only the pages that are touched."""
    if device == "cuda":
        if torch.cuda.mem_get_info()[0] < 2 * elements * dtype.itemsize:
            pytest.skip("the GPU has too little free memory")
        return torch.empty(elements, dtype=dtype, device=device)
    no_reserve = 0x4000
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve
    return torch.frombuffer(mmap.mmap(-1, elements * dtype.itemsize, flags), dtype=dtype)


def both_passes(target, t, **options):
    """Runs on the tensors of `t`, by name, and returns the outputs."""
    options |= {"kernels": target.kernels, "deterministic": True}
    inputs = t["q"], t["k"], t["v"]
    f = rapt.forward(*inputs, out=t["out"], stats=True, **options)
    gradients = {name: x for name, x in t.items() if name in ("d_q", "d_k", "d_v", "d_bias")}
    options["kernels"] = target.backward_kernels
    rapt.backward(t["d_out"], *inputs, f.out, stats=f.stats, **gradients, **options)
    return {"out": f.out.clone()} | {name: x.clone() for name, x in gradients.items()}


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "token", "head"])
def test_offsets_past_2_to_the_31(target, axis):
    compact = {name: normal(3, batch=3, heads=3).to(target.device) for name in TENSORS}
    expected = both_passes(target, compact)
    strides = list(compact["q"].stride())
    strides[axis] = 2**30
    far = sparse(2**31 + 2048, BF16, target.device).as_strided((3, 3, 3, 64), strides)
    for name in TENSORS:
        far.copy_(compact[name] if name in TENSORS[:4] else torch.full_like(compact[name], NAN))
        for result, x in both_passes(target, compact | {name: far}).items():
            assert torch.equal(x, expected[result]), f"{result}, when {name} is strided"


@pytest.mark.parametrize("name", ["bias", "d_bias"])
def test_bias_past_2_to_the_31(target, name):
    """The last corner of each head's scores in a 3 x 4 x 16384 x 16384 tensor."""
    t = {name: normal(24, batch=3, heads=4).to(target.device) for name in TENSORS}
    t |= {x: torch.randn(3, 4, 24, 24).to(target.device, BF16) for x in ("bias", "d_bias")}
    expected = both_passes(target, t, bias=t["bias"])
    far = sparse(12 * 2**28, BF16, target.device).view(3, 4, 2**14, 2**14)[..., -24:, -24:]
    t[name] = far.copy_(t[name]) if name == "bias" else far.fill_(NAN)
    for result, x in both_passes(target, t, bias=t["bias"]).items():
        assert torch.equal(x, expected[result]), result


@pytest.mark.parametrize("axis", ["batch", "heads", "sequences"])
def test_grid_limits(target, axis):
    if target.emulated:
        pytest.skip("65537 blocks take the emulator minutes")
    count, options = 65537, {}
    if axis == "sequences":
        tensors = problem(count, count, batch=None)
        options = dict.fromkeys(("q_offsets", "k_offsets"), torch.arange(count + 1).int())
    else:
        tensors = problem(1, 1, **{axis: count})
    r = target.run(*tensors, **options)
    assert torch.equal(r.out, tensors[2]) and torch.equal(r.d_v, tensors[3])


def test_skewed_batch(target):
    ones, long = (40, 300) if target.emulated else (4096, 4096)
    tensors = problem(ones + long, ones + long, batch=None)
    offsets = int32(*range(ones + 1), ones + long)
    options = {"q_offsets": offsets, "k_offsets": offsets, "causal": True}
    r = target.run(*tensors, **options)
    assert r.lse.shape == (ones + long, 1)
    assert torch.equal(r.out[:ones], tensors[2][:ones])
    assert torch.equal(r.d_v[:ones], tensors[3][:ones])
    # Under a causal mask, the long sequence's first rows depend on no later ones.
    first = slice(ones, ones + 300)
    reference = target.exact(*(x[first] for x in tensors), causal=True)
    reference.check(out=r.out[first], lse=r.lse[first], d_q=r.d_q[first])


def test_a_skewed_batch_needs_workspace_for_its_tokens_only(target):
    x = normal(8192, batch=None).to(target.device)
    offsets = int32(*range(4097), 8192).to(target.device)
    options = {"q_offsets": offsets, "k_offsets": offsets, "kernels": target.kernels}
    stats = torch.empty(8192, 1, 2, device=target.device)
    # Padding each sequence to the longest would take 4 GiB, and to one tile 128 MiB.
    limit = 16 * 4 * x.numel()
    assert rapt.plan_forward(x, x, x, stats=stats, **options).workspace_size < limit
    # For this very reason, the persistent families leave backward over such a batch to another.
    options["kernels"] = None if target.family in PERSISTENT else target.backward_kernels
    assert rapt.plan_backward(x, x, x, x, x, stats=stats, **options).workspace_size < limit


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(target, layout):
    tensors = problem(70, 90, batch=2, heads=2)
    reference = target.exact(*tensors, causal=True)
    for name in TENSORS:
        inputs = [
            laid_out(x, layout) if name == n else x for n, x in zip(TENSORS, tensors, strict=False)
        ]
        r = target.run(*inputs, causal=True, layouts={name: layout})
        reference.check(out=r.out, lse=r.lse, d_q=r.d_q, d_k=r.d_k, d_v=r.d_v)
    target.check(*(laid_out(x, layout) for x in tensors), causal=True)


@pytest.mark.parametrize("axis", range(4), ids=["batch", "token", "head", "dim"])
@pytest.mark.parametrize("index", range(4), ids=TENSORS[:4])
def test_expanded_inputs(target, index, axis):
    tensors = problem(20, 70, batch=2, heads=2)
    tensors[index] = tensors[index].narrow(axis, 0, 1).clone().expand(tensors[index].shape)
    target.check(*tensors, causal=True)


@pytest.mark.parametrize(
    ("dim", "dim_v"), [(1, 1), (7, 7), (72, 72), (100, 100), (72, 40), (7, 64)]
)
def test_odd_head_dims(target, dim, dim_v):
    target.check(*problem(70, 90, heads=2, dim=dim, dim_v=dim_v), causal=True)


@pytest.mark.parametrize("hint", [1, 64, 10**6])
def test_stale_maximum_length(target, hint):
    offsets = int32(0, 5, 305)
    options = {"q_offsets": offsets, "k_offsets": offsets, "causal": True}
    target.check(*problem(305, 305, batch=None), max_q_length=hint, max_k_length=hint, **options)


BAD_INDICES = {
    "length past the table": ({"k_lengths": int32(20, 65)}, "LENGTH"),
    "huge length": ({"k_lengths": int32(20, 2**31 - 1)}, "LENGTH"),
    "negative length": ({"k_lengths": int32(20, -(2**31))}, "LENGTH"),
    "page past the end": ({"page_table": int32([0, 1], [2, 4])}, "PAGE"),
    "huge page": ({"page_table": int32([0, 1], [2**31 - 1, 3])}, "PAGE"),
    "negative page": ({"page_table": int32([0, 1], [2, -1])}, "PAGE"),
    "cache index": ({"cache_index": int32(0, 2)}, "PAGE"),
}


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("case", BAD_INDICES)
def test_bad_cache_indices_are_reported(target, case, queries):
    q, k, v = normal(queries, batch=2), normal(32, batch=4), normal(32, batch=4)
    options = {"page_table": int32([0, 1], [2, 3]), "k_lengths": int32(20, 64), "faults": int32(0)}
    good = target.run(q, k, v, **options)
    change, fault = BAD_INDICES[case]
    bad = target.run(q, k, v, **options | change)
    assert good.faults == 0 and bad.faults == int(rapt.Fault[fault])
    assert bad.out.isfinite().all(), "a guard byte was read"
    assert_same_bits(bad.out[0], good.out[0])


@pytest.mark.parametrize("side", ["q_offsets", "k_offsets"])
@pytest.mark.parametrize("offsets", [(0, 90, 40, 100), (0, 40, 90, 2**31 - 1), (-7, 40, 90, 100)])
def test_bad_offsets_are_reported(target, side, offsets):
    options = dict.fromkeys(("q_offsets", "k_offsets"), int32(0, 40, 90, 100))
    options |= {side: int32(*offsets), "faults": int32(0)}
    r = target.run(*problem(100, 100, batch=None), **options)
    assert r.faults == int(rapt.Fault.OFFSET)
    assert r.out.isfinite().all(), "a guard byte was read, or a row was not written"


@pytest.mark.parametrize("side", ["q_offsets", "k_offsets"])
@pytest.mark.parametrize("offsets", [(400, 425, 450, 0, 500), (0, 500, 0, 500, 500)], ids=str)
def test_tangled_offsets_do_not_hang(target, side, offsets):
    """Sequences overlap, which must not upset tiles that take turns."""
    options = dict.fromkeys(("q_offsets", "k_offsets"), int32(0, 10, 20, 30, 500))
    options |= {side: int32(*offsets), "faults": int32(0), "deterministic": True}
    assert target.run(*problem(500, 500, batch=None), **options).faults == int(rapt.Fault.OFFSET)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("page_size", [1, 16, 48, 256])
def test_pages(target, page_size, queries):
    q, k, v, _ = problem(queries, 768, batch=3, heads=2, kv_heads=1)
    lengths = int32(300, 0, 513)
    table = page_table(lengths, 768, page_size)
    options = {"k_lengths": lengths, "causal": True, "faults": int32(0)}
    caches = (paged(x, page_size, table) for x in (k, v))
    r = target.run(q, *caches, page_table=table, **options)
    target.exact(q, k, v, **options).check(out=r.out, lse=r.lse)
    assert r.faults == 0


@pytest.mark.parametrize("causal", [False, True])
def test_more_tiles_than_multiprocessors(target, causal):
    """Tiles of no step, one step and odd numbers of steps follow one another in each block."""
    batch = 64 if target.device == "cuda" else 8
    lengths = int32(0, 1, 129, 0, 385, 64, 257, 130).repeat(batch // 8)
    tensors = problem(140, 385, batch=batch, heads=4 if target.device == "cuda" else 1)
    target.check(*tensors, k_lengths=lengths, causal=causal)


def test_fp32_output_and_gradients_keep_their_bits(target):
    r = target.check(*problem(70, 90), out_dtype=F32, grad_dtype=F32)
    for x in (r.out, r.d_q, r.d_k, r.d_v):
        assert x.dtype == F32 and (x != x.to(BF16)).float().mean() > 0.9
