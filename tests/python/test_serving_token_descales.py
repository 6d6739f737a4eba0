"""Attention over an fp8 cache that has a factor for each token."""

import pytest
import torch

import rapt
from oracle import relative_rms
from samples import BF16, E4M3, F16, F32, NAN, int32, normal

PAGES, PAGE_SIZE, HEADS = 50, 12, 2
LENGTHS = int32(300, 41)


def paged_cache(v_sizes=1.0):
    """Unused rows and their factors are NaN."""
    table = torch.randperm(PAGES).int().view(2, -1)
    used = torch.zeros(PAGES, PAGE_SIZE, 1, dtype=torch.bool)
    used[table.long()] = (torch.arange(300) < LENGTHS[:, None]).view(2, -1, PAGE_SIZE, 1)
    shape = (PAGES, PAGE_SIZE, HEADS)
    k, v = (torch.where(used[..., None], 100 * torch.randn(*shape, 64), NAN) for _ in "kv")
    factors = (torch.where(used, (0.2 + torch.rand(shape)) / 100, NAN) for _ in "kv")
    options = dict(zip(("k_token_descale", "v_token_descale"), factors, strict=True))
    options["v_token_descale"] *= v_sizes
    options |= {"page_table": table, "k_lengths": LENGTHS, "causal": True}
    return k.clamp(-448, 448).to(E4M3), v.clamp(-448, 448).to(E4M3), options


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"splits": 3, "sinks": torch.tensor([1.0, 9.0, -3.0, 0.0]), "softcap": 2.0},
        {"qv": True, "window": (70, 0), "k_descale": torch.tensor([0.5, 2.0])},
        {"extras": ("lse", "max_logit", "probs"), "dropout": 0.3, "seed": 1},
        {"extras": ("lse", "max_logit")},
    ],
    ids=" ".join,
)
def test_with_other_options(target, queries, more):
    q = normal(queries, batch=2, heads=4)
    k, v, options = paged_cache()
    target.check(q, k, v, **options, **more | {"qv": q.flip(1) if "qv" in more else None})


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("dtype", [F16, E4M3])
@pytest.mark.parametrize("sizes", ["tiny", "huge", "uneven", "signed"])
def test_factors_far_outside_fp16(target, sizes, dtype, queries):
    """Kernels round weights to fp16 under these queries, yet no factor may leave its range."""
    shape = (PAGES, PAGE_SIZE, HEADS)
    v_sizes = {
        "tiny": 1e-12,
        "huge": 1e12,
        "uneven": 10.0 ** torch.randint(-6, 6, shape),
        "signed": torch.randint(-1, 2, shape),
    }
    k, v, options = paged_cache(v_sizes[sizes])
    q = normal(queries, batch=2, heads=4, dtype=dtype)
    exact = target.exact(q, k, v, **options)
    r = target.run(q, k, v, **options, out_dtype=F32)
    exact.check(lse=r.lse)
    assert relative_rms(r.out, exact.out) < 2.0**-8  # the CPU may round weights to bf16


def test_a_stored_cache_keeps_its_small_tokens():
    """One factor for the whole head would round them to zero."""
    k, v = torch.randn(2, 64, HEADS, 64)
    v[:32] *= 1e-6
    caches = torch.empty(2, 4, 16, HEADS, 64, dtype=E4M3)
    factors = dict(
        zip(("k_token_descale", "v_token_descale"), torch.empty(2, 4, 16, HEADS), strict=True)
    )
    rapt.store(k, v, *caches, torch.arange(64), **factors)
    q = normal(64, heads=HEADS)
    out = rapt.attention(q, *caches, page_table=int32([0, 1, 2, 3]), causal=True, **factors)
    exact = rapt.attention(q.float(), k[None], v[None], causal=True).double()
    for rows in (slice(32), slice(32, 64)):
        assert relative_rms(out[:, rows], exact[:, rows]) < 2.0**-4  # e4m3's rounding


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v_token_descale": None}, "k_token_descale is set, which needs v_token_descale"),
        ({"k_token_descale": None}, "v_token_descale is set, which needs k_token_descale"),
        ({"k_token_descale": torch.ones(HEADS)}, r"it must be \(50, 12, 2\)"),
        (dict.fromkeys("kv", normal(PAGE_SIZE, batch=PAGES, heads=HEADS)), "needs an fp8 k"),
        (dict.fromkeys(("k_new", "v_new"), normal(1, batch=2, heads=HEADS)), "with rapt.store"),
    ],
)
def test_what_is_refused(change, message):
    k, v, options = paged_cache()
    with pytest.raises(ValueError, match=message):
        rapt.attention(
            **{"q": normal(1, batch=2, heads=4, dtype=BF16), "k": k, "v": v} | options | change
        )
