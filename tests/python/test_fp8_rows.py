"""DeepSeek's cache rows are written by rapt.store, and read where they lie."""

import pytest
import torch

import fp8_rows
import rapt
from guarded import POISON, Memory
from samples import F32, int32, normal

SIZES = pytest.mark.parametrize("size", [656, 584])


def keys(pages, page_size, size):
    """Each 64 values have a size of their own."""
    x = torch.randn(pages, page_size, 1, fp8_rows.dim_of(size) // 64, 64)
    return (x * 2 ** (4 * torch.rand(*x.shape[:-1], 1) - 3)).flatten(-2)


def spaced(cache):
    """With a gap after each page, as engines leave one."""
    length = cache[0].numel()
    wide = torch.full((len(cache), length // 576 * 576 + 576), POISON, dtype=torch.uint8)
    return wide[:, :length].view(cache.shape).copy_(cache)


@SIZES
@pytest.mark.parametrize("dtype", [torch.bfloat16, F32])
def test_the_store_writes_deepseeks_bytes(target, size, dtype):
    rows = keys(3, 7, size).to(dtype)
    rows[0, 0] = 0
    rows[0, 1, 0, :128], rows[0, 2, 0, :128] = 448, 450  # on each side of a scale's edge
    slots = torch.randperm(21)
    stored = slots.masked_fill(slots % 5 == 4, -1)
    cache = spaced(torch.full((3, 7, 1, size), POISON, dtype=torch.uint8))
    memory = Memory(target.device)
    given = memory.hold_all({"k": rows.flatten(0, 1)[slots], "k_cache": cache, "slots": stored})
    rapt.store(v=None, v_cache=None, **given)

    kept = (torch.arange(21) % 5 != 4).view(3, 7, 1)
    for part, right in zip(*map(fp8_rows.parts, (cache, fp8_rows.pack(rows, size))), strict=True):
        part.copy_(torch.where(kept, right, POISON))
    assert torch.equal(memory.read({"k_cache"})["k_cache"], cache)


@SIZES
@pytest.mark.parametrize(("heads", "listed"), [(20, True), (4, False)])
def test_decoding(target, size, heads, listed):
    cache = spaced(fp8_rows.pack(keys(5, 64, size), size))
    cache[2] = POISON
    q = normal(2, batch=2, heads=heads, dim=fp8_rows.dim_of(size))
    options = {"page_table": int32(4, 0, 2, 1, 3, 2).view(2, 3), "k_lengths": int32(80, 70)}
    if listed:
        options["key_indices"] = torch.randint(-1, 70, (2, 2, 1, 130), dtype=torch.int32)
    target.check(q, cache, cache, causal=True, sinks=torch.randn(heads), **options)


def test_scales_need_not_be_powers_of_two(target):
    cache = fp8_rows.pack(keys(1, 40, 656), 656)
    fp8_rows.parts(cache)[1].copy_((0.001 + torch.rand(1, 40, 4) / 100).view(torch.uint8))
    target.check(normal(1, heads=16, dim=576), cache, cache)


def test_a_compiled_step_stores_and_decodes(device):
    def step(q, k, cache, slots):
        rapt.store(k, None, cache, None, slots)
        return rapt.attention(q, cache, cache)

    q, k = normal(1, heads=4, dim=576).to(device), normal(3, batch=None, dim=576).to(device)
    caches = [torch.zeros((1, 3, 1, 656), dtype=torch.uint8, device=device) for _ in "12"]
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    slots = int32(2, 0, 1).to(device)
    assert torch.equal(compiled(q, k, caches[0], slots), step(q, k, caches[1], slots))


Q, ROWS = normal(1, heads=4, dim=576), torch.zeros((1, 4, 1, 656), dtype=torch.uint8)
NEWER = torch.zeros((2, 4, 1, 584), dtype=torch.uint8)
TABLE = {"page_table": int32(0, 1).view(1, 2)}
SHIFTED = torch.zeros(ROWS.numel() + 4, dtype=torch.uint8)[4:].view(ROWS.shape)
TWO_HEADS = ROWS.view(1, 2, 2, 656)


@pytest.mark.parametrize(
    ("q", "k", "v", "options", "message"),
    [
        (Q, ROWS[..., :576], None, {}, "only for rows of 656 or 584 bytes"),
        (Q.half(), ROWS, None, {}, "rows656"),
        (Q[..., :512], ROWS, None, {}, "k has shape"),
        (Q, ROWS, ROWS.clone(), {}, "v must be k itself"),
        (Q, SHIFTED, None, {}, "multiple of 16 bytes"),
        (Q, TWO_HEADS, None, {}, "holds 1 head"),
        (Q, ROWS, None, {"qv": Q[..., :512]}, "qv cannot be set"),
        (Q, ROWS, None, {"k_descale": torch.ones(1)}, "k_descale needs an fp8 k"),
        (Q[..., :512], NEWER[:1], None, {}, "needs page_table"),
        (Q[..., :512], NEWER[:, ::2], None, TABLE, "each page must be contiguous"),
    ],
)
def test_bad_caches_are_named(q, k, v, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rapt.attention(q, k, k if v is None else v, **options)


def test_the_store_takes_no_values_or_descales():
    k, cache = Q[0, :, :1], ROWS.clone()
    for more in ({"v": k, "v_cache": torch.zeros(1, 4, 1, 576)}, {"k_descale": torch.ones(1)}):
        with pytest.raises(ValueError, match="holds its own values and scales"):
            rapt.store(k, k_cache=cache, slots=int32(0), **{"v": None, "v_cache": None} | more)
    assert not cache.any()
