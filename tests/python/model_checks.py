"""Small transformers models, and the comparison of two attention implementations on one model."""

import torch
import transformers
from transformers.masking_utils import create_masks_for_generate

import rapt.transformers

rapt.transformers.register()

VOCABULARY = 50
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,  # scores of order 1, so that a wrong mask or scale shows
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 64}
# Every token takes every expert, so that a rounding cannot change the routing.
CONFIGS = {
    "llama": GROUPED,
    "gemma2": {
        **GROUPED,
        "sliding_window": 8,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 48,
    },
    "gpt_oss": {**GROUPED, "sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **SIZES,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
    },
}


def causal_lm(kind, device="cpu", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, SIZES) | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="rapt", experts_implementation="eager"
    )
    return model.to(device).eval()


def use(model, implementation):
    """Also reaches the stacks, such as T5's, that keep a copy of the configuration."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation(implementation)
            assert module.config._attn_implementation == implementation
    return model


def batch_of(layout, device="cpu", tokens=40):
    """Two rows of model inputs, and which of their tokens are real."""
    generator = torch.Generator().manual_seed(0)
    inputs = {"input_ids": torch.randint(2, VOCABULARY, (2, tokens), generator=generator)}
    steps = torch.arange(tokens)
    real = {
        "left": steps >= torch.tensor([[0], [13]]),
        "right": steps < torch.tensor([[tokens - 1], [13]]),
        "holes": steps % torch.tensor([[5], [7]]) != 3,
    }.get(layout)
    if real is not None:
        inputs["attention_mask"] = real.long()
    if layout == "packed":
        inputs["position_ids"] = steps % torch.tensor([[17], [25]])
    real = torch.ones(2, tokens, dtype=torch.bool) if real is None else real
    return {name: x.to(device) for name, x in inputs.items()}, real.to(device)


def results(model, inputs, real):
    """The first output at the real tokens, and the parameters' gradients for a random loss.

    Padding is left out: a query that sees no key gets zeros, where eager averages the masked keys.
    """
    out = model(**inputs)[0][real].float()
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)
    out.backward(weights)
    found = {name: x.grad.float() for name, x in model.named_parameters() if x.grad is not None}
    model.zero_grad()
    return {"output": out.detach(), **found}


def errors(got, expected):
    """Each tensor's relative error. Some gradients, such as a key bias's, are zero but for
    rounding, so none counts as smaller than a hundredth of the median."""
    assert got.keys() == expected.keys()
    floor = torch.stack([x.norm() for x in expected.values()]).median() / 100
    return {
        name: float((got[name] - x).norm() / x.norm().max(floor)) for name, x in expected.items()
    }


def for_eager(model, inputs):
    """Packed inputs with their masks, since some models give eager attention's no positions."""
    if "position_ids" not in inputs:
        return inputs
    embedded = model.get_input_embeddings()(inputs["input_ids"])
    masks = create_masks_for_generate(model.config, embedded, None, None, inputs["position_ids"])
    return inputs | {"attention_mask": masks}


def assert_matches_eager(model, inputs, real, implementation="rapt", tolerance=1e-4):
    got = results(use(model, implementation), inputs, real)
    expected = results(use(model, "eager"), for_eager(model, inputs), real)
    assert not {name: e for name, e in errors(got, expected).items() if not e <= tolerance}
