"""Small inputs, and helpers, for the tests of the Python API."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rapt


def dtype_on(device):
    return torch.float32 if device == "cpu" else torch.bfloat16


def normal(device, *shape, grad=False):
    return torch.randn(shape, dtype=dtype_on(device), device=device).requires_grad_(grad)


def qkv(device, batch=2, queries=9, keys=13, heads=4, kv_heads=2, dim=64, grad=False):
    q = normal(device, batch, queries, heads, dim, grad=grad)
    return q, *(normal(device, batch, keys, kv_heads, dim, grad=grad) for _ in "kv")


def indices(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_near(got, wanted):
    """For two correct results that were rounded at different steps."""
    tolerance = 2e-5 if wanted.dtype == torch.float32 else 3e-2
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance)


def with_gradients(function, *inputs):
    """The function's result, then the gradients of a fixed weighted sum of it."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    weights = torch.arange(out.numel(), device=out.device).sin().reshape(out.shape)
    return [out, *torch.autograd.grad(out, inputs, weights.to(out.dtype))]


def assert_same_function(function, reference, *inputs):
    results = with_gradients(function, *inputs), with_gradients(reference, *inputs)
    for got, wanted in zip(*results, strict=True):
        assert_near(got, wanted)


class Operators(TorchDispatchMode):
    """Records the names of the operators that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def rapt_calls(monkeypatch):
    """A list that grows with each forward pass that the extension runs."""
    calls = []
    attend, run = rapt._native.attend, rapt._native.run

    def counted_attend(*arguments):
        result = attend(*arguments)
        calls.extend([] if isinstance(result, int) else [1])
        return result

    def counted_run(backward, *arguments):
        result = run(backward, *arguments)
        calls.extend([] if backward else [1])
        return result

    monkeypatch.setattr(rapt._native, "attend", counted_attend)
    monkeypatch.setattr(rapt._native, "run", counted_run)
    return calls


def run_python(script):
    """Runs a script in a new interpreter that finds this Rapt, and returns its output."""
    environment = {**os.environ, "PYTHONPATH": str(Path(rapt.__file__).parents[1])}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
