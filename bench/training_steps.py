"""Times whole training steps, with Rapt's attention and with PyTorch's SDPA.

    python bench/training_steps.py                    # everything; compiling takes minutes
    python bench/training_steps.py --only calls,decoder --modes eager

A model's step is forward under bf16 autocast, backward and fused AdamW, with random weights. The
decoder is transformers' Llama, the ViT and Swin are timm's, and the diffusion transformer is made
of timm's layers. They reach Rapt through `attn_implementation` and `rapt.torch.enable()`. The
`calls` are single attention calls, forward and backward, in bf16.

The two contenders take turns on the same model, in bursts that end by waiting for the device. A
figure is the median of the bursts' times on the host's clock, so it includes the host's share.
Compiling covers each repeated block, as is usual for large models. Without a GPU the sizes shrink,
and the models run in fp32.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import rapt

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BURST_SECONDS = 0.1

Work = Callable[[], object]
# Enters the state in which one contender runs, and gives its work.
Contender = Callable[[], contextlib.AbstractContextManager[Work]]


def sized(on_gpu: int, on_cpu: int) -> int:
    return on_gpu if ON_GPU else on_cpu


@dataclass
class Model:
    module: nn.Module
    blocks: list[nn.Module]
    loss: Callable[[], Tensor]
    switch: Callable[[bool], contextlib.AbstractContextManager[Any]] = lambda on: (
        rapt.torch.enable() if on else rapt.torch.disable()
    )


def llama(layers: int, width: int, kv_heads: int, batch: int, tokens: int) -> Model:
    from transformers import LlamaConfig, LlamaForCausalLM

    rapt.transformers.register()
    shape = {"hidden_size": width, "intermediate_size": width * 11 // 4}
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": kv_heads}
    vocabulary = sized(32000, 64)
    config = LlamaConfig(
        num_hidden_layers=layers, vocab_size=vocabulary, use_cache=False, **shape, **heads
    )
    model, ids = LlamaForCausalLM(config), torch.randint(vocabulary, (batch, tokens))

    def switch(on: bool) -> contextlib.AbstractContextManager[Any]:
        model.config._attn_implementation = "rapt" if on else "sdpa"
        return contextlib.nullcontext()

    return Model(model, list(model.model.layers), lambda: model(ids, labels=ids).loss, switch)


def classifier(name: str, **settings: Any) -> Model:
    import timm

    model = timm.create_model(name, **settings)
    images = torch.randn(sized(128, 1), 3, 224, 224)
    labels = torch.randint(1000, images.shape[:1])
    blocks = [x for x in model.modules() if type(x).__name__ in ("Block", "SwinTransformerBlock")]
    for module in model.modules():
        if hasattr(module, "fused_attn"):  # timm's Swin is unfused unless it is asked
            module.fused_attn = True
    return Model(model, blocks, lambda: functional.cross_entropy(model(images), labels))


class DiffusionBlock(nn.Module):
    """DiT's block: the condition shifts, scales and gates each half."""

    def __init__(self, width: int, heads: int) -> None:
        from timm.layers import Attention, Mlp

        super().__init__()
        self.halves = nn.ModuleList([Attention(width, heads, qkv_bias=True), Mlp(width, 4 * width)])
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        terms = self.modulation(condition)[:, None].chunk(6, -1)
        for n, half in enumerate(self.halves):
            shift, scale, gate = terms[3 * n : 3 * n + 3]
            x = x + gate * half(functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        return x


def diffusion_transformer() -> Model:
    """Eight of DiT-XL's blocks, on the 4096 patches of an image of 1024 pixels."""
    width = sized(1152, 144)
    blocks = nn.ModuleList(DiffusionBlock(width, width // 72) for _ in range(sized(8, 1)))
    model = nn.ModuleList([nn.Linear(16, width), blocks, nn.Linear(width, 16)])
    noisy, noise = torch.randn(2, sized(4, 1), sized(4096, 64), 16)
    condition = torch.randn(len(noisy), width)

    def loss() -> Tensor:
        x = model[0](noisy)
        for block in blocks:
            x = block(x, condition)
        return functional.mse_loss(model[2](x), noise)

    return Model(model, list(blocks), loss)


MODELS: dict[str, Callable[[], Model]] = {
    "small-llama": lambda: llama(sized(4, 1), sized(1024, 128), sized(8, 1), 4, sized(2048, 16)),
    "decoder": lambda: llama(sized(4, 1), sized(2048, 256), sized(4, 1), 2, sized(8192, 32)),
    "vit": lambda: classifier("vit_base_patch16_224", depth=sized(12, 1), embed_dim=sized(768, 96)),
    "swin": lambda: classifier("swin_tiny_patch4_window7_224", depths=(2, 2, sized(6, 1), 2)),
    "dit": diffusion_transformer,
}
# Batch, heads, queries, keys, head dim, and whether a learned bias is added.
CALLS = {
    "swin-windows": (sized(4096, 8), 3, 49, 49, 32, True),
    "video-frames": (sized(8192, 8), 8, 16, 16, 64, False),
    "cross-77": (sized(16, 1), 8, sized(4096, 64), 77, 40, False),
    "tiny-call": (1, sized(8, 1), sized(128, 2), sized(128, 2), 64, False),
}


def model_contenders(make: Callable[[], Model], compiled: bool) -> list[Contender]:
    with torch.device(DEVICE):
        model = make()
    model.module.train()
    optimizer = torch.optim.AdamW(model.module.parameters(), lr=1e-5, fused=True)
    if compiled:
        torch.compiler.reset()
        for block in model.blocks:
            block.compile(dynamic=False, fullgraph=True)

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            loss = model.loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    @contextlib.contextmanager
    def contender(on: bool) -> Iterator[Work]:
        with model.switch(on):
            yield step

    return [lambda: contender(False), lambda: contender(True)]


def call_contenders(name: str) -> list[Contender]:
    batch, heads, queries, keys, dim, has_bias = CALLS[name]
    shapes = [(batch, heads, n, dim) for n in (queries, keys, keys)]
    shapes += [(1, heads, queries, keys)] * has_bias
    inputs = [torch.randn(x, device=DEVICE).bfloat16().requires_grad_() for x in shapes]
    d_out = torch.randn_like(inputs[0])

    def contender(attend: Callable[..., Tensor]) -> Contender:
        return lambda: contextlib.nullcontext(
            lambda: torch.autograd.grad(attend(*inputs), inputs, d_out)
        )

    return [
        contender(functional.scaled_dot_product_attention),
        contender(rapt.scaled_dot_product_attention),
    ]


def burst(contender: Contender, calls: int) -> float:
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    with contender() as work:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls


def compare(name: str, contenders: list[Contender], rounds: int) -> None:
    for contender in contenders[::-1]:  # the first enable() discards compiled code
        burst(contender, 2)
    calls = max(round(BURST_SECONDS / burst(contenders[0], 2)), 1)
    times = [[burst(contender, calls) for contender in contenders] for _ in range(rounds)]
    theirs, ours = (statistics.median(column) * 1e3 for column in zip(*times, strict=True))
    print(f"{name:24}{theirs:10.3f}{ours:10.3f}{theirs / ours:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = ("calls", *MODELS)
    parser.add_argument("--only", default=",".join(names), help="default: %(default)s")
    parser.add_argument("--modes", default="eager,compiled", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    chosen, modes = arguments.only.split(","), arguments.modes.split(",")
    if unknown := ({*chosen} - {*names}) | ({*modes} - {"eager", "compiled"}):
        parser.error(f"there is no {min(unknown)!r}")
    if arguments.rounds < 1:
        parser.error("--rounds must be positive")

    # Swin's blocks have eight shapes, each of which is compiled for both contenders.
    torch.compiler.config.recompile_limit = 32
    print(torch.cuda.get_device_name() if ON_GPU else "CPU", "torch", torch.__version__)
    print(f"{'milliseconds':24}{'SDPA':>10}{'Rapt':>10}{'ratio':>8}")
    for name in CALLS if "calls" in chosen else ():
        compare(name, call_contenders(name), arguments.rounds)
    for name in (name for name in MODELS if name in chosen):
        for mode in modes:
            contenders = model_contenders(MODELS[name], compiled=mode == "compiled")
            compare(f"{name} {mode}", contenders, arguments.rounds)


if __name__ == "__main__":
    main()
