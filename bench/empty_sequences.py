"""Times packed documents whose offsets are padded with empty sequences, beside the real offsets.

A program of fixed shapes must leave room for one document a token: python bench/empty_sequences.py
"""

import torch

import rapt
from rapt.bench._timing import Method, take_turns

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DOCUMENTS = (37, 2500, 130, 911, 1024, 64, 1500, 257, 750, 700, 19, 300)


def compare(heads: int, kv_heads: int, dim: int, lengths: list[int]) -> None:
    tokens = sum(lengths)
    q, k, v = (
        torch.randn(tokens, n, dim, device=DEVICE, dtype=torch.bfloat16)
        for n in (heads, kv_heads, kv_heads)
    )
    real = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    padded = torch.cat([real, real[-1:].expand(tokens - len(lengths))])
    works = {}
    for name, offsets in (("real", real), ("padded", padded)):
        o = {"q_offsets": offsets, "k_offsets": offsets, "causal": True}
        f = rapt.forward(q, k, v, stats=True, **o)
        rapt.backward(q, q, k, v, f.out, stats=f.stats, **o)
        works[f"fwd {name}"] = lambda o=o: rapt.forward(q, k, v, stats=True, **o)
        works[f"bwd {name}"] = lambda o=o, f=f: rapt.backward(q, q, k, v, f.out, stats=f.stats, **o)
    seconds = take_turns(works, Method(rounds=5), DEVICE)
    for name in ("fwd", "bwd"):
        first, second = seconds[f"{name} real"] * 1e3, seconds[f"{name} padded"] * 1e3
        shape = f"{tokens} x {heads}/{kv_heads} x {dim} {name}"
        print(f"{shape:28}{first:9.3f}{second:9.3f}{second / first:9.2f}")


def main() -> None:
    print(f"{'milliseconds':28}{'real':>9}{'padded':>9}{'ratio':>9}")
    if DEVICE.type == "cpu":
        compare(4, 2, 64, [n // 4 for n in DOCUMENTS])
        return
    compare(16, 16, 64, list(DOCUMENTS))
    compare(32, 8, 128, list(DOCUMENTS))
    compare(32, 8, 128, [4 * n for n in DOCUMENTS])


if __name__ == "__main__":
    main()
