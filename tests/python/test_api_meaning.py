"""A value that cannot be what the caller meant is refused, and one that can be still works."""

import pytest
import torch

import oracle
import rapt
from api_inputs import indices, qkv

Q, K, V = qkv("cpu")


def assert_right(q, k, v, **options):
    reference = oracle.Reference(q, k, v, **options)
    reference.check(out=rapt.attention(q, k, v, **options))


@pytest.mark.parametrize(
    ("window", "causal"),
    [
        *[(sides, False) for sides in [(-1, -1), (-1, 0), (0, -1), (-2, -2)]],
        *[(sides, True) for sides in [(-1, -1), (-1, None), (-1, 5)]],
    ],
)
def test_a_negative_side_for_no_bound_is_refused(window, causal):
    with pytest.raises(ValueError, match=r"hides every key.*with no bound"):
        rapt.attention(Q, K, V, window=window, causal=causal)


@pytest.mark.parametrize("window", [(None, -1), (-1, None), (4, -1), (-1, 1), (0, 0)])
def test_a_negative_side_is_an_offset(window):
    assert_right(Q, K, V, window=window)


@pytest.mark.parametrize("cache_index", [None, indices("cpu", 1, 0)])
def test_an_expanded_page_table_is_shared(cache_index):
    table = indices("cpu", 1, 0).expand(2, 2)
    lengths = indices("cpu", 20, 7)
    assert_right(Q, K, V, page_table=table, k_lengths=lengths, cache_index=cache_index)


def test_a_page_table_may_have_no_columns():
    table = indices("cpu", 1, 0).view(2, 1)[:, :0]
    assert not rapt.attention(Q, K, V, page_table=table).any()


@pytest.mark.parametrize("packed", [False, True])
def test_nothing_need_be_appended(packed):
    new = {"k_new": K[:, :0], "v_new": V[:, :0]}
    if packed:
        new = {"k_new": K[0, :0], "v_new": V[0, :0], "new_offsets": indices("cpu", 0, 0, 0)}
    lengths = indices("cpu", 3, 13)
    out = rapt.attention(Q, K, V, k_lengths=lengths, **new)
    assert torch.equal(out, rapt.attention(Q, K, V, k_lengths=lengths))


@pytest.mark.parametrize("convert", [torch.Tensor.detach, torch.Tensor.numpy])
def test_expanded_parts_merge(convert):
    lse = Q[..., 0]
    merged = rapt.merge(convert(Q.expand(2, *Q.shape)), convert(lse.expand(2, *lse.shape)))
    torch.testing.assert_close(torch.as_tensor(merged[0]), Q)
    torch.testing.assert_close(torch.as_tensor(merged[1]), lse + torch.tensor(2.0).log())
