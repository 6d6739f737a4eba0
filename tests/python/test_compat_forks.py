"""The calls that vLLM and SGLang make to their forks of FlashAttention-3."""

import pytest
import torch

import rapt
from flash_calls import check, int32, into_pages, normal
from rapt.compat import fa3

DIM = 64


@pytest.fixture
def batch(device):
    """A prefill and a decode over pages, and what that means."""
    q, k, v, sinks = (x.detach() for x in normal(device, (7, 4, DIM), *[(2, 40, 2, DIM)] * 2, (4,)))
    (k, table), (v, _) = into_pages(k, 16), into_pages(v, 16)
    offsets, lengths = int32(device, [0, 6, 7]), int32(device, [9, 33])
    meaning = {"q_offsets": offsets, "k_lengths": lengths, "page_table": table}
    return q, k, v, meaning | {"causal": True, "sinks": sinks}


@pytest.mark.parametrize(
    ("window_size", "window"), [(None, None), ([-1, -1], None), ([4, 0], (4, 0))]
)
def test_vllm(batch, window_size, window):
    q, k, v, meaning = batch
    buffer = q.new_full((9, 4, DIM), torch.nan)
    unused_factors = torch.tensor(3.0, device=q.device).expand(2, 2)
    out, lse = fa3.flash_attn_varlen_func(
        q=q,
        k=k,
        v=v,
        out=buffer[:7],
        cu_seqlens_q=meaning["q_offsets"],
        max_seqlen_q=6,
        seqused_k=meaning["k_lengths"],
        max_seqlen_k=33,
        causal=True,
        alibi_slopes=None,
        window_size=window_size,
        block_table=meaning["page_table"],
        softcap=0,
        scheduler_metadata=None,
        fa_version=3,
        q_descale=unused_factors,
        k_descale=unused_factors,
        v_descale=unused_factors,
        num_splits=32,
        s_aux=meaning["sinks"],
        cp_world_size=1,
        mask_mod=None,
        return_softmax_lse=True,
    )
    assert out.data_ptr() == buffer.data_ptr() and buffer[7:].isnan().all()
    check(buffer[:7], q, k, v, lse=lse.mT, window=window, **meaning)


def test_sglang_with_offsets_for_keys_that_it_does_not_append(batch):
    q, k, v, meaning = batch
    buffer, before = torch.empty_like(q), k.clone()
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q=q,
        k_cache=k,
        v_cache=v,
        page_table=meaning["page_table"],
        cache_seqlens=meaning["k_lengths"],
        cu_seqlens_q=meaning["q_offsets"],
        cu_seqlens_k_new=int32(q.device, [0, 9, 42]),
        max_seqlen_q=6,
        max_seqlen_k=33,
        causal=True,
        window_size=(-1, -1),
        attention_chunk=None,
        sinks=meaning["sinks"],
        ver=3,
        out=buffer,
        return_softmax_lse=True,
    )
    assert out is buffer
    check(out, q, k, v, lse=lse.mT, **meaning)
    torch.testing.assert_close(k, before, rtol=0, atol=0, equal_nan=True)


def test_pages_whose_lengths_are_offsets(batch):
    q, k, v, meaning = batch
    tail = {"causal": True, "sinks": meaning["sinks"], "page_table": meaning["page_table"]}
    out = fa3.flash_attn_varlen_func(
        q, k, v, meaning["q_offsets"], int32(q.device, [0, 9, 42]), **tail
    )
    check(out, q, k, v, **meaning)


@torch.no_grad()
def test_scores_from_the_latent_part_alone(device):
    q, v, qv = normal(device, (1, 5, 4, DIM), (1, 33, 1, 256), (1, 5, 4, 256))
    check(fa3.flash_attn_with_kvcache(q, None, v, qv=qv, only_qv=True), qv, v, v)


def test_out_carries_the_gradient(device):
    q, k, v, sinks = normal(device, *[(1, 20, 2, DIM)] * 3, (2,))
    buffer = torch.empty_like(q)
    assert fa3.flash_attn_func(q, k, v, s_aux=sinks, out=buffer) is buffer
    check(buffer, q, k, v, sinks=sinks)


@pytest.mark.parametrize(
    ("keywords", "error", "text"),
    [
        ({"cp_world_size": 2}, rapt.UnsupportedError, "cp_world_size"),
        ({"rel_bias": torch.zeros(3)}, rapt.UnsupportedError, "rel_bias"),
        ({"sink": None}, TypeError, "unexpected keyword argument 'sink'"),
        ({"sinks": torch.zeros(1), "s_aux": torch.zeros(1)}, TypeError, "sinks and s_aux"),
        ({"cu_seqlens_k": None}, ValueError, "seqused_k"),
        ({"cu_seqlens_q": 4}, TypeError, "by name"),
        ({"out": torch.zeros(3, 1, 8)}, ValueError, "out"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keywords, error, text):
    x, offsets = torch.zeros(4, 1, 8), int32("cpu", [0, 4])
    with pytest.raises(error, match=text):
        fa3.flash_attn_varlen_func(
            x, x, x, **{"cu_seqlens_q": offsets, "cu_seqlens_k": offsets} | keywords
        )
