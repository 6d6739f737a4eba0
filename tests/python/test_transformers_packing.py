"""Packed documents get the results that they would get alone, or the model is refused by name."""

import threading

import pytest
import torch

transformers = pytest.importorskip("transformers")

import rapt  # noqa: E402
from model_checks import CONFIGS, GROUPED, SIZES, causal_lm, errors, results, use  # noqa: E402

DOCUMENTS = [list(range(2, end)) for end in (9, 3, 30)]
# OPT gives its mask no positions, BLOOM has attention of its own, and Llama 4 has chunks.
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size_mlp": 64}
CHANGES = {
    "llama": {},
    "gemma2": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.15},
    "bloom": {},
    "llama4_text": {"attention_chunk_size": 5, **GROUPED, **EXPERTS},
}
both_collators = pytest.mark.parametrize(
    "with_offsets", [False, True], ids=["positions", "offsets"]
)


def collated(with_offsets=False, device="cpu"):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)
    batch = collator([{"input_ids": ids} for ids in DOCUMENTS])
    del batch["labels"]
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}


def alone(model):
    model.config._attn_implementation = "eager"  # BLOOM has no other way
    found = [model(torch.tensor([ids], device=model.device))[0] for ids in DOCUMENTS]
    model.config._attn_implementation = "rapt"
    return torch.cat(found, 1)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@both_collators
@pytest.mark.parametrize("kind", CHANGES)
def test_with_and_without_a_cache(device, kind, with_offsets):
    model, batch = causal_lm(kind, device, **CHANGES[kind]), collated(with_offsets, device)
    expected = alone(model)
    for use_cache in (False, True):
        assert_close(model(**batch, use_cache=use_cache).logits, expected)


@both_collators
def test_an_encoder(with_offsets):
    model = transformers.AutoModel.from_config(transformers.BertConfig(**SIZES)).eval()
    expected = alone(model)
    assert_close(model(**collated(with_offsets))[0], expected)


def test_other_ways_to_pass_the_batch():
    model, batch = causal_lm("llama"), collated()
    ids, positions, expected = batch["input_ids"], batch["position_ids"], alone(model)
    static = transformers.StaticCache(config=model.config, max_cache_len=50)
    embedded = model.get_input_embeddings()(ids)
    assert_close(model(ids, None, positions).logits, expected)
    assert_close(model.forward(**batch).logits, expected)
    assert_close(model(ids, None, positions, static).logits, expected)
    assert_close(model(**batch, attention_mask=torch.ones_like(ids)).logits, expected)
    assert_close(model(inputs_embeds=embedded, position_ids=positions).logits, expected)
    assert_close(
        model(ids.expand(2, -1), position_ids=positions).logits, expected.expand(2, -1, -1)
    )


def test_a_gap_in_the_positions_begins_no_document():
    model, ids = causal_lm("llama"), torch.arange(2, 12)[None]
    positions = torch.tensor([[0, 1, 2, 7, 8, 8, 9, 20, 21, 22]])
    ours, eager = (use(model, x)(ids, position_ids=positions).logits for x in ("rapt", "eager"))
    assert_close(ours, eager)


@both_collators
def test_the_vision_tower_ignores_the_texts_offsets(with_offsets):
    tower = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    text = transformers.LlamaConfig(**CONFIGS["llama"])
    config = transformers.LlavaConfig(vision_config=tower, text_config=text, image_token_id=1)
    model = transformers.LlavaModel(config).eval()
    batch, pixels = collated(with_offsets), torch.randn(1, 3, 8, 8)
    batch["input_ids"][0, -4:] = 1
    last = batch["input_ids"][:, -len(DOCUMENTS[-1]) :]
    expected = use(model, "eager")(last, pixel_values=pixels)[0]
    got = use(model, "rapt")(**batch, pixel_values=pixels)[0]
    assert_close(got[:, -last.shape[1] :], expected)


@pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable. is deprecated")
@both_collators
def test_checkpointing_reruns_layers_with_the_same_documents(with_offsets):
    model, batch = causal_lm("opt", dropout=0.0, **CHANGES["opt"]).train(), collated(with_offsets)
    expected = results(model, batch, ...)
    model.gradient_checkpointing_enable()
    assert max(errors(results(model, batch, ...), expected).values()) < 1e-5


@pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable. is deprecated")
def test_checkpointing_in_a_compiled_graph():
    model = causal_lm("gpt2", num_hidden_layers=1).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    batch = collated(with_offsets=True) | {"use_cache": False}
    expected = results(model, batch, ...)
    model.gradient_checkpointing_enable()
    model.compile(fullgraph=True, backend="aot_eager")
    assert max(errors(results(model, batch, ...), expected).values()) < 1e-5


@both_collators
def test_one_compiled_graph_serves_packed_and_plain_rows(with_offsets):
    model, batch = causal_lm("llama", num_hidden_layers=1), collated(with_offsets)
    expected, plain = alone(model), model(batch["input_ids"]).logits
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(**batch).logits, expected)
    if not with_offsets:
        batch["position_ids"] = torch.arange(plain.shape[1])[None]
        assert_close(compiled(**batch).logits, plain)


def test_a_call_leaves_nothing_behind_and_is_its_threads_own():
    model, batch = causal_lm("llama"), collated()
    other, seen = causal_lm("llama"), []
    expected = other(batch["input_ids"]).logits

    def interrupt(*_):
        thread = threading.Thread(target=lambda: seen.append(other(batch["input_ids"]).logits))
        thread.start()
        thread.join()
        raise KeyboardInterrupt

    model.model.norm.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(**batch)
    assert torch.equal(seen[0], expected)
    assert torch.equal(other(batch["input_ids"]).logits, expected)


@both_collators
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("deberta", "makes its masks itself"),
        ("bart", "cross-attention"),
        ("convbert", "convolution"),
    ],
)
def test_models_that_would_mix_the_documents_are_refused(kind, reason, with_offsets):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4} if kind == "bart" else {}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="rapt")
    with pytest.raises(rapt.UnsupportedError, match=f"{type(model).__name__}: .*{reason}"):
        model(**collated(with_offsets))


def test_packing_is_refused_after_cached_tokens_and_beside_padding():
    model, batch = causal_lm("llama"), collated(with_offsets=True)
    cache = transformers.DynamicCache(config=model.config)
    model(batch["input_ids"], None, None, cache)
    with pytest.raises(rapt.UnsupportedError, match="pass no cache"):
        model(batch["input_ids"], None, batch["position_ids"], cache)
    with pytest.raises(ValueError, match="padding"):
        model(**batch, attention_mask=batch["input_ids"] != 29)


def test_a_traced_graph_refuses_when_it_runs():
    model, batch = causal_lm("llama", num_hidden_layers=1), collated()
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="leave attention_mask out"):
        compiled(**batch)
