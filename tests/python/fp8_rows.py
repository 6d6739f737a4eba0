"""DeepSeek's fp8 cache rows, as (pages, page size, 1, bytes) of uint8. It shares no code with the
library."""

import torch

# By the bytes in a row: the values in e4m3, and how many of them share a scale.
FORMATS = {656: (512, 128), 584: (448, 64)}
VALUE_DIM = 512


def dim_of(size):
    return FORMATS[size][0] + 64


def parts(cache):
    """Views of each token's bytes of e4m3, of scales and of bf16."""
    rows = cache[..., 0, :]
    if cache.shape[-1] == 656:
        return rows.split((512, 16, 128), -1)
    tokens = cache.shape[-3]
    values, scales = rows.flatten(-2).split((576 * tokens, 8 * tokens), -1)
    narrow, wide = values.unflatten(-1, (tokens, 576)).split((448, 128), -1)
    return narrow, scales.unflatten(-1, (tokens, 8))[..., :7], wide


def pack(keys, size):
    """Scales are powers of two, as in DeepSeek's own caches."""
    count, group = FORMATS[size]
    groups = keys[..., 0, :count].double().unflatten(-1, (-1, group))
    exponents = (groups.abs().amax(-1) / 448).clamp(min=1e-4).log2().ceil()
    cache = torch.zeros((*keys.shape[:-1], size), dtype=torch.uint8, device=keys.device)
    narrow, scales, wide = parts(cache)
    scaled = (groups / exponents.exp2()[..., None]).flatten(-2)
    narrow.copy_(scaled.to(torch.float8_e4m3fn).view(torch.uint8))
    scales.copy_(exponents.exp2().float().view(torch.uint8) if size == 656 else exponents + 127)
    wide.copy_(keys[..., 0, count:].bfloat16().contiguous().view(torch.uint8))
    return cache


def unpack(cache):
    """The keys, in float64."""
    narrow, scales, wide = (x.contiguous() for x in parts(cache))
    is_656 = cache.shape[-1] == 656
    scales = scales.view(torch.float32).double() if is_656 else (scales.double() - 127).exp2()
    factors = scales.repeat_interleave(FORMATS[cache.shape[-1]][1], -1)
    narrow = narrow.view(torch.float8_e4m3fn).double() * factors
    return torch.cat((narrow, wide.view(torch.bfloat16).double()), -1)[..., None, :]
