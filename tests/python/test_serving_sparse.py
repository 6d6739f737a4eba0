"""Decoding under any kind of mask reads only the tiles that some query may see."""

import pytest
import torch

import rapt
from functions import Written
from guarded import Call
from samples import int32
from targets import compare

HEADS, KV_HEADS, DIM, PAGE, BLOCK = 4, 2, 32, 16, 512
LENGTHS = (4700, 600, 2100)
# The blocks that each sequence sees. The second sees none.
SHOWN = torch.zeros(3, 10, dtype=torch.bool)
SHOWN[0, [0, 3, 4, 9]] = SHOWN[2, 2] = True
MASKS = {
    "mask": {"mask": SHOWN.repeat_interleave(BLOCK, 1)[:, None, None]},
    "block_mask": {"block_mask": SHOWN[:, None, None], "block_size": BLOCK},
    "mask_mod": {
        "mask_mod": Written(
            "shown[b][kv_idx / 512]", lambda c: c.read("shown", c.b, c.kv_idx // BLOCK)
        ),
        "captured": {"shown": SHOWN},
    },
}


def cache(lengths):
    generator = torch.Generator().manual_seed(0)
    table = (
        torch.randperm(3 * -(-max(lengths) // BLOCK) * BLOCK // PAGE, generator=generator)
        .int()
        .view(3, -1)
    )
    k, v = torch.randn(2, table.numel(), PAGE, KV_HEADS, DIM, generator=generator).bfloat16()
    return k, v, {"page_table": table, "k_lengths": int32(*lengths), "causal": True}


@pytest.mark.parametrize("name", MASKS)
def test_far_hidden_values_are_not_read(target, name):
    """A NaN in V would spoil the sums if it were read. None lies within a tile of a shown key."""
    k, v, options = cache(LENGTHS)
    q = torch.randn(3, 2, HEADS, DIM).bfloat16()
    options |= MASKS[name]
    reference = target.exact(q, k, v, **options)
    pages = SHOWN.repeat_interleave(BLOCK // PAGE, 1)[:, None].float()
    is_near = torch.max_pool1d(pages, 33, stride=1, padding=16)[:, 0].bool()
    is_near[1] = True  # Hopper's prefill kernel takes one step even where nothing is shown
    spoilt = v.index_fill(0, options["page_table"][~is_near].long(), torch.nan)
    compare(reference, target.results(Call(q, k, spoilt, **options)))


@pytest.mark.parametrize(("heads", "queries"), [(4, 1), (6, 5), (128, 1)])
def test_small_blocks_that_differ_by_head_and_query(target, heads, queries):
    k, v, options = cache((500, 30, 260))
    q = torch.randn(3, queries, heads, DIM).bfloat16()
    draws = torch.rand(3, heads, -(-queries // 2), 13, generator=torch.manual_seed(0))
    target.check(q, k, v, block_mask=draws < 0.6 / heads, block_size=(2, 40), **options)


@pytest.mark.parametrize(("start", "step"), [(0, 1), (3, 1), (0, 2)])
def test_one_kept_byte_shows_its_tile(target, start, step):
    """Each query of each head keeps one key, in rows that are aligned, unaligned or strided."""
    k, v, options = cache((500, 30, 260))
    q = torch.randn(3, 2, HEADS, DIM).bfloat16()
    places = torch.rand(3, HEADS, 2, 1) * (options["k_lengths"] - 1).view(3, 1, 1, 1)
    places[0, :, 0, 0] = torch.tensor([0, 127, 128, 498])
    mask = torch.arange(512) == places.long()
    rows = torch.zeros(3, HEADS, 2, 1040, dtype=torch.bool, device=target.device)
    view = rows[..., start::step][..., :512].copy_(mask)
    moved = {name: x.to(target.device) if torch.is_tensor(x) else x for name, x in options.items()}
    inputs = [x.to(target.device) for x in (q, k, v)]
    out = rapt.attention(*inputs, mask=view, kernels=target.kernels, **moved)
    target.exact(q, k, v, mask=mask, **options).check(out=out)
