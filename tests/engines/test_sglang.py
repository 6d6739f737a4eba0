"""The back end on SGLang's own pools and layers, against its PyTorch back end.

SGLang's server needs CUDA packages, so the model runner and the batches are stand-ins.
"""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import pad

import oracle
import rapt

HEADS, KV_HEADS, DIM, SLOTS = 4, 2, 32, 200


@pytest.fixture(scope="module", autouse=True)
def plugin(entry_points):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import get_parallel

    load_plugins()
    with get_parallel().override(attn_cp_size=1, dcp_size=1):
        yield


def make_runner(dtype=torch.float32, cache_type="auto", page=1):
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    table = (1 + torch.randperm(SLOTS, generator=torch.manual_seed(0))).view(4, -1).int()
    return SimpleNamespace(
        device="cpu",
        req_to_token_pool=SimpleNamespace(req_to_token=table),
        token_to_kv_pool=MHATokenToKVPool(SLOTS, page, dtype, KV_HEADS, DIM, 1, "cpu", False),
        runner_ids=SimpleNamespace(is_translating=False),
        attention_chunk_size=None,
        kv_cache_dtype_str=cache_type,
        use_mla_backend=False,
        model_config=SimpleNamespace(is_encoder_decoder=False),
        spec_algorithm=SpeculativeAlgorithm.NONE,
    )


def make_backend(name, runner):
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    return ATTENTION_BACKENDS[name](runner)


def make_layer(**settings):
    from sglang.srt.layers.radix_attention import RadixAttention

    return RadixAttention(HEADS, DIM, 0.2, KV_HEADS, 0, **settings)


def run_steps(backend, layer, dtype=torch.float32, meaning=None, **keywords):
    """Two prefills, a step that extends both and adds a third, and a decoding step.

    Each is also checked against the oracle, if the layer's `meaning` is given in its terms.
    """
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    table, rows = backend.req_to_token_pool.req_to_token, torch.tensor([2, 0, 3])
    totals, outs = torch.zeros(3, dtype=torch.long), []
    torch.manual_seed(1)
    for mode, counts in (("EXTEND", [20, 3]), ("EXTEND", [1, 17, 9]), ("DECODE", [1, 1, 1])):
        size, new = len(counts), torch.tensor(counts)
        slots = [table[rows[i], totals[i] :][:count] for i, count in enumerate(counts)]
        totals[:size] += new
        batch = SimpleNamespace(
            forward_mode=ForwardMode[mode],
            batch_size=size,
            req_pool_indices=rows[:size],
            seq_lens=totals[:size].clone(),
            extend_seq_lens=new,
            extend_seq_lens_cpu=counts,
            extend_prefix_lens=totals[:size] - new,
            out_cache_loc=torch.cat(slots).long(),
            out_cache_loc_is_physical=True,
            encoder_lens=None,
        )
        q = torch.randn(sum(counts), HEADS * DIM).to(dtype)
        k, v = torch.randn(2, sum(counts), KV_HEADS, DIM).to(dtype)
        backend.init_forward_metadata(batch)
        outs.append(backend.forward(q, k, v, layer, batch, **keywords))
        if meaning:
            k, v = (x[:, None] for x in backend.kv_layers.read(0).kv())
            spans = {"q_offsets": pad(new.cumsum(0), (1, 0)), "k_lengths": batch.seq_lens}
            spans |= {"page_table": table[rows[:size]], "causal": True, "scale": 0.2}
            reference = oracle.Reference(q.view(-1, HEADS, DIM), k, v, **spans, **meaning)
            reference.check(out=outs[-1].view(-1, HEADS, DIM))
    return torch.cat(outs).float()


def test_the_flag_takes_rapt():
    from sglang.srt.arg_groups.choices import ATTENTION_BACKEND_CHOICES

    assert "rapt" in ATTENTION_BACKEND_CHOICES


@pytest.mark.parametrize("kind", ["decoder", "window", "encoder"])
def test_extending_and_decoding(kind):
    from sglang.srt.layers.radix_attention import AttentionType

    settings = {
        "window": {"sliding_window_size": 5},
        "encoder": {"attn_type": AttentionType.ENCODER_ONLY},
    }
    layer = make_layer(**settings.get(kind, {}))
    ours, theirs = (
        run_steps(make_backend(x, make_runner()), layer) for x in ("rapt", "torch_native")
    )
    torch.testing.assert_close(ours, theirs)


def test_chunks_softcap_and_sinks_over_larger_pages():
    """SGLang's PyTorch back end has none of the three."""
    runner, sinks = make_runner(page=8), torch.linspace(-1, 2, HEADS)
    runner.attention_chunk_size = 8
    layer = make_layer(logit_cap=1.5, use_irope=True)
    meaning = {"chunk": 8, "softcap": 1.5, "sinks": sinks}
    run_steps(make_backend("rapt", runner), layer, meaning=meaning, sinks=sinks)


def test_what_a_graph_captured_follows_later_steps():
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    backend, steps = make_backend("rapt", make_runner()), []
    for rows, lengths in (([0, 0], [1, 1]), ([3, 1], [7, 30])):
        batch = SimpleNamespace(forward_mode=ForwardMode.DECODE, batch_size=2)
        batch.req_pool_indices, batch.seq_lens = torch.tensor([rows, lengths])
        backend.init_forward_metadata_out_graph(batch, in_capture=not steps)
        steps.append(backend.forward_metadata)
    assert steps[0].table_rows.tolist() == [3, 1] and steps[0].seq_lens.tolist() == [7, 30]


def test_an_fp8_cache_with_scales():
    layer = make_layer()
    expected = run_steps(make_backend("torch_native", make_runner()), layer)
    layer.k_scale, layer.v_scale = torch.tensor(0.5), torch.tensor(0.25)
    backend = make_backend("rapt", make_runner(torch.float8_e4m3fn, "fp8_e4m3"))
    got = run_steps(backend, layer, torch.bfloat16)
    assert 0.01 < (got - expected).norm() / expected.norm() < 2**-4


def test_what_rapt_lacks_is_refused():
    from sglang.srt.runtime_context import get_parallel
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    runner = make_runner()
    with pytest.raises(rapt.UnsupportedError, match="the argument q_rope"):
        run_steps(make_backend("rapt", runner), make_layer(), q_rope=torch.zeros(1))
    with pytest.raises(rapt.UnsupportedError, match="fp8_e5m2"):
        make_backend("rapt", make_runner(cache_type="fp8_e5m2"))
    for feature, change in {
        "MLA": {"use_mla_backend": True},
        "cross-attention": {"model_config": SimpleNamespace(is_encoder_decoder=True)},
        "speculative decoding": {"spec_algorithm": SpeculativeAlgorithm.EAGLE},
        "unified memory pool": {"runner_ids": SimpleNamespace(is_translating=True)},
    }.items():
        with pytest.raises(rapt.UnsupportedError, match=feature):
            make_backend("rapt", SimpleNamespace(**vars(runner) | change))
    with get_parallel().override(dcp_size=2), pytest.raises(rapt.UnsupportedError, match="context"):
        make_backend("rapt", runner)
