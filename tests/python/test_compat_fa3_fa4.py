"""FlashAttention-3's and 4's interfaces. Arguments go by position where callers rely on it."""

import pytest
import torch

import oracle
import rapt
from flash_calls import check, int32, into_pages, normal
from rapt.compat import fa3, fa4

DIM = 64
NO_DESCALES = (None, None, None)
MEANING = {"scale": 0.2, "causal": True, "window": (7, 0), "softcap": 3.0}
FA3_TAIL = (0.2, True, None, *NO_DESCALES, (7, -1), 12, 3.0, 2, True, True, 4, True)


def test_fa3_dense(device):
    q, k, v = normal(device, (2, 19, 4, DIM), *[(2, 33, 2, DIM)] * 2)
    out, lse = fa3.flash_attn_func(q, k, v, *FA3_TAIL)
    check(out, q, k, v, lse=lse.mT, chunk=12, **MEANING)
    assert lse.is_contiguous()
    check(fa3.flash_attn_func(q, k, v), q, k, v)


def test_fa3_varlen_with_used_lengths(device):
    q, k, v = normal(device, *[(40, 2, DIM)] * 3)
    offsets, used_q, used_k = (int32(device, x) for x in ([0, 13, 40], [10, 27], [12, 20]))
    out, lse = fa3.flash_attn_varlen_func(
        q, k, v, offsets, offsets, 27, 27, used_q, used_k, *FA3_TAIL
    )
    spans = {"q_offsets": offsets, "k_offsets": offsets, "q_lengths": used_q, "k_lengths": used_k}
    check(out, q, k, v, lse=lse.mT, chunk=12, **MEANING, **spans)


@pytest.mark.parametrize("heads_kv", [4, 2])
def test_fa3_qkvpacked(device, heads_kv):
    q, k, v = normal(device, (2, 19, 4, DIM), *[(2, 19, heads_kv, DIM)] * 2)
    qkv = (torch.stack if heads_kv == 4 else torch.cat)([q, k, v], 2)
    out = fa3.flash_attn_qkvpacked_func(qkv, 0.2, True, *NO_DESCALES, (7, -1), 0, 3.0, False, 4)
    check(out, q, k, v, **MEANING)


def test_fa3_joined_heads_need_their_count():
    with pytest.raises(ValueError, match="num_heads_q=None"):
        fa3.flash_attn_qkvpacked_func(torch.zeros(1, 4, 8, 8))


@torch.no_grad()
def test_fa3_fp8_with_descales(device):
    q, k, v = (x.to(torch.float8_e4m3fn) for x in normal(device, *[(2, 33, 2, DIM)] * 3))
    factors = torch.linspace(0.5, 1.5, 12, device=device).view(3, 2, 2)
    out = fa3.flash_attn_func(q, k, v, None, False, None, *factors)
    assert out.dtype == torch.bfloat16
    check(out, q, k, v, q_descale=factors[0], k_descale=factors[1], v_descale=factors[2])


@torch.no_grad()
def test_latent_attention(device):
    q, k, v, qv = normal(device, (1, 5, 4, DIM), (1, 33, 1, DIM), (1, 33, 1, 256), (1, 5, 4, 256))
    check(fa3.flash_attn_func(q, k, v, qv=qv), q, k, v, qv=qv)
    out, lse = fa4.flash_attn_func(q, k, v, qv, return_lse=True)
    check(out, q, k, v, lse=lse, qv=qv)  # with qv, the original's LSE has the heads last
    check(fa4.flash_attn_func(None, None, v, qv)[0], qv, v, v)


@torch.no_grad()
def test_fa3_kvcache_with_ragged_queries_and_pages(device):
    q, k, v, k_new, v_new, angles = normal(
        device, (7, 4, DIM), *[(2, 40, 2, DIM)] * 2, *[(7, 2, DIM)] * 2, (40, 32)
    )
    (k, table), (v, _) = into_pages(k, 4), into_pages(v, 4)
    offsets, lengths, turns = (int32(device, x) for x in ([0, 1, 7], [30, 9], [3, 20]))
    cos, sin = angles.cos(), angles.sin()
    meaning = {"q_offsets": offsets, "new_offsets": offsets, "k_lengths": lengths, **MEANING}
    meaning |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_positions": turns}
    reference = oracle.Reference(q, k, v, k_new=k_new, v_new=v_new, page_table=table, **meaning)
    metadata = fa3.get_scheduler_metadata(2, 6, 40, 4, 2, DIM, lengths)
    cache = (k, v, k_new, v_new, None, cos, sin, lengths, None, None, table)
    scores = (*NO_DESCALES, 0.2, True, (7, -1), 0, 3.0)
    out, lse, _, _ = fa3.flash_attn_with_kvcache(
        q, *cache, offsets, offsets, 6, turns, *scores, False, metadata, 0, None, 0, True
    )
    reference.check(out=out, lse=lse.mT, k=k, v=v)


@torch.no_grad()
def test_fa3_combine(device):
    q, k, v = normal(device, (2, 5, 2, DIM), *[(2, 30, 2, DIM)] * 2, dtype=torch.float32)
    shards = zip(k.chunk(3, 1), v.chunk(3, 1), strict=True)
    parts = [fa3.flash_attn_func(q, *shard, return_attn_probs=True) for shard in shards]
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT)
    check(out, q, k, v, lse=lse)
    buffer = torch.empty_like(out, dtype=torch.float16)
    assert fa3.flash_attn_combine(outs, lses.mT, buffer)[0] is buffer
    torch.testing.assert_close(buffer, out.half())


def test_fa4_dense_with_a_sink(device):
    q, k, v, sinks = normal(device, (2, 19, 4, DIM), *[(2, 33, 2, DIM)] * 2, (4,))
    out, lse = fa4.flash_attn_func(q, k, v, None, None, 0.2, True, (7, None), sinks, 3.0, 2)
    check(out, q, k, v, lse=lse.mT, sinks=sinks, **MEANING)
    assert not lse.requires_grad
    assert fa4.flash_attn_func(q.detach(), k.detach(), v.detach())[1] is None


def test_fa4_varlen_with_packed_queries_and_padded_keys(device):
    q, k, v = normal(device, (12, 2, DIM), *[(2, 33, 2, DIM)] * 2)
    offsets, used_q, used_k = (int32(device, x) for x in ([0, 5, 12], [4, 7], [33, 20]))
    spans = (offsets, None, 7, None, 20, used_q, used_k)
    out, _ = fa4.flash_attn_varlen_func(
        q, k, v, None, *spans, None, None, 0.2, True, (7, None), None, 3.0
    )
    check(out, q, k, v, q_offsets=offsets, q_lengths=used_q, k_lengths=used_k, **MEANING)


@pytest.mark.parametrize(
    ("causal", "window_size", "meaning"),
    [
        (False, (-1, -1), {}),
        (False, (-1, 0), {}),
        (True, (-1, -1), {"causal": True}),
        (False, (None, 0), {"causal": True}),
        (False, (None, -2), {"window": (None, -2)}),
        (False, (-2, 5), {"window": (-2, 5)}),
    ],
)
def test_fa4_windows(device, causal, window_size, meaning):
    q, k, v = normal(device, *[(1, 20, 1, DIM)] * 3)
    out, _ = fa4.flash_attn_func(q, k, v, causal=causal, window_size=window_size)
    check(out, q, k, v, **meaning)


def test_fa4_block_lists(device):
    q, k, v = normal(device, (1, 256, 1, DIM), *[(1, 300, 1, DIM)] * 2)
    partial = int32(device, [[[1, 0]]]), int32(device, [[[[2, 0, 0], [1, 0, 0]]]])
    full = int32(device, [[[1, 2]]]), int32(device, [[[[0, 1, 1], [2, 1, 0]]]])
    lists = (*partial, *full, None, None, (128, 128))
    seen = torch.tensor([[True, False, True], [False, True, True]], device=device)
    out, _ = fa4.flash_attn_func(q, k, v, block_sparse_tensors=lists)
    check(out, q, k, v, block_mask=seen, block_size=128)
    with pytest.raises(ValueError, match="block_size"):
        fa4.flash_attn_func(q, k, v, block_sparse_tensors=lists[:4])
    out, _ = fa4.flash_attn_varlen_func(q, k, v, block_sparse_tensors=lists)
    check(out, q, k, v, block_mask=seen, block_size=128)


def test_fa4_block_lists_of_packed_sequences(device):
    """The sequences have 2 x 3, 0 x 1 and 1 x 2 blocks of 16 queries and 8 keys."""
    q, k, v = normal(device, (30, 2, DIM), *[(40, 2, DIM)] * 2)
    offsets = {
        "q_offsets": int32(device, [0, 20, 20, 30]),
        "k_offsets": int32(device, [0, 22, 25, 40]),
    }
    partial = int32(device, [[1, 0, 1]]), int32(device, [[2, 9, 9, 0, 0, 0, 1, 0]])
    full = int32(device, [[1, 2, 0]]), int32(device, [[0, 1, 1, 2, 1, -1, 0, 0]])
    lists = (*partial, *full, int32(device, [0, 2, 2, 3]), int32(device, [0, 6, 6, 8]), (16, 8))
    seen = torch.zeros(30, 40, dtype=torch.bool, device=device)
    seen[:16, :8] = seen[:16, 16:22] = seen[16:20, 8:22] = seen[20:, 33:] = True
    packing = {"cu_seqlens_q": offsets["q_offsets"], "cu_seqlens_k": offsets["k_offsets"]}
    out, _ = fa4.flash_attn_varlen_func(q, k, v, block_sparse_tensors=lists, **packing)
    check(out, q, k, v, mask=seen, **offsets)
    with pytest.raises(ValueError, match="cu_total_m_blocks"):
        fa4.flash_attn_varlen_func(q, k, v, block_sparse_tensors=lists[:4], **packing)


@pytest.mark.parametrize("function", [fa4.flash_attn_func, fa4.flash_attn_varlen_func])
@pytest.mark.parametrize(
    "name",
    ["score_mod", "score_mod_bwd", "mask_mod", "aux_tensors", "aux_scalars", "gather_kv_indices"],
)
def test_fa4_refuses_what_it_cannot_honour(function, name):
    x = torch.zeros(1, 4, 1, 8)
    with pytest.raises(rapt.UnsupportedError, match=f"^{name} is not supported"):
        function(x, x, x, **{name: [x]})
