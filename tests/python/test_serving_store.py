"""rapt.store writes each token to its slot, and nothing else."""

import pytest
import torch

import rapt
from guarded import Memory, bits, laid_out, poisoned
from samples import BF16, E4M3, F16, F32, int32

FNUZ = torch.float8_e4m3fnuz
PAGES, PAGE_SIZE, HEADS, TOKENS = 5, 12, 3, 41


def some_slots(dtype=torch.int64):
    slots = torch.randperm(PAGES * PAGE_SIZE)[:TOKENS].to(dtype)
    slots[::7] = -1
    return slots


def stored(rows, cache, slots, descale=None):
    """The cache after the store, worked out with PyTorch."""
    values = rows.float() if descale is None else rows.float() / descale.reshape(-1, 1)
    if cache.element_size() == 1:
        values = values.clamp(torch.finfo(cache.dtype).min, torch.finfo(cache.dtype).max)
    after = bits(cache).clone(memory_format=torch.contiguous_format)
    kept = (slots >= 0) & (slots < cache.shape[:-2].numel())
    after.flatten(0, -3)[slots[kept].long()] = bits(values.to(cache.dtype))[kept]
    return after


def guarded_store(target, **arguments):
    """Return the written arrays. No byte around them may change."""
    memory = Memory(target.device)
    rapt.store(**{n: x if x is None else memory.hold(n, x) for n, x in arguments.items()})
    return memory.read({"k_cache", "v_cache", "k_token_descale", "v_token_descale", "faults"})


@pytest.mark.parametrize("layout", ["dense", "head_major", "inner_stride_2", "misaligned"])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "dims"),
    [
        (BF16, BF16, (128, 64)),
        (F16, F32, (7, 300)),
        (F32, F16, (72, 1)),
        (BF16, E4M3, (576, 100)),
        (F32, FNUZ, (64, 64)),
        (E4M3, E4M3, (64, 20)),
    ],
)
def test_types_and_layouts(target, dtype, cache_dtype, dims, layout):
    slots = some_slots(torch.int32 if dtype == F32 else torch.int64)
    k, v = (laid_out((8 * torch.randn(TOKENS, HEADS, d)).to(dtype), layout) for d in dims)
    k_cache, v_cache = (poisoned((PAGES, PAGE_SIZE, HEADS, d), cache_dtype, layout) for d in dims)
    scaled = cache_dtype.itemsize == 1 and dtype != cache_dtype
    descales = (torch.tensor([0.03, 0.7, 2.0]), torch.tensor(0.3)) if scaled else (None, None)
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    after = guarded_store(
        target, k=k, v=v, slots=slots, k_descale=descales[0], v_descale=descales[1], **caches
    )
    for rows, (name, cache), descale in zip((k, v), caches.items(), descales, strict=True):
        assert torch.equal(bits(after[name]), stored(rows, cache, slots, descale))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (1, 0, 2, 3)])
def test_keys_and_values_side_by_side_in_one_array(target, order):
    shape = (PAGES, PAGE_SIZE, HEADS, 128)
    cache = torch.empty_permuted(shape, order, dtype=BF16, device=target.device).zero_()
    rows, slots = torch.randn(TOKENS, HEADS, 128).to(BF16), some_slots()
    expected = stored(rows, cache.cpu(), slots)
    halves = (*rows.to(target.device).chunk(2, -1), *cache.chunk(2, -1))
    rapt.store(*halves, slots.to(target.device))
    assert torch.equal(bits(cache.cpu()), expected)


@pytest.mark.parametrize("tokens", [0, TOKENS])
def test_keys_alone_in_a_pool_of_slots(target, tokens):
    k, slots = torch.randn(tokens, HEADS, 32), some_slots()[:tokens]
    cache = poisoned((PAGES * PAGE_SIZE, HEADS, 32), F32)
    after = guarded_store(target, k=k, v=None, k_cache=cache, v_cache=None, slots=slots)
    assert torch.equal(bits(after["k_cache"]), stored(k, cache, slots))


@pytest.mark.parametrize("bad", [-2, PAGES * PAGE_SIZE, 2**32 + 3, -(2**63)])
def test_a_bad_slot_is_skipped_and_reported(target, bad):
    k, slots = torch.randn(TOKENS, HEADS, 32), some_slots()
    cache = poisoned((PAGES, PAGE_SIZE, HEADS, 32), F32)
    arguments = {"k": k, "v": None, "k_cache": cache, "v_cache": None, "slots": slots}
    assert guarded_store(target, **arguments, faults=int32(0))["faults"] == 0
    slots[5] = bad
    after = guarded_store(target, **arguments, faults=int32(0))
    assert after["faults"] == int(rapt.Fault.PAGE)
    assert torch.equal(bits(after["k_cache"]), stored(k, cache, slots))


@pytest.mark.parametrize(("cache_dtype", "dim"), [(E4M3, 64), (FNUZ, 300)])
def test_each_row_fills_the_range_of_fp8(target, cache_dtype, dim):
    sizes = 10.0 ** torch.randint(-20, 20, (TOKENS, HEADS, 1))
    k, slots, by_head = (sizes * torch.randn(TOKENS, HEADS, dim)).to(BF16), some_slots(), 0.25
    k[1] = 0
    caches = {f"{x}_cache": poisoned((PAGES, PAGE_SIZE, HEADS, dim), cache_dtype) for x in "kv"}
    factors = poisoned((PAGES, PAGE_SIZE, HEADS), F32)
    descales = {"k_descale": torch.tensor(by_head), "k_token_descale": factors}
    after = guarded_store(target, k=k, v=k, slots=slots, **caches, **descales)

    largest = k.float().abs().amax(-1, keepdim=True) / by_head
    own = (largest / torch.finfo(cache_dtype).max).clamp(min=torch.finfo(F32).tiny)
    assert torch.equal(
        bits(after["k_token_descale"]), stored(own, factors[..., None], slots)[..., 0]
    )
    assert torch.equal(
        bits(after["k_cache"]), stored(k / (by_head * own), caches["k_cache"], slots)
    )
    assert torch.equal(bits(after["v_cache"]), stored(k, caches["v_cache"], slots))


def small_store():
    k, v = torch.randn(2, 3, 2, 8)
    k_cache, v_cache = torch.zeros(2, 2, 2, 2, 8)
    return {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": int32(3, -1, 0)}


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"slots": int32(0, 1, 4)}, ValueError, r"slots\[2\] is 4, but must be -1 or one of the 4"),
        ({"slots": int32(0, 1)}, ValueError, r"slots has shape \(2\); it must be \(3\)"),
        ({"slots": torch.zeros(3)}, TypeError, "slots has type torch.float32"),
        ({"slots": None}, TypeError, "slots must be a PyTorch tensor"),
        ({"v": None}, ValueError, "v and v_cache must be given together"),
        ({"v": torch.zeros(3, 2, 4)}, ValueError, r"v_cache has shape .* must be \(2, 2, 2, 4\)"),
        ({"k": torch.zeros(1, 3, 2, 8)}, ValueError, r"must be \(tokens, heads, dim\)"),
        ({"k": torch.zeros(3, 2, 8).to(E4M3)}, ValueError, "k is e4m3, but here it must be fp32"),
        ({"k_descale": torch.ones(2)}, ValueError, "k_descale needs an fp8 k_cache"),
        ({"v_token_descale": torch.ones(2, 2, 2)}, ValueError, "needs an fp8 v_cache"),
        ({"k_token_descale": torch.ones(2, 2)}, ValueError, r"it must be \(2, 2, 2\)"),
        ({"v_cache": torch.zeros(8).expand(2, 2, 2, 8)}, ValueError, "cannot broadcast"),
        ({"k": torch.ones(3, 2, 8).requires_grad_()}, rapt.UnsupportedError, "no gradient"),
        ({"threads": -1}, ValueError, "threads is -1"),
    ],
)
def test_a_refused_store_writes_nothing(change, kind, message):
    arguments = small_store() | change
    with pytest.raises(kind, match=message):
        rapt.store(**arguments)
    assert not arguments["k_cache"].any() and not arguments["v_cache"].any()


def test_numpy_and_threads():
    k, cache = torch.randn(4096, 8, 128), torch.zeros(4096, 8, 128, dtype=F16)
    slots = torch.randperm(4096)
    expected = stored(k, cache, slots)
    rapt.store(k.numpy(), None, cache.numpy(), None, slots.numpy(), threads=2)
    assert torch.equal(bits(cache), expected)


def test_pytorch_is_told_of_the_write():
    arguments = small_store()
    version = arguments["k_cache"]._version
    rapt.store(**arguments)
    assert arguments["k_cache"]._version > version


def test_the_operator_and_the_compiler():
    torch.library.opcheck(rapt.torch._store._operator, [x.clone() for x in small_store().values()])

    def step(k, v, cache, slots):
        k_cache, v_cache = cache.chunk(2, -1)
        rapt.store(k, v, k_cache, v_cache, slots)
        return rapt.attention(k[None], k_cache[:1], v_cache[:1])

    k, v, *_, slots = small_store().values()
    caches = torch.zeros(2, 2, 2, 16), torch.zeros(2, 2, 2, 16)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(k, v, caches[0], slots), step(k, v, caches[1], slots))
    assert torch.equal(*caches) and caches[0].any()


def test_a_graph_replays_the_store_before_attention(gpu):
    k, v = torch.randn(2, 4, 2, 64, device=gpu, dtype=BF16)
    k_cache, v_cache = torch.zeros(2, 4, 16, 2, 64, device=gpu, dtype=BF16)
    slots = torch.full((4,), -1, device=gpu)
    lengths = torch.ones(4, dtype=torch.int32, device=gpu)

    def step():
        rapt.store(k, v, k_cache, v_cache, slots)
        return rapt.attention(k[:, None], k_cache, v_cache, k_lengths=lengths)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    slots.copy_(16 * torch.arange(4))
    for _ in range(20):
        v.normal_()
        graph.replay()
        assert torch.equal(out[:, 0], v)
