"""Rapt in a green context, which holds only some of a card's multiprocessors."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.cuda import green_contexts

import rapt
from api_inputs import assert_near, indices, qkv, run_python, with_gradients

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not green_contexts.SUPPORTED, reason="PyTorch lacks green contexts"),
]


@pytest.fixture(scope="module")
def green():
    torch.zeros(1, device="cuda")
    return green_contexts.GreenContext.create(16, 0)


@contextlib.contextmanager
def made_current(green):
    green.set_context()
    try:
        yield
    finally:
        green.pop_context()


def on_its_stream(green):
    return torch.cuda.stream(green.Stream())


@pytest.mark.parametrize("inside", [made_current, on_its_stream])
def test_a_launch_follows_its_producer(green, inside):
    q, k, v = qkv("cuda", queries=300, keys=300)
    wanted = rapt.attention(q, k, v)
    for _ in range(5):
        late = torch.zeros_like(v)
        torch.cuda.synchronize()
        with inside(green):
            torch.cuda._sleep(50_000_000)
            out = rapt.attention(q, k, late.copy_(v))
            torch.cuda.current_stream().synchronize()
        assert torch.equal(out, wanted)


# Backward's blocks wait for one another, in one way when deterministic and in another when not.
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dim", [128, 256])
def test_training_fits_fewer_multiprocessors(green, deterministic, dim):
    def attend(*inputs):
        return rapt.attention(*inputs, causal=True, deterministic=deterministic)

    inputs = qkv("cuda", batch=8, queries=2048, keys=2048, heads=16, kv_heads=16, dim=dim)
    wanted = with_gradients(attend, *inputs)
    torch.cuda.synchronize()
    with on_its_stream(green):
        got = with_gradients(attend, *inputs)
        torch.cuda.current_stream().synchronize()
    for pair in zip(got, wanted, strict=True):
        assert_near(*pair)


def test_decoding_is_captured_on_a_green_stream(green):
    q, k, v = qkv("cuda", queries=1, keys=9000)
    lengths = indices("cuda", 9000, 700)
    wanted = rapt.attention(q, k, v, k_lengths=lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=green.Stream()):
        out = rapt.attention(q, k, v, k_lengths=lengths)
    graph.replay()
    torch.cuda.synchronize()
    assert_near(out, wanted)


def test_a_thread_needs_no_context():
    q, k, v = qkv("cuda")
    wanted = rapt.attention(q, k, v)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(rapt.attention, q, k, v).result(), wanted)


def test_kernels_outlive_the_context_that_loaded_them():
    run_python("""
        import torch
        import rapt
        q = torch.randn(2, 300, 4, 64, device="cuda", dtype=torch.bfloat16)
        green = torch.cuda.green_contexts.GreenContext.create(16, 0)
        green.set_context()
        first = rapt.attention(q, q, q)
        torch.cuda.current_stream().synchronize()
        green.pop_context()
        del green
        assert torch.equal(rapt.attention(q, q, q), first)
    """)
