"""rapt.attention, forward, backward, plans and merge: that each argument reaches the library."""

import concurrent.futures
import inspect
import re
from pathlib import Path

import pytest
import torch

import oracle
import rapt
from api_inputs import Operators, assert_near, dtype_on, indices, normal, qkv
from rapt import _native

TRAINING = {
    "plain": lambda d: {},
    "top_left": lambda d: {"causal": True, "align": "top_left", "scale": 0.3},
    "window": lambda d: {"window": (3, None), "chunk": 6},
    "negative_window": lambda d: {"window": [None, -2]},
    "mask": lambda d: {"mask": torch.rand(2, 1, 9, 13, device=d) > 0.3},
    "blocks": lambda d: {"block_mask": torch.rand(4, 3, 3, device=d) > 0.3, "block_size": (4, 5)},
    "bias": lambda d: {"bias": normal(d, 4, 1, 13, grad=True), "softcap": 2.0},
    "sinks": lambda d: {
        "sinks": normal(d, 4, grad=True),
        "alibi_slopes": torch.rand(2, 4, device=d),
    },
    "dropout": lambda d: {"dropout": 0.3, "seed": 2**63 + 5, "offset": 7, "first_head": 2},
    "seed_array": lambda d: {"dropout": 0.3, "seed": torch.tensor([5], device=d), "first_batch": 1},
    "lengths": lambda d: {
        "causal": True,
        "q_starts": indices(d, 1, 0),
        "q_lengths": indices(d, 5, 9),
        "k_starts": indices(d, 0, 4),
        "k_length_sums": indices(d, 0, 11, 17),
        "max_q_length": 9,
    },
    "positions": lambda d: {
        "causal": True,
        "align": "top_left",
        "q_position": 5,
        "k_position": 2,
        "k_positions": indices(d, 0, 3),
    },
    "execution": lambda d: {"deterministic": True, "splits": 2, "threads": 1, "any_layout": True},
}


@pytest.fixture(params=["direct", "operators"])
def road(request):
    """A dispatch mode sends every call through the rapt:: operators."""
    if request.param == "direct":
        yield
        return
    with Operators() as seen:
        yield
    assert any(name.startswith("rapt::") for name in seen.names)


@pytest.mark.parametrize("case", TRAINING)
def test_options_and_their_gradients(device, road, case):
    options = TRAINING[case](device)
    q, k, v = qkv(device, grad=True)
    out, lse = rapt.attention(q, k, v, return_lse=True, **options)
    d_out, d_lse = torch.randn_like(out), torch.randn_like(lse)
    leaves = {"q": q, "k": k, "v": v} | {x: options[x] for x in ("bias", "sinks") if x in options}
    gradients = torch.autograd.grad((out, lse), list(leaves.values()), (d_out, d_lse))
    named = {f"d_{name}": x for name, x in zip(leaves, gradients, strict=True)}
    oracle.Reference(q, k, v, d_out, d_lse, **options).check(out=out, lse=lse, **named)


def test_packed_sequences_and_every_result(device, road):
    q, k, v = (x.flatten(0, 1) for x in qkv(device))
    options = {"q_offsets": indices(device, 0, 4, 4, 18), "k_offsets": indices(device, 0, 7, 9, 26)}
    options |= {"dropout": 0.5, "seed": 1}
    names = ("lse", "max_logit", "probs", "dropout_mask")
    out, *rest = rapt.attention(q, k, v, **{f"return_{x}": True for x in names}, **options)
    oracle.Reference(q, k, v, **options).check(out=out, **dict(zip(names, rest, strict=True)))
    assert rest[0].transpose(-1, -2).is_contiguous()


def test_decoding_appends_to_a_paged_cache(device, road):
    q, k_new, v_new = qkv(device, queries=2, keys=2)
    k, v = normal(device, 7, 4, 2, 64), normal(device, 7, 4, 2, 64)
    angles = torch.rand(16, 8, device=device) * 6
    options = {
        "causal": True,
        "page_table": indices(device, [5, 1, 3], [0, 6, -1]),
        "k_lengths": indices(device, 9, 3),
        "k_new": k_new,
        "v_new": v_new,
        "rotary_cos": angles.cos(),
        "rotary_sin": angles.sin(),
        "rotary_interleaved": True,
    }
    reference = oracle.Reference(q, k, v, **options)
    version = k._version
    reference.check(out=rapt.attention(q, k, v, **options), k=k, v=v)
    assert k._version > version


def test_fp8_gives_bf16(device, road):
    q, k, v = (x.to(torch.float8_e4m3fn) for x in qkv(device))
    options = {"k_descale": torch.rand(2, device=device), "v_descale": torch.rand(2, 2).to(device)}
    out = rapt.attention(q, k, v, **options)
    assert out.dtype == torch.bfloat16
    oracle.Reference(q, k, v, **options).check(out=out)


@pytest.mark.parametrize("grad", [False, True])
def test_layout_of_out(device, grad):
    q, k, v = normal(device, 2, 9, 3, 4, 64, grad=grad).unbind(2)
    out = rapt.attention(q, k, v)
    assert out.is_contiguous()
    by_head = [x.transpose(1, 2).contiguous() for x in (q, k, v)]
    assert rapt.attention(*(x.transpose(1, 2) for x in by_head)).is_contiguous()
    assert rapt.attention(q[:1].expand_as(q), k, v).is_contiguous()

    got = rapt.attention(*by_head, heads_first=True)
    assert got.is_contiguous() and torch.equal(got.transpose(1, 2), out)
    got = rapt.attention(*(x.transpose(1, 2) for x in (q, k, v)), heads_first=True)
    assert got.transpose(1, 2).is_contiguous() and torch.equal(got.transpose(1, 2), out)


def test_only_the_gradients_that_are_needed(device):
    q, k, v = qkv(device)
    bias = normal(device, 9, 13, grad=True)
    _, lse = rapt.attention(q, k, v, bias=bias, return_lse=True)
    lse.sum().backward()
    reference = oracle.Reference(q, k, v, torch.zeros_like(q), torch.ones_like(lse), bias=bias)
    reference.check(d_bias=bias.grad)


def test_backward_survives_an_advanced_seed(device):
    q, k, v = qkv(device, grad=True)
    seed = torch.tensor([3], device=device)
    out = rapt.attention(q, k, v, dropout=0.5, seed=seed)
    seed += 1
    out.sum().backward()
    reference = oracle.Reference(q, k, v, torch.ones_like(out), dropout=0.5, seed=3)
    reference.check(out=out, d_q=q.grad, d_v=v.grad)


def test_dropout_follows_the_generator(device):
    q, k, v = qkv(device)
    torch.manual_seed(1)
    first, second = (rapt.attention(q, k, v, dropout=0.5) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(rapt.attention(q, k, v, dropout=0.5), first)
    assert not torch.equal(first, second)


def test_passes_write_into_buffers(device, road):
    q, k, v = qkv(device)
    d_out = torch.randn_like(q)
    options = {"causal": True, "dropout": 0.2, "seed": 9}
    out, largest = torch.empty(q.shape, device=device), torch.empty(4, device=device)
    f = rapt.forward(q, k, v, out=out, stats=True, max_logit=largest, **options)
    assert f.out is out and f.max_logit is largest and f.lse is None
    assert f.dropout_state.tolist() == [9, 0]

    d_k = torch.empty(k.shape, device=device)
    replay = {**options, "seed": None, "dropout_state": f.dropout_state}
    g = rapt.backward(d_out, q, k, v, out, stats=f.stats, d_k=d_k, d_v=None, **replay)
    assert g.d_k is d_k and g.d_v is None and g.d_q.dtype == dtype_on(device)
    oracle.Reference(q, k, v, d_out, **options).check(out=out, d_q=g.d_q, d_k=d_k)
    assert torch.equal(largest, rapt.forward(q, k, v, max_logit=True, **options).max_logit.amax(0))


def test_autograd_notices_an_overwritten_buffer(device):
    q, k, v = qkv(device)
    buffer = torch.ones_like(q)
    product = buffer * torch.ones_like(q, requires_grad=True)
    rapt.forward(q, k, v, out=buffer)
    with pytest.raises(RuntimeError, match="inplace operation"):
        product.sum().backward()


def test_plans_name_the_kernels_and_size_the_workspace(device):
    q, k, v = qkv(device)
    f = rapt.forward(q, k, v, lse=True)
    assert f.kernels and rapt.plan_forward(q, k, v, lse=True).kernels == f.kernels

    plan = rapt.plan_backward(q, q, k, v, f.out, lse=f.lse)
    workspace = torch.full((plan.workspace_size,), 255, dtype=torch.uint8, device=device)
    g = rapt.backward(q, q, k, v, f.out, lse=f.lse, workspace=workspace)
    assert g.kernels == plan.kernels
    oracle.Reference(q, k, v, q).check(d_q=g.d_q, d_k=g.d_k, d_v=g.d_v)
    with pytest.raises(ValueError, match=f"needs {plan.workspace_size} bytes"):
        rapt.backward(q, q, k, v, f.out, lse=f.lse, workspace=workspace[1:])


def test_the_plan_cache_is_reused_and_bounded():
    q, k = torch.randn(1, 1, 8), torch.randn(2000, 1, 8)
    _native.clear_plans()
    for seed in range(5):
        rapt.attention(q.clone(), k, k, dropout=0.5, seed=seed)
    assert _native.plan_count() == 1
    for length in range(2000):
        rapt.attention(q, k[:length], k[:length])
    assert _native.plan_count() <= 512


def test_the_environment_chooses_kernels(monkeypatch):
    q, k, v = qkv("cpu")
    rapt.forward(q, k, v)
    monkeypatch.setenv("RAPT_KERNELS", "family=generic")
    assert "generic" in rapt.forward(q, k, v).kernels[0]


def test_threads_share_plans_while_the_cache_turns_over(device):
    q, k, v = qkv(device, keys=60)
    wanted = [rapt.attention(q, k[:, :n], v[:, :n]) for n in range(60)]

    def work(n):
        if n % 7 == 0:
            _native.clear_plans()
        return torch.equal(rapt.attention(q, k[:, : n % 60], v[:, : n % 60]), wanted[n % 60])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(240)))


def test_faults_are_reported(device, road):
    q, k, v = qkv(device, grad=True)
    faults = indices(device, int(rapt.Fault.PAGE))
    out = rapt.attention(q, k, v, k_lengths=indices(device, 5, 99), faults=faults)
    out.sum().backward()
    assert faults.item() == rapt.Fault.LENGTH | rapt.Fault.PAGE
    assert q.grad.isfinite().all()


def test_merge_of_shards_is_attention_over_all_keys(device, road):
    q, k, v = qkv(device, grad=True)
    options = {"return_lse": True, "out_dtype": torch.float32}
    cuts = ((0, 0), (0, 5), (5, 13))
    parts = [rapt.attention(q, k[:, a:b], v[:, a:b], **options) for a, b in cuts]
    out, lse = rapt.merge(*zip(*parts, strict=True), out_dtype=q.dtype)
    d_out, d_lse = torch.randn_like(out), torch.randn_like(lse)
    gradients = torch.autograd.grad((out, lse), (q, k, v), (d_out, d_lse))
    reference = oracle.Reference(q, k, v, d_out, d_lse)
    reference.check(out=out, lse=lse)
    for name, got in zip(("d_q", "d_k", "d_v"), gradients, strict=True):
        assert_near(got, reference.exact[name].to(got.dtype))


def test_merge_into_the_first_part(device, road):
    outs, lses = torch.randn(3, 5, 2, 8, device=device), torch.randn(3, 5, 2, device=device)
    wanted = (lses.softmax(0)[..., None] * outs).sum(0), lses.logsumexp(0)
    rapt.merge(outs, lses, outs[0], lses[0])
    assert_near(outs[0], wanted[0])
    assert_near(lses[0], wanted[1])


def test_devices_start_with_the_cpu():
    cpu, *gpus = rapt.devices()
    assert cpu.kind == "cpu" and cpu.processors >= 1 and "generic" in cpu.families
    assert len(gpus) == torch.cuda.device_count()


def test_the_reference_lists_every_option():
    root = Path(__file__).parents[2]
    # Users give these as the dicts `captured` and `d_captured`.
    used = [name for name, (_, *roles) in rapt._native.fields.items() if any(roles)]
    names = {re.sub(r"captured_.*", "captured", name) for name in used}
    documented = set(re.findall(r"\w+", (root / "docs/python.md").read_text()))
    assert len(names) > 60 and set(names) <= documented

    q, k, v = qkv("meta")
    options = dict.fromkeys(rapt._native.options)
    assert rapt.attention(q, k, v, **options).shape == q.shape
    assert not set(options) & set(inspect.signature(rapt.forward).parameters)


def test_a_call_like_the_last_uses_its_own_tensors_and_options(device):
    def tensors(tokens=9, dtype=torch.bfloat16):
        return list(torch.randn(3, 2, tokens, 4, 16, device=device).to(dtype))

    def heads_outermost(xs):
        return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in xs]

    def shifted(xs):
        return [torch.cat((x.new_zeros(1), x.flatten()))[1:].view(x.shape) for x in xs]

    calls = [
        (tensors(), {"scale": 0.5}),
        (tensors(), {"scale": 0.5}),
        (tensors(), {"scale": 0.25}),
        (tensors(), {"softcap": 0.25}),
        (tensors(), {"softcap": 0.25, "causal": True}),
        (tensors(), {}),
        (shifted(tensors()), {}),
        (heads_outermost(tensors()), {}),
        (tensors(), {}),
        (tensors(dtype=torch.float16), {}),
        (tensors(10, torch.float16), {}),
    ]
    outs = [rapt.attention(*inputs, **options) for inputs, options in calls]
    for (inputs, options), out in zip(calls, outs, strict=True):
        assert torch.equal(out, rapt.forward(*inputs, **options).out)
