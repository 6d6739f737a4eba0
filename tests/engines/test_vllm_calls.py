"""The back end's classes, called as vLLM calls them, for what its CPU runner cannot reach."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import oracle
import rapt
from thread_groups import Threads

HEADS, KV_HEADS, DIM, SCALE = 4, 2, 32, 0.2
UNSCALED = SimpleNamespace(_k_scale=torch.tensor(1.0), _v_scale=torch.tensor(1.0))
CONFIG = SimpleNamespace(
    additional_config={},
    compilation_config=SimpleNamespace(max_cudagraph_capture_size=8),
    scheduler_config=SimpleNamespace(max_num_seqs=4),
    parallel_config=SimpleNamespace(cp_kv_cache_interleave_size=1),
)


@pytest.fixture
def backend():
    from rapt.engines import vllm

    torch.manual_seed(0)
    return vllm


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def batch(earlier, new, table, causal=True):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    offsets, lengths = int32([0, *itertools.accumulate(new)]), int32(earlier) + int32(new)
    return CommonAttentionMetadata(
        query_start_loc=offsets,
        query_start_loc_cpu=offsets,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(new),
        num_actual_tokens=sum(new),
        max_query_len=max(new),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table,
        slot_mapping=None,
        causal=causal,
    )


def builder_of(backend_class, page):
    spec = SimpleNamespace(dcp_sharded=True, block_size=page)
    return backend_class.get_builder_cls()(spec, [], CONFIG, "cpu")


def attend(impl, q, rows, step, layer=UNSCALED, k=None, v=None):
    return impl.forward(layer, q, k, v, rows, step, q.new_empty(*q.shape[:2], rows.shape[3] - DIM))


def check(out, q, rows, common, **meaning):
    k, v = rows.transpose(1, 2).tensor_split([DIM], -1)
    meaning |= {"q_offsets": common.query_start_loc, "k_lengths": common.seq_lens}
    meaning |= {"page_table": common.block_table_tensor, "causal": common.causal}
    oracle.Reference(q, k, v, scale=SCALE, **meaning).check(out=out)


@pytest.mark.parametrize("page", [1, 5, 16])
def test_every_layout_of_an_fp8_cache_with_a_scale_for_each_head(backend, page):
    from vllm.v1.attention.backends.utils import KVCacheLayout

    layer = SimpleNamespace(_k_scale=torch.tensor([0.5, 2.0]), _v_scale=torch.tensor([0.25, 4.0]))
    impl = backend.RaptImpl(HEADS, DIM, SCALE, KV_HEADS, kv_cache_dtype="fp8")
    q, k, v = (
        torch.randn(20, *shape).bfloat16()
        for shape in ((HEADS, DIM), (KV_HEADS, DIM), (KV_HEADS, 16))
    )
    table, tokens = torch.randperm(20).int()[None], torch.arange(20)
    slots, common = table[0, tokens // page] * page + tokens % page, batch([0], [20], table)
    step = builder_of(backend.RaptBackend, page).build(0, common)
    exact = rapt.attention(q, k, v, scale=SCALE, causal=True)
    for layout in KVCacheLayout:
        shape = (2, 20, KV_HEADS, page, DIM + 16)
        layers = torch.empty_permuted(shape, layout.stride_order, dtype=torch.uint8).zero_()
        impl.do_kv_cache_update(layer, k, v, layers[1], slots)
        out = attend(impl, q, layers[1], step, layer)
        rows = layers[1].view(torch.float8_e4m3fn)
        check(out, q, rows, common, k_descale=layer._k_scale, v_descale=layer._v_scale)
        assert (out - exact).norm() < 2**-4 * exact.norm() and not layers[0].any()


@pytest.mark.parametrize("causal", [True, False], ids=["verifying", "drafting in parallel"])
def test_drafts_whose_lengths_advance_in_place(backend, causal):
    q, rows = torch.randn(7, HEADS, DIM), torch.randn(6, KV_HEADS, 16, 2 * DIM)
    common = batch([20, 3], [4, 3], torch.randperm(6).int().view(2, 3), causal)
    builder = builder_of(backend.RaptBackend, 16)
    step = builder.build(0, common)
    common.seq_lens += 12
    builder.update_draft_decode_metadata(step)
    check(attend(backend.RaptImpl(HEADS, DIM, SCALE, KV_HEADS), q, rows, step), q, rows, common)


@pytest.mark.parametrize("window", [None, 16, 6])
def test_the_tokens_of_an_image_see_each_other(backend, window):
    """The step cuts a span at each of its ends."""
    earlier, new, spans = (
        [20, 9, 0],
        [18, 1, 12],
        {0: [(15, 24), (30, 41)], 1: [(2, 5)], 2: [(3, 8)]},
    )
    q, rows = torch.randn(sum(new), HEADS, DIM), torch.randn(9, KV_HEADS, 16, 2 * DIM)
    common = batch(earlier, new, torch.randperm(9).int().view(3, 3))
    common.mm_req_doc_ranges = spans
    step = builder_of(backend.RaptBackend, 16).build(0, common)
    impl = backend.RaptImpl(HEADS, DIM, SCALE, KV_HEADS, sliding_window=window)
    layer = SimpleNamespace(**vars(UNSCALED), use_mm_prefix=True)
    if window == 6:
        with pytest.raises(rapt.UnsupportedError, match="a span of 12 tokens exceeds the window"):
            attend(impl, q, rows, step, layer)
        layer.mm_prefix_clamp_sliding_window = True
    out, keys, seen = attend(impl, q, rows, step, layer), torch.arange(48), []
    for b in range(3):
        for i in range(earlier[b], earlier[b] + new[b]):
            own = [
                (first <= keys) & (keys <= last) for first, last in spans[b] if first <= i <= last
            ]
            seen.append(((keys <= i) | (own[0] if own else False)) & (i - keys < (window or 48)))
    common.causal = False
    check(out, q, rows, common, mask=torch.stack(seen))


def test_chunked_local_attention_in_a_second_group_of_layers(backend):
    from vllm.model_executor.layers.attention import chunked_local_attention as local

    q, rows = torch.randn(30, HEADS, DIM), torch.randn(8, KV_HEADS, 16, 2 * DIM)
    common = batch([20, 40], [29, 1], torch.arange(8).int().view(2, 4))
    builder = builder_of(local.create_chunked_local_attention_backend(backend.RaptBackend, 32), 16)
    step = builder.build(0, common)
    common.block_table_tensor = common.block_table_tensor.flip(0, 1)
    step = builder.update_block_table(step, common.block_table_tensor, None)
    out = attend(backend.RaptImpl(HEADS, DIM, SCALE, KV_HEADS), q, rows, step)
    check(out, q, rows, common, chunk=32)


def test_context_parallelism(backend, monkeypatch):
    """Two ranks hold alternate tokens. The last sequence is a graph's padding."""
    q, rows, sinks = torch.randn(8, HEADS, DIM), torch.randn(4, 1, 32, 2 * DIM), torch.randn(HEADS)
    earlier, new = [0, 1, 21, 0], [4, 1, 3, 0]
    common = batch(earlier, new, torch.arange(4).int()[:, None])
    added = torch.cat([rows[i, 0, earlier[i] :][:count] for i, count in enumerate(new)])
    k, v = added[:, None].chunk(2, -1)
    groups, mine = Threads.of(2), threading.local()
    monkeypatch.setattr(backend, "get_dcp_group", lambda: groups[mine.rank])
    monkeypatch.setattr(backend, "get_dcp_world_size_and_rank", lambda _: (2, mine.rank))

    def run(rank, **settings):
        mine.rank, own = rank, slice(2 * rank, 2 * rank + 2)
        impl = backend.RaptImpl(2, DIM, SCALE, 1, sinks=sinks[own], **settings)
        step = builder_of(backend.RaptBackend, 16).build(0, common)
        return attend(impl, q[:, own], rows[:, :, rank::2], step, k=k, v=v)

    with ThreadPoolExecutor(2) as pool:
        check(torch.cat(list(pool.map(run, range(2))), 1), q, rows, common, sinks=sinks)
    for settings in (
        {"sliding_window": 4},
        {"alibi_slopes": [0.5, 0.25]},
        {"attn_type": "encoder_decoder"},
        {"kv_sharing_target_layer_name": "first"},
    ):
        with pytest.raises(rapt.UnsupportedError, match="context parallelism"):
            run(0, **settings)


def test_each_rank_takes_its_share_of_the_prefix(backend, monkeypatch):
    monkeypatch.setattr(backend, "get_dcp_world_size_and_rank", lambda _: (2, 1))
    monkeypatch.setitem(CONFIG.additional_config, "rapt_shared_prefix", 65)
    common = batch([70], [1], int32([[0, 1, 2]]))
    assert builder_of(backend.RaptBackend, 16).build(0, common).shared_prefix == 32


@pytest.mark.parametrize("value", [-1, "4k", True, 1.5])
def test_a_bad_shared_prefix_is_named(backend, monkeypatch, value):
    monkeypatch.setitem(CONFIG.additional_config, "rapt_shared_prefix", value)
    with pytest.raises(ValueError, match=f"rapt_shared_prefix is {value!r}"):
        builder_of(backend.RaptBackend, 16)


def test_batch_invariance_is_passed_on(backend, monkeypatch):
    for value in (False, True):
        monkeypatch.setattr(backend.envs, "VLLM_BATCH_INVARIANT", value, raising=False)
        assert backend.RaptImpl(HEADS, DIM, SCALE).layer.invariant is value


def test_another_plugin_keeps_the_name(monkeypatch, caplog):
    from vllm.v1.attention.backends import registry

    import rapt.engines

    custom = registry.AttentionBackendEnum.CUSTOM
    monkeypatch.setitem(registry._ATTN_OVERRIDES, custom, "other.Backend")
    rapt.engines.register_vllm()
    assert custom.get_path() == "other.Backend" and "VLLM_PLUGINS=rapt" in caplog.text
