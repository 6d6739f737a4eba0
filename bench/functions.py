"""Times score and mask functions on the CPU, in turns with PyTorch's compiled FlexAttention."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import rapt

HEADS, TOKENS, DIM, ROUNDS = 8, 2048, 64, 7
SLOPES = 2.0 ** -torch.arange(1, HEADS + 1)
TABLE = torch.randn(HEADS, 2 * TOKENS)
DOCUMENTS = torch.arange(TOKENS) // 300
SCORES: dict[str, Callable[..., Any]] = {
    "ALiBi": lambda s, b, h, i, j: s - SLOPES[h] * (i - j).abs(),
    "Softcap": lambda s, b, h, i, j: 30 * torch.tanh(s / 30),
    "Relative table": lambda s, b, h, i, j: s + TABLE[h, i - j + TOKENS],
}
MASKS: dict[str, Callable[..., Any]] = {
    "Window of 256": lambda b, h, i, j: (j <= i) & (i - j < 256),
    "Causal documents": lambda b, h, i, j: (j <= i) & (DOCUMENTS[i] == DOCUMENTS[j]),
    "Prefix of 500": lambda b, h, i, j: (j <= i) | (j < 500),
    "7 x 7 neighbourhood": lambda b, h, i, j: (
        ((i // 64 - j // 64).abs() <= 3) & ((i % 64 - j % 64).abs() <= 3)
    ),
}


def milliseconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def medians(*calls: Callable[[], Any]) -> list[float]:
    rounds = [[milliseconds(call) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def compare(name: str) -> None:
    inputs = [torch.randn(1, HEADS, TOKENS, DIM) for _ in "qkv"]
    mask_mod = MASKS.get(name)
    mask = create_block_mask(mask_mod, None, None, TOKENS, TOKENS, "cpu") if mask_mod else None
    torch.compiler.reset()
    calls = [
        functools.partial(attend, *inputs, SCORES.get(name), mask)
        for attend in (rapt.flex_attention, torch.compile(flex_attention))
    ]
    torch.testing.assert_close(calls[0](), calls[1]())
    own, peer = medians(*calls)
    print(f"| {name} | {own:.0f} | {peer:.0f} | {peer / own:.1f} |")


def main() -> None:
    print("| Function | Rapt | FlexAttention | Ratio |\n|---|---|---|---|")
    for name in SCORES | MASKS:
        compare(name)
    for tokens in (4096, 40960, 409600):
        q, window = torch.randn(1, tokens, 2, DIM), MASKS["Window of 256"]
        (taken,) = medians(functools.partial(rapt.attention, q, q, q, mask_mod=window))
        _, workspace = rapt.plan_forward(q, q, q, mask_mod=window)
        print(f"window, {tokens} tokens: {taken:.1f} ms, {workspace} bytes of workspace")


if __name__ == "__main__":
    main()
