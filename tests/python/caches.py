"""Caches for the serving tests. Every slot that no sequence uses holds NaN."""

from itertools import accumulate

import pytest
import torch

import oracle
import rapt
from targets import EMULATING, ON_BLACKWELL, TARGETS

CPU_TARGETS = ["emulated", "emulated-amd"] if EMULATING else ["cpu"]
if ON_BLACKWELL:
    CPU_TARGETS = ["emulated-blackwell"]


@pytest.fixture(
    params=[*CPU_TARGETS, pytest.param("gpu", marks=pytest.mark.gpu, id="cuda")], name="device"
)
def device_or_emulator(request, monkeypatch):
    """Under `emulate`, the host's arrays go to the GPU kernels that each card chooses."""
    if TARGETS[request.param].kernels:
        monkeypatch.setenv("RAPT_KERNELS", TARGETS[request.param].kernels)
    with TARGETS[request.param].active():
        yield TARGETS[request.param].device


def indices(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets_of(lengths, device):
    return indices([0, *accumulate(lengths)], device)


def normal(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def dense_cache(lengths, capacity, heads, dim, device, dtype=torch.bfloat16, starts=None):
    cache = torch.full((len(lengths), capacity, heads, dim), torch.nan)
    for b, length in enumerate(lengths):
        start = starts[b] if starts else 0
        cache[b, start : start + length] = torch.randn(length, heads, dim)
    return cache.to(device, dtype)


def paged(k, v, page_size, lengths):
    """Dense caches as shuffled pools and their table, whose entries past `lengths` are -1."""
    batch, capacity = k.shape[:2]
    columns = -(-capacity // page_size)
    table = torch.randperm(batch * columns).view(batch, columns).to(k.device)

    def pool(cache):
        padding = (0, 0, 0, 0, 0, columns * page_size - capacity)
        pages = torch.nn.functional.pad(cache.float(), padding, value=torch.nan)
        pages = pages.view(batch * columns, page_size, *cache.shape[2:])
        return pages[table.flatten().argsort()].to(cache.dtype)

    unused = (
        torch.arange(columns, device=k.device) * page_size >= indices(lengths, k.device)[:, None]
    )
    return pool(k), pool(v), table.masked_fill(unused, -1).int()


def dirty_forward(q, k, v, **options):
    """rapt.forward into an output and a workspace that are full of NaN."""
    size = rapt.plan_forward(q, k, v, lse=True, **options).workspace_size
    workspace = torch.full((size + 1,), 0xFF, dtype=torch.uint8, device=q.device)
    dtype = options.get("out_dtype") or (torch.bfloat16 if q.element_size() == 1 else q.dtype)
    out = torch.full((*q.shape[:-1], v.shape[-1]), torch.nan, dtype=dtype, device=q.device)
    return rapt.forward(q, k, v, out=out, lse=True, workspace=workspace, **options)


def check(q, k, v, **options):
    """Holds the output, the LSE and any appended caches against float64."""
    reference = oracle.Reference(q, k, v, **options)
    faults = indices([0], q.device)
    result = dirty_forward(q, k, v, faults=faults, **options)
    reference.check(out=result.out, lse=result.lse)
    if "k_new" in options:
        reference.check(k=k, v=v)
    assert faults.item() == 0
    return result
