"""shared_prefix: the first keys of every sequence, read once. It never changes a result."""

import pytest
import torch

import oracle
import rapt
from caches import (
    check,
    device_or_emulator,  # noqa: F401
    dirty_forward,
    indices,
    normal,
    offsets_of,
)

HEADS, KV_HEADS, DIM = 4, 1, 64
E4M3 = torch.float8_e4m3fn


class Cache:
    """The whole pages of the first `shared` keys are common. Unused entries are -1, and a page
    that no sequence has holds NaN."""

    def __init__(self, device, lengths, shared, page=16, dtype=torch.bfloat16, dims=(DIM, DIM)):
        columns = -(-max(lengths) // page) + 1
        table = torch.randperm(len(lengths) * columns).view(-1, columns)
        table[:, : shared // page] = table[0, : shared // page]
        used = torch.arange(columns) * page < torch.tensor(lengths)[:, None]
        pools = [torch.full((table.numel(), page, KV_HEADS, dim), torch.nan) for dim in dims]
        for pool in pools:
            pool[table[used]] = torch.randn(pool[table[used]].shape)
        self.k, self.v = (pool.to(device, dtype) for pool in pools)
        self.table = table.masked_fill(~used, -1).int().to(device)
        self.options = {"page_table": self.table, "k_lengths": indices(lengths, device)}
        self.options |= {"shared_prefix": shared, "causal": True}

    def check(self, q, **options):
        return check(q, self.k, self.v, **self.options | options)

    def kernels(self, q, **options):
        return rapt.plan_forward(q, self.k, self.v, **self.options | options).kernels


def queries(device, *tokens):
    return normal(*tokens, HEADS, DIM, device=device)


def on_a_gpu(cache, q):
    return "fill" in cache.kernels(q)


def shared_sequences(cache, q, **options):
    """Those whose results came through the merge, which rounds otherwise than one pass does."""
    options = cache.options | options | {"out_dtype": torch.float32}
    outs = [
        dirty_forward(q, cache.k, cache.v, **options | {"shared_prefix": shared}).out
        for shared in (options["shared_prefix"], 0)
    ]
    return (outs[0] != outs[1]).flatten(1).any(1).tolist()


@pytest.mark.parametrize(
    ("batch", "shared", "page"), [(3, 400, 16), (20, 395, 16), (20, 261, 1), (3, 7, 16)]
)
def test_decoding_over_a_prefix_of_any_length(device, batch, shared, page):
    cache = Cache(device, [shared + 7 * b for b in range(batch)], shared, page)
    q = queries(device, batch, 1)
    assert ("prefix_merge" in cache.kernels(q)) == on_a_gpu(cache, q)
    cache.check(q, sinks=normal(HEADS, device=device) + 3)


def test_packed_queries_with_padding_short_sequences_and_a_prompt_inside_the_prefix(device):
    counts, lengths = [1, 3, 0, 1, 1, 40, 20, 2], [300, 259, 280, 0, 100, 270, 290, 257]
    cache = Cache(device, lengths, 256)
    q = queries(device, sum(counts) + 3)
    cache.check(q, q_offsets=offsets_of(counts, device), softcap=5.0)


def test_only_sequences_that_have_the_prefix_share_it(device):
    cache, q = Cache(device, [70, 80, 90, 60, 65], 64), queries(device, 5, 3)
    cache.table[2, [1, 2]] = cache.table[2, [4, 1]]
    cache.check(q)
    if on_a_gpu(cache, q):
        whole = {"kernels": "family=decode,whole=1"}
        assert shared_sequences(cache, q, **whole) == [True, True, False, False, False]


@pytest.mark.parametrize("first", [0, 40, 200])
def test_a_prefix_that_is_too_long_or_a_first_sequence_that_is_short(device, first):
    Cache(device, [first, 200, 150], 128).check(queries(device, 3, 1), shared_prefix=10**6)


def test_a_bad_page_in_the_prefix_is_reported(device):
    cache, faults = Cache(device, [70, 80], 64), indices([0], device)
    cache.table[:, 1] = len(cache.k)
    result = dirty_forward(queries(device, 2, 1), cache.k, cache.v, faults=faults, **cache.options)
    assert faults.item() == 4 and result.out.isfinite().all()


@pytest.mark.parametrize(("batch", "query_type"), [(3, torch.bfloat16), (18, E4M3)])
def test_an_fp8_cache_with_one_sequence_whose_factors_differ(device, batch, query_type):
    cache = Cache(device, [270 + b for b in range(batch)], 256, dtype=E4M3)
    factors = torch.full((batch, KV_HEADS), 0.5, device=device)
    factors[1] = 0.75
    cache.check(queries(device, batch, 1).to(query_type), k_descale=factors, v_descale=factors * 3)


def test_token_descales(device):
    cache = Cache(device, [270, 290], 256, dtype=E4M3)
    factors = torch.rand(2, *cache.k.shape[:3], device=device) + 0.5
    cache.check(queries(device, 2, 1), k_token_descale=factors[0], v_token_descale=factors[1])


def test_drafts_and_rows_by_cache_index(device):
    cache = Cache(device, [66, 100, 90], 64)
    options = {"cache_index": indices([2, 0, 1], device), "causal": False}
    options["k_lengths"] = indices([90, 66, 100], device)
    mask = torch.rand(3, 5, 5, device=device) < 0.5
    cache.check(queries(device, 3, 5), draft_mask=mask, **options)


def test_appended_keys_with_rotary(device):
    cache = Cache(device, [66, 100], 64)
    k_new, v_new = normal(2, 2, 2, KV_HEADS, DIM, device=device)
    angles = torch.randn(128, DIM // 2, device=device)
    options = {"k_lengths": indices([64, 98], device), "k_new": k_new, "v_new": v_new}
    cache.check(queries(device, 2, 2), rotary_cos=angles.cos(), rotary_sin=angles.sin(), **options)


def test_a_latent_cache(device):
    cache = Cache(device, [70, 90], 64, dims=(DIM, 256))
    cache.check(queries(device, 2, 1), qv=normal(2, 1, HEADS, 256, device=device))


def test_fp32_with_odd_dims_and_no_lengths(device):
    k, v = (torch.randn(5, 64, KV_HEADS, dim, device=device) for dim in (DIM, 13))
    table = indices([[0, 1, 2, 3], [0, 1, 2, 4]], device)
    check(queries(device, 2, 3).float(), k, v, page_table=table, shared_prefix=192)


def test_queries_that_are_not_one_run_of_tokens(device):
    Cache(device, [70, 90], 64).check(queries(device, 2, 5)[:, :3])


def test_stats_stay_exact_on_huge_scores(device):
    cache, q = Cache(device, [300, 270], 256), queries(device, 2, 1)
    options = cache.options | {"scale": 1000.0}
    result = rapt.forward(q, cache.k, cache.v, lse=True, stats=True, **options)
    reference = oracle.Reference(q, cache.k, cache.v, **options)
    reference.check(out=result.out, lse=result.lse)
    reference.check(lse=result.stats.sum(-1))


@pytest.mark.parametrize("name", ["window", "alibi_slopes", "align", "k_starts", "invariant"])
def test_an_option_that_rules_sharing_out_is_still_right(device, name):
    cache, q = Cache(device, [70, 90], 64), queries(device, 2, 2)
    values = {"window": (30, None), "align": "top_left", "invariant": True}
    values |= {"alibi_slopes": torch.rand(HEADS, device=device)}
    values |= {"k_starts": indices([0, 3], device)}
    option = {name: values[name]}
    assert cache.kernels(q, **option) == cache.kernels(q, shared_prefix=0, **option)
    cache.check(q, **option)


def test_one_plan_serves_every_length(device):
    cache, q = Cache(device, [70, 90], 64), queries(device, 2, 1)
    kernels = cache.kernels(q)
    for shared in (1, 17, 48):
        assert cache.kernels(q, shared_prefix=shared) is kernels


@pytest.mark.parametrize("tokens", [256, 8192])
def test_workspace_follows_the_queries(device, tokens):
    q = torch.empty(1, 32, 128, dtype=torch.bfloat16, device=device).expand(tokens, -1, -1)
    k, words = normal(2, 16, 8, 128, device=device), indices([0] * 257, device)
    options = {"q_offsets": words, "k_lengths": words[1:], "shared_prefix": 100_000}
    tables = (words.new_zeros(256, columns) for columns in (512, 8192))
    sizes = [rapt.plan_forward(q, k, k, page_table=t, **options).workspace_size for t in tables]
    assert sizes[0] == sizes[1] < 64 << 20


def test_it_is_refused_without_pages_or_when_negative():
    cache, q = Cache("cpu", [20, 20], 16), queries("cpu", 2, 1)
    with pytest.raises(ValueError, match=r"shared_prefix.*needs page_table"):
        rapt.attention(q, q, q, shared_prefix=1)
    with pytest.raises(ValueError, match="shared_prefix is -1"):
        cache.check(q, shared_prefix=-1)


@pytest.mark.gpu
def test_a_graph_follows_the_tables_that_it_is_replayed_on():
    cache, q = Cache("cuda", [2100 + b for b in range(40)], 2048), queries("cuda", 40, 1)
    cache.check(q)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = rapt.attention(q, cache.k, cache.v, return_lse=True, **cache.options)
    for sequence, length in ((5, 2050), (7, 0), (0, 1000), (0, 0)):
        cache.options["k_lengths"][sequence] = length
        cache.table[sequence + 1, 3] = cache.table[sequence + 1, 4]
        graph.replay()
        oracle.Reference(q, cache.k, cache.v, **cache.options).check(out=out, lse=lse)
