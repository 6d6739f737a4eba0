"""Models whose indexer chooses each query's keys, against eager attention."""

import pytest
import torch

pytest.importorskip("transformers")

from transformers.configuration_utils import ALLOWED_LAYER_TYPES

import rapt
from model_checks import CONFIGS, GROUPED, assert_matches_eager, batch_of, causal_lm, errors, use
from rapt.transformers import attention_forward, make_mask
from test_transformers import assert_generates_as_eager, calls  # noqa: F401

# The releases that name these layers after the model do not give their queries' positions.
GIVES_POSITIONS = "indexed_attention" in ALLOWED_LAYER_TYPES
INDEXED = "indexed_attention" if GIVES_POSITIONS else "minimax_m3_sparse"
INDEXERS = {
    "deepseek_v32": CONFIGS["deepseek_v3"]
    | {"index_topk": 8, "index_n_heads": 8, "index_head_dim": 64},
    "minimax_m3_vl_text": GROUPED
    | {"layer_types": [INDEXED] * 2, "mlp_layer_types": ["dense"] * 2}
    | {"index_n_heads": 2, "index_head_dim": 64, "index_block_size": 4, "index_topk_blocks": 3}
    | {"dense_intermediate_size": 64, "rotary_dim": 32},
}
NEEDS_POSITIONS = pytest.mark.skipif(not GIVES_POSITIONS, reason="needs a later transformers")
KINDS = ["deepseek_v32", pytest.param("minimax_m3_vl_text", marks=NEEDS_POSITIONS)]


def assert_listed(seen):
    assert seen and all("key_indices" in options for options in seen)


@pytest.mark.parametrize("layout", ["full", "left", "right"])
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients(device, calls, kind, layout):  # noqa: F811
    assert_matches_eager(causal_lm(kind, device, **INDEXERS[kind]), *batch_of(layout, device))
    assert_listed(calls)


@pytest.mark.parametrize("kind", KINDS)
def test_generation(device, calls, kind):  # noqa: F811
    model = causal_lm(kind, device, **INDEXERS[kind])
    assert_generates_as_eager(model, batch_of("left", device)[0])
    assert_listed(calls)


def test_a_loss_on_the_weights_under_checkpointing():
    model = causal_lm("deepseek_v32", **INDEXERS["deepseek_v32"]).train()
    model.gradient_checkpointing_enable()

    def outcome(implementation):
        made = use(model, implementation)(**batch_of("full")[0], output_attentions=True)
        (made.logits.square().mean() + made.attentions[0].square().sum()).backward()
        found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
        model.zero_grad()
        return found | {"weights": made.attentions[1].detach()}

    assert max(errors(outcome("rapt"), outcome("eager")).values()) < 1e-4


def test_many_queries_that_each_list_many_of_the_keys_keep_the_mask(calls):  # noqa: F811
    model = causal_lm("deepseek_v32", **INDEXERS["deepseek_v32"] | {"num_hidden_layers": 1})
    assert_matches_eager(model, *batch_of("full", tokens=256))
    assert calls and not any("key_indices" in options for options in calls)


def shares(indices, mask=None, **keywords):
    """Each key's weight in each query's output, where all scores are equal."""
    q, v = torch.zeros(1, 1, 6, 6), torch.eye(6)[None, None]
    layer = torch.nn.Module()
    return attention_forward(layer, q, q, v, mask, indices=indices, **keywords)[0][0, :, 0]


def test_indices_are_a_set_of_the_rows_own_keys():
    indices = torch.tensor([4, 1, 4, -1, 2, 9]).expand(1, 6, -1)
    torch.testing.assert_close(shares(indices)[0], torch.tensor([0, 1, 1, 0, 1, 0]) / 3)
    padded = make_mask(1, 6, 6, attention_mask=torch.arange(6)[None] >= 2)
    assert shares(indices, padded)[5].tolist() == [0, 0, 0.5, 0, 0.5, 0]
    offsets = torch.tensor([0, 3, 6], dtype=torch.int32)
    packed = shares(indices, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    assert packed[2:4].tolist() == [[0, 0.5, 0.5, 0, 0, 0], [0, 0, 0, 0, 1, 0]]


def test_blocks_are_refused_where_the_padding_is_unknown():
    model = causal_lm("minimax_m3_vl_text", **INDEXERS["minimax_m3_vl_text"])
    with pytest.raises(rapt.UnsupportedError, match="block_indices"):
        model.generate(**batch_of("left")[0], max_new_tokens=2, cache_implementation="static")


def test_blocks_are_refused_where_the_positions_are_unknown():
    with pytest.raises(rapt.UnsupportedError, match="block_indices without cache_position"):
        shares(None, block_indices=torch.zeros(1, 1, 6, 1, dtype=torch.long))
