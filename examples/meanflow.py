"""Trains a small MeanFlow transformer twice, on Rapt and on unfused attention, and compares losses.

    python examples/meanflow.py

MeanFlow (arXiv 2505.13447) learns the average velocity of a flow between two times, so that one
call of the model turns noise into a sample. Its target holds the model's own derivative along the
flow, which torch.func.jvp gives. The model calls PyTorch's scaled_dot_product_attention, whose
fused kernels have no such derivative. The data are sine waves of random phase and frequency.
"""

from __future__ import annotations

import argparse
import math
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import rapt.torch

WIDTH, HEADS, LAYERS, PATCH = 128, 2, 2, 4
MOST_DIFFERENCE = 1e-3  # between the two losses, relative


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class AverageVelocity(nn.Module):
    """u(z, r, t): the flow's average velocity from time r to time t, where it is at z."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.places = nn.Parameter(torch.randn(tokens, WIDTH) / 4)
        self.embed = nn.Linear(PATCH + 2, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.Linear(WIDTH, PATCH))

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        times = torch.cat((t, t - r), -1).expand(-1, z.shape[1], -1)
        velocity: Tensor = self.blocks(self.embed(torch.cat((z, times), -1)) + self.places)
        return velocity


def waves(batch: int, tokens: int) -> Tensor:
    phase, cycles = torch.rand(2, batch, 1)
    angle = 2 * math.pi * (phase + (1 + 2 * cycles) * torch.linspace(0, 1, tokens * PATCH))
    return angle.sin().unflatten(1, (tokens, PATCH))


def meanflow_loss(model: nn.Module, data: Tensor) -> Tensor:
    noise = torch.randn_like(data)
    r, t = torch.rand(2, len(data), 1, 1, device=data.device).sort(0).values
    r[::2] = t[::2]  # half of the batch learns the instantaneous velocity
    z, velocity = (1 - t) * data + t * noise, noise - data
    along_flow = (velocity, torch.zeros_like(r), torch.ones_like(t))
    average, rate = torch.func.jvp(model, (z, r, t), along_flow)[:2]
    target = velocity - (t - r) * rate
    return nn.functional.mse_loss(average, target.detach())


def train(args: argparse.Namespace, attention: AbstractContextManager[object]) -> list[float]:
    torch.manual_seed(0)
    model = AverageVelocity(args.tokens).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    losses = []
    with attention:
        for _ in range(args.steps):
            loss = meanflow_loss(model, waves(args.batch, args.tokens).to(args.device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.tokens) < 1:
        parser.error("--steps, --batch and --tokens must be positive")

    fused, unfused = train(args, rapt.torch.enable()), train(args, sdpa_kernel(SDPBackend.MATH))
    print(f"{'step':>4} {'rapt':>9} {'unfused':>9}")
    for step, (own, other) in enumerate(zip(fused, unfused, strict=True), 1):
        print(f"{step:4} {own:9.6f} {other:9.6f}")
    differences = (torch.tensor(fused) / torch.tensor(unfused) - 1).abs()
    print(f"the losses differ by at most {differences.max():.1e} of their size")
    return None if differences.max() <= MOST_DIFFERENCE else "that is too much"


if __name__ == "__main__":
    raise SystemExit(main())
