"""Times attention's higher derivatives on a GPU, in bf16, with the implementations taking turns.

    python bench/derivatives.py

The first table has torch.func.jvp beside the plain forward pass and, if it is installed, the
jvp-flash-attention package. The second has a gradient penalty beside unfused attention. Each
result is first checked against Rapt's.
"""

import argparse
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import rapt
from rapt.bench._timing import Method, Work, take_turns

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
MOST_RELATIVE_ERROR = 0.05


def normal(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    return tuple(torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in "qkv")


def check(works: dict[str, Callable[[], Any]]) -> None:
    expected = works["rapt"]()
    for name, work in works.items():
        for got, own in zip(work(), expected, strict=True):
            error = float((got.float() - own.float()).norm() / own.float().norm())
            if not error <= MOST_RELATIVE_ERROR:
                raise SystemExit(f"{name} differs from Rapt by {error:.3g} of its norm")


def peers(causal: bool) -> dict[str, Attend]:
    """The package's two kernels. The table shows the faster."""
    if importlib.util.find_spec("jvp_flash_attention") is None:
        return {}
    attend = importlib.import_module("jvp_flash_attention.jvp_attention").JVPAttn.fwd_dual
    return {
        f"peer, TMA {tma}": functools.partial(attend, causal=causal, USE_TMA=tma)
        for tma in (True, False)
    }


def time_jvp(args: argparse.Namespace, dim: int, causal: bool) -> str:
    shape = (args.batch, args.width // dim, args.tokens, dim)
    inputs, tangents = normal(shape, args.device), normal(shape, args.device)
    own = functools.partial(rapt.attention, causal=causal, heads_first=True)
    works: dict[str, Work] = {
        name: functools.partial(torch.func.jvp, attend, inputs, tangents)
        for name, attend in ({"rapt": own} | peers(causal)).items()
    }
    check(works)
    works["forward"] = functools.partial(own, *inputs)
    works["forward"]()
    seconds = take_turns(works, Method(args.rounds), args.device)
    forward, jvp = seconds.pop("forward"), seconds.pop("rapt")
    products = 12 * args.batch * args.width * args.tokens**2 / (2 if causal else 1)
    peer = f"{1e3 * min(seconds.values()):.2f}" if seconds else "not installed"
    return (
        f"| {dim} | {'causal' if causal else 'none'} | {1e3 * forward:.2f} | {1e3 * jvp:.2f} "
        f"| {jvp / forward:.2f} | {products / jvp / 1e12:.0f} | {peer} |"
    )


def unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v


def math_backend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(q, k, v)


def penalty(attend: Attend, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The gradients of a loss, plus the squared norm of that loss's own gradients."""
    loss = attend(*inputs).square().sum()
    gradients = torch.autograd.grad(loss, inputs, create_graph=True)
    return torch.autograd.grad(sum((g.square().sum() for g in gradients), loss), inputs)


def peak_mib(work: Work, device: torch.device) -> float:
    if device.type != "cuda":
        return float("nan")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def time_penalty(args: argparse.Namespace, dim: int) -> str:
    shape = (1, args.penalty_heads, 2 * args.tokens, dim)
    inputs = tuple(x.requires_grad_() for x in normal(shape, args.device))
    own = functools.partial(rapt.attention, heads_first=True)
    attends: dict[str, Attend] = {"rapt": own, "unfused": unfused, "math": math_backend}
    works: dict[str, Work] = {n: functools.partial(penalty, f, inputs) for n, f in attends.items()}
    check(works)
    seconds = take_turns(works, Method(args.rounds), args.device)
    cells = [f"{1e3 * seconds[n]:.1f} ms, {peak_mib(works[n], args.device):.0f} MiB" for n in works]
    return f"| {dim} | {' | '.join(cells)} | {seconds['unfused'] / seconds['rapt']:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=4096, help="the penalty has twice as many")
    parser.add_argument("--batch", type=int, default=4, help="of the JVP")
    parser.add_argument("--width", type=int, default=2048, help="the JVP's heads times their dim")
    parser.add_argument("--penalty-heads", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", type=torch.device, default="cuda")
    args = parser.parse_args()
    if args.device.type == "cuda":
        print(torch.cuda.get_device_name(args.device), end="\n\n")
    print("| Head dim | Mask | Forward, ms | JVP, ms | Ratio | TFLOP/s | jvp-flash-attention, ms |")
    print("|---|---|---|---|---|---|---|")
    for dim in (64, 128):
        for causal in (False, True):
            print(time_jvp(args, dim, causal), flush=True)
    print("\n| Head dim | Rapt | Unfused in bf16 | SDPA's math back end | Unfused over Rapt |")
    print("|---|---|---|---|---|")
    for dim in (64, 128):
        print(time_penalty(args, dim), flush=True)


if __name__ == "__main__":
    main()
