"""Results that must repeat: under dropout, across runs, batches, streams, threads and forks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rapt
from samples import BF16, assert_close, assert_same_bits, int32, normal, problem


def needs_gpu(target):
    if target.device != "cuda":
        pytest.skip("graphs and streams exist only on a GPU")


def needs_backward(target):
    if target.family == "decode":
        pytest.skip("the decode family has no backward pass")


class DropoutProbe:
    """With V = dO = I, the output is the dropped-out probabilities and dV is their transpose."""

    def __init__(self, target):
        needs_backward(target)
        self.q, self.k = (normal(128, dim=128).to(target.device) for _ in range(2))
        self.identity = torch.eye(128, dtype=BF16, device=target.device)[None, :, None]
        self.options = {"causal": True, "dropout": 0.5, "kernels": target.kernels}

    def attend(self, v):
        return rapt.attention(self.q, self.k, v, **self.options)

    def step(self, wrap=lambda function, v: function(v)):
        v = self.identity.clone().requires_grad_()
        out = wrap(self.attend, v)
        return out.detach(), torch.autograd.grad(out, v, self.identity)[0]

    @staticmethod
    def kept(out, d_v):
        out, d_v = out[0, :, 0].cpu(), d_v[0, :, 0].cpu()
        assert torch.equal(d_v.T != 0, out != 0)
        assert_close(d_v.T, out)
        assert 0.47 < out.count_nonzero() / (128 * 129 / 2) < 0.53
        return out != 0


def test_backward_replays_the_dropout_mask(target):
    probe = DropoutProbe(target)
    torch.manual_seed(1)
    first, second = probe.kept(*probe.step()), probe.kept(*probe.step())
    torch.manual_seed(1)
    assert torch.equal(probe.kept(*probe.step()), first) and not torch.equal(first, second)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing(target, reentrant):
    probe = DropoutProbe(target)
    v = probe.identity.clone().requires_grad_()
    out = checkpoint(probe.attend, v, use_reentrant=reentrant)
    out.backward(probe.identity)
    probe.kept(out.detach(), v.grad)


def test_each_replay_of_a_graph_draws_a_new_mask(target):
    needs_gpu(target)
    probe, graph = DropoutProbe(target), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        probe.step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        results = probe.step()
    masks = set()
    for _ in range(3):
        graph.replay()
        masks.add(probe.kept(*results).numpy().tobytes())
    assert len(masks) == 3


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_determinism(target, causal, biased):
    needs_backward(target)
    tokens, runs = (200, 2) if target.emulated else (1024, 100 if target.device == "cuda" else 3)
    q, k, v, d_out = (x.to(target.device) for x in problem(tokens, tokens, heads=8, kv_heads=2))
    options = {"causal": causal, "deterministic": True, "kernels": target.kernels}
    if biased:
        options["bias"] = torch.randn(tokens).to(target.device)
        options["sinks"] = torch.randn(8).to(target.device)
    f = rapt.forward(q, k, v, stats=True, **options)
    # fp32 gradients show a change of order that rounding to bf16 would mostly hide.
    options |= {"stats": f.stats, "grad_dtype": torch.float32, "d_bias": biased, "d_sinks": biased}
    first = rapt.backward(d_out, q, k, v, f.out, **options)
    for _ in range(runs):
        again = rapt.backward(d_out, q, k, v, f.out, **options)
        for name in first._fields[: 5 if biased else 3]:
            assert torch.equal(getattr(first, name), getattr(again, name)), name


@pytest.mark.parametrize("way", ["batched", "packed", "chunks", "tokens", "paged"])
def test_batch_invariance(target, way):
    q, k, v, _ = problem(300, 300, heads=2, kv_heads=1)
    options = {"causal": True, "invariant": True}
    alone = target.run(q, k, v, **options).out

    def rows(begin, end):
        return target.run(q[:, begin:end], k[:, :end], v[:, :end], **options).out

    if way == "batched":
        others = problem(300, 300, batch=3 if target.emulated else 64, heads=2, kv_heads=1)
        for batch, x in zip(others, (q, k, v), strict=False):
            batch[2] = x[0]
        assert_same_bits(target.run(*others[:3], **options).out[2:3], alone)
    elif way == "packed":
        packed = (torch.cat((x[0, :77] * 3, x[0])) for x in (q, k, v))
        offsets = dict.fromkeys(("q_offsets", "k_offsets"), int32(0, 77, 377))
        assert_same_bits(target.run(*packed, **offsets, **options).out[77:], alone[0])
    elif way == "chunks":
        assert_same_bits(torch.cat((rows(0, 7), rows(7, 200), rows(200, 300)), 1), alone)
    elif way == "tokens":
        for i in range(0, 300, 23 if target.emulated else 1):
            assert_same_bits(rows(i, i + 1), alone[:, i : i + 1])
    else:
        order = torch.randperm(25)
        pages = (x.view(25, 12, 1, 64)[order] for x in (k, v))
        table = order.argsort().int()[None]
        assert_same_bits(target.run(q, *pages, page_table=table, **options).out, alone)


def test_inputs_made_on_a_side_stream(target):
    needs_gpu(target)
    tensors = problem(200, 200, heads=2)
    reference = target.exact(*tensors)
    target.run(*tensors)  # compiles, so that the calls below are queued while the stream is busy
    sources = [x.cuda() for x in tensors]
    q, k, v, d_out = late = [torch.full_like(x, torch.nan) for x in sources]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for x, source in zip(late, sources, strict=True):
            x.copy_(source)
        out = rapt.attention(*(x.requires_grad_() for x in (q, k, v)), kernels=target.kernels)
        out.backward(d_out)
    torch.cuda.synchronize()
    reference.check(out=out, d_q=q.grad, d_k=k.grad, d_v=v.grad)


def test_calls_from_fresh_threads(target):
    on_gpu = target.device == "cuda"
    device = f"cuda:{torch.cuda.device_count() - 1}" if on_gpu else "cpu"
    problems = [[x.to(device) for x in problem(100, 100)[:3]] for _ in range(4)]

    def attend(tensors):
        out = rapt.attention(*tensors, kernels=target.kernels)
        assert not on_gpu or torch.cuda.current_device() == 0
        return out

    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(attend, problems))
    for tensors, out in zip(problems, outs, strict=True):
        target.exact(*tensors).check(out=out)


FORK = """
import os, signal, numpy as np, rapt
assert "libcuda" not in open("/proc/self/maps").read()
x = np.random.default_rng(0).standard_normal((1, 512, 4, 64), np.float32)
expected = rapt.attention(x, x, x, threads=4)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if (rapt.attention(x, x, x, threads=4) == expected).all() else 1)
assert os.wait()[1] == 0
assert (rapt.attention(x, x, x, threads=4) == expected).all()
assert "libcuda" not in open("/proc/self/maps").read()
"""


def test_fork_after_running_on_threads():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", FORK], check=True, timeout=120, env=environment)
