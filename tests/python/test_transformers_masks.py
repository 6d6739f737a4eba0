"""Whatever a mask function says, Rapt attends to the keys that eager attention's mask keeps."""

import pytest
import torch

masks = pytest.importorskip("transformers.masking_utils")

from rapt.transformers import _traced, attention_forward, make_mask  # noqa: E402

KEYS = 12
STEPS = torch.arange(KEYS + 4)
GROUPS = torch.stack([STEPS // 5, STEPS // 3])

STRUCTURED = {
    "causal": masks.causal_mask_function,
    "bidirectional": masks.bidirectional_mask_function,
    "window": masks.sliding_window_causal_mask_function(4),
    "two-sided window": masks.sliding_window_bidirectional_mask_function(2),
    "chunks": masks.chunked_causal_mask_function(5, torch.tensor([0, 3])),
    "strictly before": lambda b, h, q, k: k < q,
}
UNSTRUCTURED = {
    "union": masks.or_masks(masks.causal_mask_function, lambda b, h, q, k: k < 3),
    "prefix": lambda b, h, q, k: (k <= q) | (k < 4),
    "dilated": lambda b, h, q, k: (q - k) % 2 == 0,
    "negated": lambda b, h, q, k: ~(k > q),
    "not itself": lambda b, h, q, k: (k != q) & (k >= 0),
    "groups that recur": lambda b, h, q, k: (GROUPS % 2)[b, q] == (GROUPS % 2)[b, k],
    "late keys": lambda b, h, q, k: (k >= 2) & (q >= 0),
}
PADDINGS = {
    "none": None,
    "left": torch.tensor([[0], [3]]) <= STEPS,
    "right": torch.tensor([[14], [6]]) > STEPS,
    "all": torch.tensor([[16], [0]]) > STEPS,
}
# Queries, the first query's index and the first key's.
STAGES = {
    "prefill": (KEYS, 0, 0),
    "static prefill": (5, 0, 0),
    "static decode": (1, torch.tensor(7), 0),
    "sliding cache": (3, 13, 4),
}


def attended(mask, queries, layer=None, **keywords):
    """With equal scores and one-hot values, the output shows which keys each query saw."""
    values = torch.eye(KEYS).expand(2, 1, KEYS, KEYS)
    query = torch.zeros(2, 1, queries, KEYS)
    out, _ = attention_forward(
        layer or torch.nn.Identity(), query, values, values, mask, **keywords
    )
    return out.transpose(1, 2) > 0


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", [*STRUCTURED, *UNSTRUCTURED])
def test_the_same_keys_as_the_dense_mask(name, stage):
    queries, q_offset, kv_offset = STAGES[stage]
    function = (STRUCTURED | UNSTRUCTURED)[name]
    for padding in PADDINGS.values():
        arguments = (2, queries, KEYS, q_offset, kv_offset, function, padding)
        mask = make_mask(*arguments, use_vmap=name in UNSTRUCTURED)
        expected = masks.sdpa_mask(*arguments, allow_is_causal_skip=False)
        assert torch.equal(attended(mask, queries), expected)
        assert mask.built is None and ("mask" in mask.options) == (name in UNSTRUCTURED)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", UNSTRUCTURED)
def test_a_large_mask_of_no_structure_becomes_a_function(name, stage, monkeypatch):
    monkeypatch.setattr(_traced, "MOST_DENSE_PAIRS", 0)
    queries, q_offset, kv_offset = STAGES[stage]
    for padding in PADDINGS.values():
        arguments = (2, queries, KEYS, q_offset, kv_offset, UNSTRUCTURED[name], padding)
        mask = make_mask(*arguments, use_vmap=True)
        expected = masks.sdpa_mask(*arguments, allow_is_causal_skip=False)
        assert torch.equal(attended(mask, queries), expected)
        assert mask.built is None and "mask_mod" in mask.options


def test_a_mask_is_built_where_a_function_will_not_do(monkeypatch):
    monkeypatch.setattr(_traced, "MOST_DENSE_PAIRS", 0)
    tables = [STEPS + n for n in range(9)]
    untraceable = (
        lambda b, h, q, k: torch.lgamma(k + 1.0) < q,
        lambda b, h, q, k: sum(table[k] for table in tables) % 7 != q,
    )
    for function in untraceable:
        mask = make_mask(2, KEYS, KEYS, mask_function=function, use_vmap=True)
        expected = masks.sdpa_mask(2, KEYS, KEYS, 0, 0, function, allow_is_causal_skip=False)
        assert torch.equal(attended(mask, KEYS), expected) and "mask" in mask.options


def test_a_traced_mask_can_enter_a_compiled_layer(monkeypatch):
    monkeypatch.setattr(_traced, "MOST_DENSE_PAIRS", 0)
    mask = make_mask(2, KEYS, KEYS, 0, 0, UNSTRUCTURED["prefix"], PADDINGS["left"], use_vmap=True)
    compiled = torch.compile(attended, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(mask, KEYS, torch.nn.Identity()), attended(mask, KEYS))


def test_a_model_that_edits_the_mask_is_obeyed():
    mask = make_mask(2, KEYS, KEYS).to("cpu").to(torch.float64).to(torch.float32).contiguous()
    assert mask.shape == (2, 1, KEYS, KEYS) and mask.built is None
    assert torch.equal(mask + 0, masks.eager_mask(2, KEYS, KEYS))
    mask[..., -1] = 0
    expected = torch.ones(KEYS, KEYS, dtype=torch.bool).tril() | (STEPS[:KEYS] == KEYS - 1)
    assert (attended(mask, KEYS) == expected).all()


def test_keywords_speak_when_there_is_no_mask():
    band = torch.ones(KEYS, KEYS, dtype=torch.bool).triu(-2).tril(2)
    assert (attended(None, KEYS, is_causal=False, sliding_window=3) == band).all()
    assert (attended(None, KEYS, is_causal=True, sliding_window=3) == band.tril()).all()


def test_without_a_mask_or_keywords_every_key_is_seen():
    layer = torch.nn.Identity()
    layer.is_causal = True  # as in many vision towers
    assert attended(None, KEYS, layer).all()
    assert attended(None, KEYS, sliding_window=-1).all()
    assert attended(None, KEYS, sliding_window=(-1, -1)).all()


def test_top_k_indices_choose_among_the_visible_keys():
    indices = torch.tensor([1, 6, -1]).expand(2, KEYS, 3)
    seen = attended(make_mask(2, KEYS, KEYS), KEYS, indices=indices)
    assert seen[0, 0].nonzero().tolist() == sorted(
        [row, key] for key in (1, 6) for row in range(key, KEYS)
    )
