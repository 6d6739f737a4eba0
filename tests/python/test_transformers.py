"""attn_implementation="rapt" against eager attention, on small models built from configs."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

transformers = pytest.importorskip("transformers")

import rapt  # noqa: E402
import rapt.transformers  # noqa: E402
from model_checks import (  # noqa: E402
    CONFIGS,
    GROUPED,
    assert_matches_eager,
    batch_of,
    causal_lm,
    errors,
    for_eager,
    results,
    use,
)


@pytest.fixture
def calls(monkeypatch):
    """The options of each call that reaches Rapt."""
    seen, attention = [], rapt.attention

    def spy(*tensors, **options):
        seen.append({name: value for name, value in options.items() if value is not None})
        return attention(*tensors, **options)

    monkeypatch.setattr(rapt, "attention", spy)
    return seen


def assert_structured(calls):
    assert calls and not any("mask" in options or "bias" in options for options in calls)


def training_batch(layout, device):
    inputs, real = batch_of(layout, device)
    return {**inputs, "use_cache": False}, real  # transformers packs only without a cache


@pytest.mark.parametrize("layout", ["full", "left", "right", "packed"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_outputs_and_gradients(device, calls, kind, layout):
    assert_matches_eager(causal_lm(kind, device), *training_batch(layout, device))
    assert_structured(calls)


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_bf16_is_as_accurate_as_eager(device, kind, autocast):
    model, batch = causal_lm(kind, device), training_batch("left", device)
    exact = results(use(model.bfloat16().float(), "eager"), *batch)
    model = model if autocast else model.bfloat16()
    with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=autocast):
        ours, eager = (errors(results(use(model, x), *batch), exact) for x in ("rapt", "eager"))
    assert ours["output"] <= 2 * eager["output"]
    assert sum(ours.values()) <= 2 * sum(eager.values())  # a tiny tensor alone is too noisy


def generate(model, inputs, **arguments):
    return model.generate(
        **inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True, **arguments
    )


def assert_generates_as_eager(model, inputs, **arguments):
    ours = generate(use(model, "rapt"), inputs, **arguments)
    eager = generate(use(model, "eager"), inputs, **arguments | {"disable_compile": True})
    torch.testing.assert_close(ours.logits, eager.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("prompt", [5, 20], ids=["into the window", "past the window"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_generate(device, calls, kind, cache, prompt):
    inputs, _ = batch_of("full", device, prompt)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    inputs["attention_mask"][1, :3] = 0
    model = causal_lm(kind, device)
    assert_generates_as_eager(model, inputs, cache_implementation=cache, disable_compile=True)
    assert_structured(calls)


def test_generate_compiled(device):
    backend = {"backend": "aot_eager", "mode": None} if torch.device(device).type == "cpu" else {}
    config = transformers.CompileConfig(fullgraph=True, **backend)
    config._compile_all_devices = True
    model, (inputs, _) = causal_lm("gemma2", device), batch_of("left", device, 20)
    torch._dynamo.reset()  # other models count towards the limit
    with torch._dynamo.config.patch(recompile_limit=2):  # not once for each token
        assert_generates_as_eager(
            model, inputs, cache_implementation="static", compile_config=config
        )


@pytest.mark.parametrize("layout", ["left", "packed"])
def test_training_compiles_as_one_graph(device, layout):
    model, batch = causal_lm("llama", device, num_hidden_layers=1), training_batch(layout, device)
    expected = results(use(model, "eager"), *batch)
    use(model, "rapt").compile(fullgraph=True, backend="aot_eager")
    assert max(errors(results(model, *batch), expected).values()) < 1e-4


def test_padding_with_holes(device, calls):
    assert_matches_eager(causal_lm("gemma2", device), *training_batch("holes", device))
    assert all(options["mask"].shape == (2, 1, 1, 40) for options in calls)


@pytest.mark.parametrize("layout", ["full", "left"])
def test_chunked_attention(device, calls, layout):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size_mlp": 64}
    model = causal_lm("llama4_text", device, attention_chunk_size=7, **GROUPED, **experts)
    assert_matches_eager(model, *training_batch(layout, device))
    assert_structured(calls)
    assert all(options["chunk"] == 7 for options in calls)


def test_a_window_on_both_sides(device, calls):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.ModernBertConfig(num_hidden_layers=2, local_attention=8, **sizes)
    model = transformers.AutoModel.from_config(config).to(device).eval()
    assert_matches_eager(model, *batch_of("right", device))
    assert_structured(calls)
    assert calls[1]["window"] == (4, 4)


@pytest.mark.parametrize("boolean", [False, True], ids=["additive", "boolean"])
def test_a_four_dimensional_mask_replaces_causality(device, boolean):
    inputs, real = training_batch("full", device)
    torch.manual_seed(0)
    keep = (torch.rand(2, 1, 40, 40) < 0.5).to(device)
    additive = torch.where(keep, 0.0, torch.finfo(torch.float32).min)
    model = causal_lm("llama", device)
    ours = results(model, {**inputs, "attention_mask": keep if boolean else additive}, real)
    eager = results(use(model, "eager"), {**inputs, "attention_mask": additive}, real)
    assert max(errors(ours, eager).values()) < 1e-4


def weights_and_gradients(model, inputs):
    """For a loss on the logits and on the weights: the weights, and every gradient."""
    torch.manual_seed(1)
    found = model(**inputs, output_attentions=True)
    for weights in found.attentions:
        weights.retain_grad()
    sum(
        (x * torch.randn(x.shape).to(x)).sum() for x in (found.logits, *found.attentions)
    ).backward()
    tensors = {name: x.grad for name, x in model.named_parameters()}
    model.zero_grad()
    for layer, weights in enumerate(found.attentions):
        tensors |= {f"weights {layer}": weights.detach(), f"d_weights {layer}": weights.grad}
    return tensors


@pytest.mark.parametrize("layout", ["right", "packed"])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "gpt_oss"])
def test_output_attentions(device, kind, layout):
    """GPT-2 does not pass the keyword to its layers. The others have a softcap and sinks."""
    changes = {} if kind == "gpt2" else {"sliding_window": 30}  # so that padding sees some key
    model, (inputs, _) = causal_lm(kind, device, **changes), training_batch(layout, device)
    ours = weights_and_gradients(model, inputs)
    eager = weights_and_gradients(use(model, "eager"), for_eager(model, inputs))
    assert "weights 1" in eager and max(errors(ours, eager).values()) < 1e-4


def test_the_weights_take_dropout_and_give_a_bias_its_gradient():
    q, k, v, bias = (torch.randn(1, 2, 8, 8, requires_grad=True) for _ in range(4))
    out, weights = rapt.transformers.attention_forward(
        torch.nn.Identity(), q, k, v, None, 0.5, 0.3, position_bias=bias, output_attentions=True
    )
    expected = (q @ k.mT * 0.3 + bias).softmax(-1) * (weights != 0) * 2
    assert 20 < weights.count_nonzero() < 108
    torch.testing.assert_close((out, weights), ((expected @ v).transpose(1, 2), expected))
    losses = (
        out.sin().sum() + weights.sin().sum(),
        (expected @ v).sin().sum() + expected.sin().sum(),
    )
    torch.testing.assert_close(*(torch.autograd.grad(loss, (q, k, v, bias)) for loss in losses))


@pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable. is deprecated")
def test_output_attentions_survives_checkpointing():
    model, (inputs, _) = causal_lm("gpt2", attn_pdrop=0.5).train(), training_batch("right", "cpu")
    expected = weights_and_gradients(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert max(errors(weights_and_gradients(model, inputs), expected).values()) < 1e-5


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model = causal_lm("gemma2", num_hidden_layers=1, use_cache=False)
    tokens = {1: torch.export.Dim.DYNAMIC}
    (example, _), (inputs, real) = batch_of("right", tokens=20), batch_of("left")
    shapes = dict.fromkeys(example, tokens)
    program = torch.export.export(model, (), example, dynamic_shapes=shapes, strict=strict)
    expected = use(model, "eager")(**inputs).logits
    got = program.module()(**inputs).logits
    torch.testing.assert_close(got[real], expected[real], atol=1e-4, rtol=1e-4)
    values = [node.meta.get("val") for node in program.graph.nodes]
    # No tensor holds a value for each pair of tokens.
    stored = [x for x in values if torch.is_tensor(x) and x.ndim == 4 and x.stride(-1) != 0]
    assert "rapt.attention" in str(program.graph)
    assert not any(all(isinstance(n, torch.SymInt) for n in x.shape[2:]) for x in stored)


@pytest.mark.parametrize("kind", ["llama", "bloom"])  # BLOOM reads the mask's values
def test_tensors_without_values(kind):
    model, (inputs, _) = causal_lm(kind), batch_of("left")
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        logits = model(**{name: mode.from_tensor(x) for name, x in inputs.items()}).logits
    assert logits.shape == (2, 40, 50)
    inputs = {name: x.to("meta") for name, x in inputs.items()}
    assert model.to("meta")(**inputs).logits.shape == (2, 40, 50)


def test_a_model_with_a_table_of_attention_classes_keeps_its_own_and_says_so(caplog):
    model = causal_lm("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=8)
    assert "GPTNeoForCausalLM has attention code of its own" in caplog.text
    batch = training_batch("left", "cpu")
    ours = results(model, *batch)
    model.config._attn_implementation = "eager"
    assert max(errors(ours, results(model, *batch)).values()) == 0


@pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable. is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_follows_training_mode_and_survives_checkpointing(device, calls, reentrant):
    """GPT-2 passes its mask by position, so checkpointing saves and restores it."""
    model = causal_lm("gpt2", device, attn_pdrop=0.5, resid_pdrop=0.0, embd_pdrop=0.0)
    batch = training_batch("left", device)

    def run():
        torch.manual_seed(1)
        return results(model, *batch)

    evaluated = run()
    model.train()
    trained = run()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert errors(trained, evaluated)["output"] > 0.1
    assert max(errors(run(), trained).values()) < 1e-5
    assert_structured(calls)


@pytest.mark.parametrize("keyword", ["block_indices", "sinks", "block_table"])
def test_a_keyword_that_cannot_be_honoured_is_refused(keyword):
    x = torch.zeros(1, 1, 4, 8)
    with pytest.raises(rapt.UnsupportedError, match=keyword):
        rapt.transformers.attention_forward(torch.nn.Identity(), x, x, x, None, **{keyword: x})
