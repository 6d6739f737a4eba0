"""The latent back ends, called as vLLM's layer calls them. Its indexer and its quantised caches
need a GPU, so the lists here are random."""

from types import SimpleNamespace

import pytest
import torch
from test_vllm_calls import CONFIG, batch

import fp8_rows
import oracle
import rapt

HEADS, PAGE, SCALE = 4, 16, 0.05
CACHES = {
    "auto": (576, torch.bfloat16),
    "fp8": (576, torch.uint8),
    "fp8_ds_mla": (656, torch.uint8),
}


def chosen_backend(use_mla, **hf_config):
    from vllm.config import vllm as config

    from rapt.engines import vllm

    model = SimpleNamespace(use_mla=use_mla, hf_text_config=SimpleNamespace(**hf_config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config, "_current_vllm_config", SimpleNamespace(model_config=model))
        return vllm.ModelsBackend


@pytest.mark.parametrize("cache_dtype", CACHES)
def test_a_sparse_step_of_prompts_and_decoding(cache_dtype):
    torch.manual_seed(0)
    backend, lists = chosen_backend(True, index_topk=8), torch.full((32, 8), 10**6).int()
    impl = backend.get_impl_cls()(
        num_heads=HEADS,
        head_size=576,
        scale=SCALE,
        num_kv_heads=1,
        kv_cache_dtype=cache_dtype,
        kv_lora_rank=512,
        indexer=SimpleNamespace(topk_indices_buffer=lists),
        topk_indices_buffer=None,
    )
    width, dtype = CACHES[cache_dtype]
    cache = torch.zeros(6, PAGE, width, dtype=dtype)
    layer = SimpleNamespace(_k_scale=torch.tensor(0.25))
    keys, slots = torch.randn(6, PAGE, 1, 576).bfloat16(), torch.randperm(6 * PAGE)
    latent, rotary = keys.flatten(0, 1)[slots].split((512, 64), -1)
    impl.do_kv_cache_update(latent[:, 0], rotary, cache, slots, cache_dtype, layer._k_scale)

    common = batch([30, 0, 7], [1, 12, 3], torch.randperm(6).int().view(3, 2))
    step = backend.get_builder_cls()(None, [], CONFIG, "cpu").build(0, common)
    for row, position in enumerate([30, *range(12), 7, 8, 9]):
        lists[row] = torch.cat((torch.randperm(position + 1), torch.full((8,), -1)))[:8]
    q = torch.randn(16, HEADS, 576).bfloat16()
    out, _ = impl.forward_mqa(q.split((512, 64), -1), cache, step, layer)

    if cache_dtype == "fp8":
        keys = (keys * 4).to(torch.float8_e4m3fn).float() / 4
    elif cache_dtype == "fp8_ds_mla":
        keys = fp8_rows.unpack(fp8_rows.pack(keys, 656))
    meaning = {"q_offsets": common.query_start_loc, "k_lengths": common.seq_lens, "scale": SCALE}
    meaning |= {"page_table": common.block_table_tensor, "key_indices": lists[:16, None]}
    oracle.Reference(q, keys, keys[..., :512], **meaning).check(out=out)


@pytest.mark.parametrize("sparse", [False, True])
def test_what_rapt_lacks_is_refused_by_vllm(sparse):
    from vllm.platforms.interface import DeviceCapability

    validate = chosen_backend(True, index_topk=8 if sparse else None).validate_configuration
    usual = {"head_size": 576, "dtype": torch.bfloat16, "kv_cache_dtype": "fp8_ds_mla"}
    usual |= {"block_size": 16, "attn_type": "decoder", "use_mla": True, "use_sparse": sparse}
    usual |= dict.fromkeys(["has_sink", "use_mm_prefix", "use_per_head_quant_scales"], False)
    usual["device_capability"] = DeviceCapability(8, 0)
    assert validate(**usual) == []
    lacking = dict.fromkeys(["has_sink", "has_sliding_window", "use_dcp", "use_pcp"], True)
    lacking |= {"use_batch_invariant": True, "use_sparse": not sparse, "dtype": torch.float16}
    for name, value in lacking.items():
        assert validate(**usual | {name: value}), name


def test_a_sparse_layers_sinks_are_not_ignored():
    impl = chosen_backend(True, index_topk=8).get_impl_cls()
    with pytest.raises(rapt.UnsupportedError, match="sinks"):
        impl(HEADS, 576, SCALE, kv_cache_dtype="auto", kv_lora_rank=512, sinks=torch.zeros(HEADS))
