"""The single passes, called by position as diffusers' context parallelism calls them."""

import pytest
import torch

import oracle
import rapt
from flash_calls import int32, normal
from rapt.compat import fa2, fa3

DIM, SCALE = 64, 0.2


def fa2_forward(q, k, v):
    return fa2._wrapped_flash_attn_forward(q, k, v, 0.0, SCALE, False, -1, -1, 0.0, None, False)[:2]


def fa2_backward(*tensors):
    fa2._wrapped_flash_attn_backward(*tensors, 0.0, SCALE, False, -1, -1, 0.0, None, False, None)


def fa3_forward(q, k, v):
    return fa3._flash_attn_forward(q, k, v, *[None] * 20, SCALE, False, -1, -1)[:2]


def fa3_backward(*tensors):
    fa3._flash_attn_backward(*tensors[:6], *[None] * 6, *tensors[6:], SCALE, False, -1, -1, 0.0)


@pytest.mark.parametrize(
    ("forward", "backward"), [(fa2_forward, fa2_backward), (fa3_forward, fa3_backward)]
)
def test_a_ring_of_two_shards(device, forward, backward):
    q, k, v, d_out = normal(device, *[(2, 24, 2, DIM)] * 4, dtype=torch.float32)
    shards = list(zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
    outs, lses = zip(*(forward(q, *shard) for shard in shards), strict=True)
    assert lses[0].shape == (2, 2, 24) and not outs[0].requires_grad
    out, lse = rapt.merge(outs, [x.mT for x in lses])
    gradients = [[torch.empty_like(x) for x in (q, *shard)] for shard in shards]
    for shard, buffers in zip(shards, gradients, strict=True):
        backward(d_out, q, *shard, out, lse.mT.contiguous(), *buffers)
    d_q, d_k, d_v = zip(*gradients, strict=True)
    oracle.Reference(q, k, v, d_out, scale=SCALE).check(
        out=out, lse=lse, d_q=sum(d_q), d_k=torch.cat(d_k, 1), d_v=torch.cat(d_v, 1)
    )


def test_fa3_passes_on_packed_sequences(device):
    q, k, v, d_out = normal(device, *[(40, 2, DIM)] * 4)
    offsets, used = int32(device, [0, 13, 40]), int32(device, [12, 20])
    spans = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "window_size_left": 7}
    buffer, d_q, d_k, d_v = (torch.empty_like(q) for _ in range(4))
    out, lse, _, _ = fa3._flash_attn_forward(
        q, k, v, out_=buffer, seqused_k=used, causal=True, **spans
    )
    fa3._flash_attn_backward(
        d_out, q, k, v, out, lse, sequed_k=used, dq=d_q, dk=d_k, dv=d_v, is_causal=True, **spans
    )
    meaning = {"q_offsets": offsets, "k_offsets": offsets, "k_lengths": used, "window": (7, 0)}
    reference = oracle.Reference(q, k, v, d_out, **meaning)
    reference.check(out=buffer, lse=lse.mT, d_q=d_q, d_k=d_k, d_v=d_v)


@torch.no_grad()
def test_fa3_forward_appends(device):
    q, k_new, v_new, k, v = normal(device, *[(2, 3, 2, DIM)] * 3, *[(3, 20, 2, DIM)] * 2)
    ends, rows, padding = (int32(device, x) for x in ([9, 17], [2, 0], [4, 0]))
    meaning = {"k_starts": padding, "k_lengths": ends - padding, "cache_index": rows}
    reference = oracle.Reference(q, k, v, k_new=k_new, v_new=v_new, **meaning)
    cache = {"seqused_k": ends, "kv_batch_idx": rows, "leftpad_k": padding}
    reference.check(out=fa3._flash_attn_forward(q, k, v, k_new, v_new, **cache)[0], k=k, v=v)
