"""Times attention over each query's own blocks of keys on a GPU, in turns with dense causal."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import rapt

ROUNDS, PICKS, DIM = 7, 16, 128


class Shape(NamedTuple):
    tokens: int
    heads: int
    kv_heads: int
    block: int


SHAPES = (
    Shape(65536, 64, 4, 64),
    Shape(65536, 64, 4, 128),
    Shape(65536, 32, 8, 64),
    Shape(16384, 64, 4, 64),
)


def best_blocks(shape: Shape, merit: torch.Tensor) -> torch.Tensor:
    """Each query's PICKS best blocks among those up to its own, or all of them and then -1."""
    own = torch.arange(shape.tokens, device="cuda")[:, None, None] // shape.block
    later = torch.arange(merit.shape[-1], device="cuda") > own
    best, blocks = merit.masked_fill(later, -torch.inf).topk(PICKS)
    return blocks.masked_fill(best.isneginf(), -1).int()[None]


def noise(shape: Shape, queries: int) -> torch.Tensor:
    return torch.randn(queries, shape.kv_heads, shape.tokens // shape.block, device="cuda")


def uniform(shape: Shape) -> torch.Tensor:
    return best_blocks(shape, noise(shape, shape.tokens))


def clustered(shape: Shape) -> torch.Tensor:
    """As in NSA, a query always has the first block and its two latest. Among the rest, some blocks
    are popular, recent ones are likelier, and 32 queries in a row have similar tastes."""
    blocks = torch.arange(shape.tokens // shape.block, device="cuda")
    age = torch.arange(shape.tokens, device="cuda")[:, None, None] // shape.block - blocks
    shared = noise(shape, 1) + noise(shape, shape.tokens // 32).repeat_interleave(32, 0)
    merit = noise(shape, shape.tokens) + shared - age.clamp(min=1).log() / 2
    return best_blocks(shape, merit.masked_fill((blocks == 0) | (age < 2), torch.inf))


def inputs_of(shape: Shape) -> list[torch.Tensor]:
    """q, k, v and d_out."""
    heads = (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    return [torch.randn(1, shape.tokens, n, DIM, device="cuda").bfloat16() for n in heads]


def passes(inputs: list[torch.Tensor], **options: Any) -> Callable[[], tuple[float, float]]:
    """A function that runs forward and backward, and returns the milliseconds of each."""
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]

    def timed() -> tuple[float, float]:
        start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        start.record()
        out = rapt.attention(*leaves, causal=True, **options)
        middle.record()
        torch.autograd.grad(out, leaves, inputs[3])
        end.record()
        end.synchronize()
        return start.elapsed_time(middle), middle.elapsed_time(end)

    return timed


def compare(shape: Shape) -> None:
    inputs = inputs_of(shape)
    calls = {"dense": passes(inputs)}
    for choose in (uniform, clustered):
        calls[choose.__name__] = passes(inputs, key_indices=choose(shape), key_block=shape.block)
    _, *rounds = ({name: call() for name, call in calls.items()} for _ in range(1 + ROUNDS))
    medians = {
        name: [statistics.median(times[name][n] for times in rounds) for n in (0, 1)]
        for name in calls
    }
    for name, (forward, backward) in medians.items():
        ratio = sum(medians["dense"]) / (forward + backward)
        sizes = f"{shape.tokens} | {shape.heads} on {shape.kv_heads} | {shape.block}"
        print(f"| {sizes} | {name} | {forward:.1f} | {backward:.1f} | {ratio:.1f} |")


def main() -> None:
    print("| Tokens | Heads | Block | Choice | Forward | Backward | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for shape in SHAPES:
        compare(shape)


if __name__ == "__main__":
    main()
