"""Times top-k latent attention on a GPU: backward, and decoding from DeepSeek's fp8 rows.

Each query has 128 heads and lists 2048 keys at random. `python -m rapt.bench modern --only latent`
times the forward pass and dense decoding, beside their peers.
"""

import argparse
import functools
from collections.abc import Callable

import torch

import rapt
from rapt.bench._timing import Method, as_graph, take_turns

HEADS, DIM, DIM_V, LISTED, PAGE = 128, 576, 512, 2048, 64
PAIR_FLOPS = 2.0 * HEADS * LISTED  # of one column, for one query
DEVICE = torch.device("cuda")

normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=DEVICE)

Timed = tuple[Callable[[], object], float]


def lists(*queries: int, keys: int) -> torch.Tensor:
    return torch.rand(*queries, 1, keys, device=DEVICE).topk(LISTED).indices.int()


def backward(keys: int, join_d_v: bool, kernels: str | None) -> Timed:
    q, k = normal(2048, HEADS, DIM), normal(keys, 1, DIM)
    options = {"key_indices": lists(len(q), keys=keys), "join_d_v": join_d_v}
    saved = rapt.forward(q, k, k[..., :DIM_V], stats=True, **options)
    tensors = normal(saved.out.shape), q, k, k[..., :DIM_V], saved.out
    call = functools.partial(rapt.backward, *tensors, stats=saved.stats, kernels=kernels, **options)
    return call, len(q) * PAIR_FLOPS * (3 * DIM + 2 * DIM_V)


def decoding(batch: int, tokens: int, keys: int) -> Timed:
    """The lists reach several times more of the cache than L2 holds."""
    cache = torch.empty(batch * keys // PAGE, PAGE, 1, 656, dtype=torch.uint8, device=DEVICE)
    slots = torch.arange(batch * keys, device=DEVICE)
    rapt.store(normal(len(slots), 1, DIM), None, cache, None, slots)
    call = functools.partial(
        rapt.attention,
        normal(batch, tokens, HEADS, DIM),
        cache,
        cache,
        page_table=torch.randperm(len(cache), device=DEVICE).int().view(batch, -1),
        k_lengths=torch.full((batch,), keys, dtype=torch.int32, device=DEVICE),
        key_indices=lists(batch, tokens, keys=keys),
    )
    return as_graph([call] * 4), 4 * batch * tokens * PAIR_FLOPS * (DIM + DIM_V)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", help="settings for backward")
    kernels = parser.parse_args().kernels
    rows: dict[str, Callable[[], Timed]] = {
        "Backward, 32k keys, `join_d_v`": lambda: backward(32768, True, kernels),
        "Backward, 8k keys, `join_d_v`": lambda: backward(8192, True, kernels),
        "Backward, 32k keys": lambda: backward(32768, False, kernels),
        "Decoding, 128 x 2 tokens": lambda: decoding(128, 2, 8192),
        "Decoding, 128 x 1 token": lambda: decoding(128, 1, 8192),
    }
    print(f"| On {torch.cuda.get_device_name()} | TFLOP/s |\n|---|--:|")
    for name, make in rows.items():
        call, flops = make()
        call()
        print(f"| {name} | {flops / take_turns({name: call}, Method(), DEVICE)[name] / 1e12:.0f} |")


if __name__ == "__main__":
    main()
