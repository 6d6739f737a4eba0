"""Relative RMS error beside the best peer's, on normal inputs and on a real model's."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import activations
from oracle import relative_rms
from samples import BF16, E4M3, F16, F32, normal, problem
from targets import compare

RESULTS = ("out", "d_q", "d_k", "d_v")


def peer_errors(tensors, reference):
    """The least error of PyTorch's fused kernels: its FlashAttention-2 and cuDNN's on a GPU."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    backends = [SDPBackend.FLASH_ATTENTION]
    if device == "cuda":
        backends.append(SDPBackend.CUDNN_ATTENTION)
        backends = [SDPBackend.EFFICIENT_ATTENTION] if tensors[0].dtype == F32 else backends
    errors = []
    for backend in backends:
        *leaves, d_out = (x.to(device).transpose(1, 2).requires_grad_() for x in tensors)
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(*leaves, is_causal=True)
        results = (out.detach(), *torch.autograd.grad(out, leaves, d_out))
        errors.append(errors_of([x.transpose(1, 2) for x in results], reference))
    return [min(each) for each in zip(*errors, strict=True)]


def errors_of(results, reference):
    return [relative_rms(x, getattr(reference, n)) for n, x in zip(RESULTS, results, strict=True)]


def assert_within(factor, target, tensors, peers=None):
    reference = target.exact(*tensors, causal=True)
    results = vars(target.run(*tensors, causal=True))
    compare(reference, results)
    errors = errors_of([results[name] for name in RESULTS], reference)
    peers = peers or peer_errors(tensors, reference)
    rows = list(zip(RESULTS, errors, peers, strict=True))
    report = ", ".join(f"{name} {error:.2e} ({error / peer:.2f}x)" for name, error, peer in rows)
    print(report)
    assert all(error <= factor * peer for _, error, peer in rows), report


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize(("spread", "factor"), [(1, 1.1), (4, 1.3)], ids=["normal", "peaked"])
def test_random_inputs(target, dtype, spread, factor):
    tokens = 256 if target.emulated else 1024
    q, *others = problem(tokens, tokens, heads=2, dtype=dtype)
    assert_within(factor, target, [spread * q, *others])


def test_the_recorded_errors_of_flash_attention_and_cudnn(target):
    if target.emulated:
        pytest.skip("4096 tokens take the emulator too long")
    tensors = problem(4096, 4096, heads=4 if target.device == "cuda" else 1, dim=128)
    assert_within(1.1, target, tensors, peers=[2.05e-3, 2.45e-3, 2.44e-3, 2.35e-3])


@pytest.fixture(scope="module")
def gpt2():
    try:
        return activations.load()
    except OSError as error:
        pytest.skip(f"GPT-2 cannot be downloaded, and $RAPT_ACTIVATIONS has no copy: {error}")


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("layer", activations.LAYERS)
def test_gpt2_activations(target, gpt2, layer, dtype):
    tokens = 192 if target.emulated else 1024
    assert_within(1.3, target, [x[:, :tokens].to(dtype, copy=True) for x in gpt2[layer]])


@pytest.mark.parametrize("centre", [0, 1])
@pytest.mark.parametrize("keys", [4096, 131072])
def test_fp8_error_does_not_grow_with_the_keys(target, keys, centre):
    if target.emulated and keys > 4096:
        pytest.skip("131072 keys take the emulator too long")
    queries = 256 if target.device == "cuda" else 32
    q, k, v = (normal(n, dim=128, dtype=F32) for n in (queries, keys, keys))
    tensors = [x.to(E4M3) for x in (q, k, v + centre)]
    q, k, v = (x[0, :, 0].to(target.device).double() for x in tensors)
    exact = (q @ k.T * 128**-0.5).softmax(-1) @ v
    error = relative_rms(target.run(*tensors, splits=1).out[0, :, 0], exact)
    print(f"out {error:.2e}")
    assert error < 3e-2
