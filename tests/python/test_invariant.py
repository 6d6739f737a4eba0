"""In invariant mode a token's bits do not depend on how it was batched, chunked or paged."""

import pytest
import torch

import oracle
import rapt
from caches import (
    dense_cache,
    device_or_emulator,  # noqa: F401
    indices,
    normal,
    offsets_of,
    paged,
)
from targets import EMULATING, SLOW

TOKENS, HEADS, KV_HEADS = 300, 4, 2

SETTINGS = {
    "plain": (128, torch.bfloat16, {}),
    "window": (64, torch.float16, {"window": (150, None), "softcap": 30.0}),
    "fp32": (64, torch.float32, {}),
}


class Prompt:
    """One sequence, and the bits of prefilling it whole and alone."""

    def __init__(self, device, dim, dtype, options):
        self.device, self.options = device, {"causal": True, "invariant": True, **options}
        self.q, self.k, self.v = (
            normal(1, TOKENS, heads, dim, device=device, dtype=dtype)
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        )
        # Scores that jump make a kernel rescale, in some rows and not in their neighbours.
        self.q[:, ::7] *= 8
        self.k[:, 200::31] *= 6
        self.out, self.lse = self.attend(self.q, self.k, self.v)

    def attend(self, q, k, v, **options):
        return rapt.attention(q, k, v, return_lse=True, **self.options, **options)

    def assert_same(self, tokens, out, lse):
        assert torch.equal(out, self.out[0, tokens]) and torch.equal(lse, self.lse[0, tokens])

    def among_others(self, lengths, place):
        caches = [
            dense_cache(lengths, max(lengths), *x.shape[2:], self.device, x.dtype)
            for x in (self.k, self.v)
        ]
        for cache, own in zip(caches, (self.k, self.v), strict=True):
            cache[place, : lengths[place]] = own[0, : lengths[place]]
        return caches


@pytest.fixture(params=SETTINGS)
def prompt(request, device):
    return Prompt(device, *SETTINGS[request.param])


def test_the_result_is_right(prompt):
    reference = oracle.Reference(prompt.q, prompt.k, prompt.v, **prompt.options)
    reference.check(out=prompt.out, lse=prompt.lse)


def test_packed_among_63_others(prompt):
    lengths = torch.randint(40, (64,)).tolist()
    lengths[20] = TOKENS
    own = slice(sum(lengths[:20]), sum(lengths[:21]))
    packed = []
    for x in (prompt.q, prompt.k, prompt.v):
        packed.append(normal(sum(lengths), *x.shape[2:], device=prompt.device, dtype=x.dtype))
        packed[-1][own] = x[0]
    offsets = offsets_of(lengths, prompt.device)
    out, lse = prompt.attend(*packed, q_offsets=offsets, k_offsets=offsets)
    prompt.assert_same(slice(None), out[own], lse[own])


@pytest.mark.parametrize("chunk", [1, 37, 128])
def test_in_chunks_and_token_by_token(prompt, chunk):
    for start in range(0, TOKENS, max(chunk, 23) if EMULATING and not SLOW else chunk):
        tokens = slice(start, start + chunk)
        keys = slice(0, start + chunk)
        out, lse = prompt.attend(prompt.q[:, tokens], prompt.k[:, keys], prompt.v[:, keys])
        prompt.assert_same(tokens, out[0], lse[0])


@pytest.mark.parametrize("page_size", [None, 1, 16, 48, 256])
@pytest.mark.parametrize("tokens", [slice(0, 300), slice(130, 171), slice(257, 258)])
def test_in_a_mixed_batch_over_a_cache(prompt, tokens, page_size):
    device, count = prompt.device, tokens.stop - tokens.start
    queries, lengths = [1, 70, count, 3], [500, 70, tokens.stop, 11]
    k, v = prompt.among_others(lengths, 2)
    options = {"q_offsets": offsets_of(queries, device), "k_lengths": indices(lengths, device)}
    if page_size:
        k, v, options["page_table"] = paged(k, v, page_size, lengths)
    q = normal(sum(queries), *prompt.q.shape[2:], device=device, dtype=k.dtype)
    q[71:-3] = prompt.q[0, tokens]
    out, lse = prompt.attend(q, k, v, **options)
    prompt.assert_same(tokens, out[71:-3], lse[71:-3])


def test_after_left_padding(prompt):
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 0, 13, 0)) for x in (prompt.k, prompt.v))
    out, lse = prompt.attend(prompt.q[:, -5:], k, v, k_starts=indices([13], prompt.device))
    prompt.assert_same(slice(-5, None), out[0], lse[0])


@pytest.mark.parametrize("resources", [{"threads": 1}, {"reserved_sms": 100}])
def test_with_fewer_processors(prompt, resources):
    out, lse = prompt.attend(prompt.q[:, -1:], prompt.k, prompt.v, **resources)
    prompt.assert_same(slice(-1, None), out[0], lse[0])


@pytest.mark.parametrize("window", [None, (1100, None)], ids=["whole", "window"])
def test_long_fp8_rows(device, window):
    """Hopper moves fp8's sums aside every thousand keys or so, wherever a row's tile starts."""
    q, k, v = (normal(1, 2500, 1, 128, device=device, dtype=torch.float8_e4m3fn) for _ in "qkv")
    options = {"causal": True, "invariant": True, "window": window, "out_dtype": torch.float32}
    whole = rapt.attention(q, k, v, **options)
    for start, stop in [(1000, 1001), (1111, 2345), (2100, 2101), (2345, 2500)]:
        part = rapt.attention(q[:, start:stop], k[:, :stop], v[:, :stop], **options)
        assert torch.equal(part, whole[:, start:stop])


@pytest.mark.parametrize("window", [None, (700, None)], ids=["whole", "window"])
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_long_row_is_the_same_in_one_block_or_shared_between_many(device, cache_dtype, window):
    """Hopper folds fixed chunks of keys, of growing size, in one order."""
    keys = 1700 if EMULATING else 20000
    q = normal(1, 200, 2, 64, device=device, dtype=torch.bfloat16) * 4
    k, v = (normal(1, keys, 1, 64, device=device, dtype=cache_dtype) for _ in "kv")
    options = {"causal": True, "invariant": True, "window": window, "return_lse": True}
    options |= {"out_dtype": torch.float32, "sinks": torch.ones(2, device=device)}
    whole = rapt.attention(q, k, v, reserved_sms=1000, **options)
    for start, stop in [(0, 1), (30, 170), (199, 200)]:
        seen = slice(0, keys - 200 + stop)
        part = rapt.attention(q[:, start:stop], k[:, seen], v[:, seen], **options)
        assert all(torch.equal(x, y[:, start:stop]) for x, y in zip(part, whole, strict=True))
