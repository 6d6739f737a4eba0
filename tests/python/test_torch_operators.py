"""The rapt:: operators under PyTorch's compiler, export, transforms and modes."""

import contextlib
import ctypes
import io
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils import checkpoint

import rapt
import rapt.torch
from api_inputs import (
    Operators,
    assert_near,
    assert_same_function,
    indices,
    normal,
    qkv,
    run_python,
    with_gradients,
)

ops = torch.ops.rapt

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def test_opcheck_attention(device):
    q, k, v = qkv(device, grad=True)
    bias, sinks = normal(device, 4, 9, 13, grad=True), normal(device, 4, grad=True)
    settings = {"dropout": 0.2, "seed_value": 3, "window_left": 4, "deterministic": True}
    settings["results"] = "lse max_logit dropout_state faults"
    torch.library.opcheck(ops.attention, (q, k, v, bias, sinks), settings)
    by_head = tuple(x.detach().transpose(1, 2) for x in (q, k, v))
    torch.library.opcheck(ops.attention, by_head, {"heads_first": True, "results": "probs"})


def test_opcheck_backward_append_and_merge(device):
    q, k, v = qkv(device)
    out, stats = ops.attention(q, k, v)
    inputs = (torch.randn_like(out), out, stats, None, None, None, q, k, v)
    torch.library.opcheck(ops.attention_backward, inputs, {"results": "d_q d_v"})

    fresh = {"k_new": k[:, :2].clone(), "v_new": v[:, :2].clone()}
    fresh["k_lengths"] = indices(device, 3, 7)
    torch.library.opcheck(ops.attention_append, (q, k, v), fresh)

    parts = normal(device, 3, 5, 2, 8, grad=True), torch.randn(3, 5, 2).to(device).requires_grad_()
    torch.library.opcheck(ops.merge, parts)


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 5, 8), (3, 1, 8), (2, 0, 5, 8)])
def test_real_and_fake_results_have_the_same_strides(shape, heads_first):
    def layouts(device, turned):
        q = torch.zeros(shape, device=device)
        q = q.transpose(-3, -2) if turned else q
        if q.shape[-3 if heads_first else -2] == 0:
            return []
        forward = ops.attention(q, q, q[..., :4], heads_first=heads_first, results="lse")
        inputs = (forward[0], *forward, None, None, q, q, q[..., :4])
        backward = ops.attention_backward(*inputs, heads_first=heads_first, results="d_q d_k d_v")
        return [(x.shape, x.stride(), x.dtype) for x in forward + backward]

    for turned in (False, True):
        assert layouts("cpu", turned) == layouts("meta", turned)


def test_operators_refuse_what_would_break_their_schema():
    q, k, v = qkv("cpu")
    with pytest.raises(ValueError, match="attention_append"):
        ops.attention(q, k, v, k_new=k, v_new=v)
    with pytest.raises(ValueError, match="needs a seed"):
        ops.attention(q, k, v, dropout=0.5)
    with pytest.raises(ValueError, match="results has 'd_q'"):
        ops.attention(q, k, v, results="d_q")


def windowed(q, k, v, bias):
    window = (q.shape[1] // 2, None)
    out, lse = rapt.attention(q, k, v, causal=True, window=window, bias=bias, return_lse=True)
    return out * lse[..., None].sigmoid().to(out.dtype)


def test_one_graph_serves_every_length(device):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(windowed, backend=backend, fullgraph=True, dynamic=True)
    for batch, queries, keys in ((3, 9, 13), (5, 20, 31)):
        inputs = *qkv(device, batch, queries, keys), normal(device, queries, keys)
        assert_same_function(compiled, windowed, *inputs)
    assert backend.frame_count == 1


def test_the_first_call_may_be_a_compiled_one():
    """The compiler then meets rapt.torch before it has been imported."""
    run_python("""
        import torch
        import rapt
        torch._dynamo.config.error_on_recompile = True
        compiled = torch.compile(rapt.scaled_dot_product_attention, backend="eager", fullgraph=True)
        q = torch.randn(3, 5, 8)
        wanted = torch.nn.functional.scaled_dot_product_attention(q, q, q)
        for _ in range(2):
            torch.testing.assert_close(compiled(q, q, q), wanted)
    """)


def decode(q, k, v, k_new, v_new, lengths, faults):
    return rapt.attention(q, k, v, k_new=k_new, v_new=v_new, k_lengths=lengths, faults=faults)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_decoding_writes_the_cache(device, backend):
    q, k_new, v_new = qkv(device, queries=1, keys=1)
    _, k, v = qkv(device)
    lengths = indices(device, 3, 7)
    states = [(k.clone(), v.clone(), indices(device, 0)) for _ in range(2)]
    compiled = torch.compile(decode, backend=backend, fullgraph=True)
    outs = [
        function(q, k, v, k_new, v_new, lengths, faults)
        for function, (k, v, faults) in zip((compiled, decode), states, strict=True)
    ]
    assert_near(*outs)
    assert all(torch.equal(a, b) for a, b in zip(*states, strict=True))
    assert torch.equal(states[0][0][1, 7], k_new[1, 0])


@pytest.mark.slow
def test_inductor(device):
    compiled = torch.compile(windowed, fullgraph=True, dynamic=True)
    for queries in (9, 20):
        inputs = *qkv(device, 3, queries), normal(device, queries, 13)
        assert_same_function(compiled, windowed, *inputs)


def identity_values(device):
    """With V and dO the identity, dV is the transpose of the output: the same dropout mask."""
    q, k = normal(device, 1, 64, 1, 64), normal(device, 1, 64, 1, 64)
    return q, k, torch.eye(64).to(q)[None, :, None].requires_grad_()


def assert_mask_is_replayed(out, v):
    (d_v,) = torch.autograd.grad(out, v, v.detach())
    assert torch.equal(d_v[0, :, 0].T == 0, out[0, :, 0] == 0) and (out == 0).any()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_dropout_draws_a_mask_for_each_call(device, backend):
    def twice(*inputs):
        return [rapt.attention(*inputs, dropout=0.5) for _ in range(2)]

    q, k, v = identity_values(device)
    compiled = torch.compile(twice, backend=backend, fullgraph=True)
    first, second = compiled(q, k, v)
    assert not torch.equal(first, second) and not torch.equal(first, compiled(q, k, v)[0])
    assert_mask_is_replayed(second, v)


def test_compiled_passes_and_merge(device):
    def passes(q, k, v, d_k):
        halves = [rapt.forward(q, k[:, n::2], v[:, n::2], lse=True) for n in range(2)]
        out, lse = rapt.merge([f.out for f in halves], [f.lse for f in halves])
        return rapt.backward(q, q, k, v, out, lse=lse, d_k=d_k).d_q

    q, k, v = qkv(device)
    d_k = torch.empty(2, *k.shape, device=device)
    got = torch.compile(passes, backend="aot_eager", fullgraph=True)(q, k, v, d_k[0])
    assert_near(got, passes(q, k, v, d_k[1]))
    assert_near(d_k[0].to(got.dtype), d_k[1].to(got.dtype))


class Windowed(torch.nn.Module):
    def forward(self, q, k, v, bias):
        return windowed(q, k, v, bias)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_trained(device, strict):
    queries, keys = torch.export.Dim("queries", min=4), torch.export.Dim("keys")
    shapes = {1: queries}, {1: keys}, {1: keys}, {0: queries, 1: keys}
    inputs = *qkv(device), normal(device, 9, 13)
    stored = io.BytesIO()
    program = torch.export.export(Windowed(), inputs, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program.run_decompositions(), stored)
    stored.seek(0)
    loaded = torch.export.load(stored).module()
    assert "rapt.attention" in loaded.code
    assert_same_function(loaded, windowed, *qkv(device, queries=6, keys=21), normal(device, 6, 21))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_records_the_operator():
    traced = torch.jit.trace(lambda *x: rapt.attention(*x, causal=True), qkv("cpu"))
    inputs = qkv("cpu")
    assert torch.equal(traced(*inputs), rapt.attention(*inputs, causal=True))


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(device, compiled):
    def attend(*inputs):
        with torch.autocast(device, torch.bfloat16):
            return rapt.attention(*inputs, deterministic=True)

    q, k, v = (x.float() for x in qkv(device))
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    got = with_gradients(function, q, k, v.bfloat16())
    wanted = with_gradients(attend, q.bfloat16(), k.bfloat16(), v.bfloat16())
    assert [x.dtype for x in got] == [torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(got, wanted, strict=True))


def test_autocast_reaches_the_operator_and_spares_a_cache():
    q, k, v = qkv("cpu")
    fresh = torch.ones(2, 1, 2, 64, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.attention(q, k, v)[0].dtype == torch.bfloat16
        decode(q, k, v, fresh, fresh, indices("cpu", 0, 0), None)
    assert (k[:, 0] == 1).all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(device, reentrant):
    q, k, v = identity_values(device)
    attend = partial(rapt.attention, dropout=0.5)
    out = checkpoint.checkpoint(attend, q, k, v, use_reentrant=reentrant)
    attend(q, k, v)
    out.backward(v.detach())
    assert torch.equal(v.grad[0, :, 0].T == 0, out[0, :, 0] == 0) and (out == 0).any()


def test_selective_checkpointing_can_keep_attention(device, monkeypatch):
    passes = []
    run = rapt._native.run
    monkeypatch.setattr(rapt._native, "run", lambda *x: passes.append(x[0]) or run(*x))
    keep = partial(checkpoint.create_selective_checkpoint_contexts, [ops.attention.default])
    q, k, v = identity_values(device)
    attend = partial(rapt.attention, dropout=0.5)
    out = checkpoint.checkpoint(attend, q, k, v, use_reentrant=False, context_fn=keep)
    assert_mask_is_replayed(out, v)
    assert passes == [False, True]


@pytest.mark.parametrize("biased", [False, True])
def test_vmap_and_its_gradients(device, biased):
    def attend(q, k, v, bias):
        return rapt.attention(q, k, v, causal=True, bias=bias if biased else None) + bias[0, 0]

    def looped(q, k, v, bias):
        return torch.stack([attend(q[:, n], k[n], v, bias[n]) for n in range(3)])

    q, k = normal(device, 2, 3, 9, 4, 64), normal(device, 3, 2, 13, 2, 64)
    inputs = q, k, normal(device, 2, 13, 2, 64), normal(device, 3, 9, 13)
    assert_same_function(torch.vmap(attend, (1, 0, None, 0)), looped, *inputs)


def test_per_sample_gradients_and_jacobians(device):
    def loss(q, k):
        return rapt.attention(q, k, k, causal=True).float().square().sum()

    q, k = normal(device, 3, 5, 2, 64), normal(device, 7, 2, 64, grad=True)
    got = torch.vmap(torch.func.grad(loss, 1), (0, None))(q, k)
    assert_near(got, torch.stack([torch.autograd.grad(loss(x, k), k)[0] for x in q]))

    def row(k):
        return rapt.attention(q[0], k, k)[0, 0, :3]

    assert_near(torch.func.jacrev(row)(k), torch.autograd.functional.jacobian(row, k))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, Operators])
def test_batched_gradients(mode):
    def attend(q):
        with mode():
            return rapt.attention(q, q, q, causal=True, return_lse=True)

    q, jacobian = torch.randn(1, 3, 2, 4), torch.autograd.functional.jacobian
    for function in (attend, lambda q: attend(q)[1:]):
        for pair in zip(jacobian(function, q, vectorize=True), jacobian(function, q), strict=True):
            assert_near(*pair)


def test_compiled_transforms():
    def attend(x):
        return rapt.attention(x, x, x)

    q = torch.randn(3, 5, 2, 8)
    assert_near(
        torch.compile(torch.vmap(attend), backend="aot_eager", fullgraph=True)(q), attend(q)
    )
    gradient = torch.func.grad(lambda x: attend(x).square().sum())
    assert_near(torch.compile(gradient, backend="aot_eager")(q), gradient(q))


def test_vmap_obeys_its_randomness():
    q, k, v = qkv("cpu")
    copies = q.expand(2, *q.shape)

    def attend(q):
        return rapt.attention(q, k, v, dropout=0.5)

    assert torch.equal(*torch.vmap(attend, randomness="same")(copies))
    assert not torch.equal(*torch.vmap(attend, randomness="different")(copies))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(attend)(copies)


def test_merge_under_transforms():
    def merged(outs, lses):
        return rapt.merge(outs, lses)[0]

    def formula(outs, lses):
        return (lses.softmax(0)[..., None] * outs).sum(0)

    outs, lses = torch.randn(4, 3, 2, 5, 2, 8), torch.randn(3, 2, 5, 2)
    assert_same_function(torch.vmap(merged, (0, None)), torch.vmap(formula, (0, None)), outs, lses)
    assert_near(*(torch.func.jacrev(f, 1)(outs[0], lses) for f in (merged, formula)))
    hessians = [
        torch.autograd.functional.hessian(lambda x, f=f: f(outs[0], x).square().sum(), lses)
        for f in (merged, formula)
    ]
    assert_near(*hessians)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        merged(outs[0], forward_ad.make_dual(lses, lses))


def test_deterministic_mode_is_followed(device, monkeypatch):
    asked = []
    run = rapt._native.run
    monkeypatch.setattr(rapt._native, "run", lambda *x: asked.append(x[-1]) or run(*x))
    inputs = qkv(device, queries=300, keys=700)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (with_gradients(rapt.attention, *inputs) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked[-1]["deterministic"]
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def test_the_operator_has_second_derivatives_but_no_forward_mode():
    def second(attend):
        (first,) = torch.autograd.grad(attend(q, q, q).sin().sum(), q, create_graph=True)
        return torch.autograd.grad(first.square().sum(), q)[0]

    q = torch.randn(1, 2, 1, 4, requires_grad=True)
    assert torch.equal(second(lambda *x: ops.attention(*x)[0]), second(rapt.attention))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ops.attention(*[forward_ad.make_dual(q.detach(), q.detach())] * 3)


def test_pytorch_still_has_the_keys_that_spare_a_call_four_questions():
    library = ctypes.CDLL("libc10.so")
    keys = (ctypes.c_uint64 * 2).in_dll(library, "_ZN3c104impl26raw_local_dispatch_key_setE")
    assert not any(keys)
    for context in (Operators(), torch.autocast("cpu")):
        with context:
            assert any(keys)
    torch.vmap(lambda x: x + 1 / any(keys))(torch.ones(1))
