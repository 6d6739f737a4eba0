"""Inductor's code calls the operators' kernels directly, and means what the operators mean."""

import re

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.profiler import profile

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

ATTENTION = torch.ops.rapt.attention.default
BACKWARD = torch.ops.rapt.attention_backward.default


@pytest.fixture(autouse=True)
def no_cached_code(fresh_compiler):
    with config.patch(force_disable_caches=True):
        yield


def test_a_compiled_step_skips_the_dispatcher(device):
    """This fails if PyTorch moves the private hooks, and the calls fall back to the operators."""
    compiled, inputs = torch.compile(rapt.attention, fullgraph=True), qkv(device, grad=True)
    with_gradients(compiled, *inputs)
    with profile() as profiled:
        with_gradients(compiled, *inputs)
    names = {event.name for event in profiled.events() if event.name.startswith("rapt::")}
    assert names == {"rapt::forward", "rapt::backward"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_kind_of_argument_reaches_the_kernel(device, dynamic):
    lengths, hidden = indices(device, 13, 7), indices(device, 0, 2, 4, 6)

    def function(q, k, v, bias):
        return rapt.attention(
            q,
            k,
            v,
            bias=bias,
            k_lengths=lengths,
            window=(q.shape[1] - 3, None),
            causal=True,
            dropout=0.25,
            seed=5,
            mask_mod="kv_idx != hidden[h]",
            captured={"hidden": hidden},
        )

    inputs = (*qkv(device, grad=True), normal(device, 2, 4, 9, 13, grad=True))
    compiled = torch.compile(function, dynamic=dynamic, fullgraph=True)
    assert_same_function(compiled, function, *inputs)


def test_a_bias_that_inductor_pads_is_not_copied(device):
    def function(q, k, v, table):
        return rapt.attention(q, k, v, bias=table.sin())

    inputs = (*qkv(device, queries=49, keys=49), normal(device, 2, 4, 49, 49))
    compiled = torch.compile(function, fullgraph=True)
    with config.patch(disable_padding_cpu=False):
        _, codes = run_and_get_code(assert_same_function, compiled, function, *inputs)
    biases = [re.findall(r"empty_strided\w+\(\(2, 4, 49, 49\), \(\d+, (\d+)", x) for x in codes]
    (padded,), in_backward = biases
    assert int(padded) > 49 * 49 and not in_backward


def test_an_expanded_bias_stays_small(device):
    def function(q, k, v, table):
        return rapt.attention(q, k, v, bias=table.sin().expand(2, 4, 9, 13))

    inputs = (*qkv(device), normal(device, 13))
    out, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), *inputs)
    assert_near(out, function(*inputs))
    assert "(2, 4, 9, 13), (0, 0, 0, 1)" in code


def test_a_cache_is_written_in_place(device):
    (q, *caches), new = qkv(device, queries=1), qkv(device, keys=1)[1:]

    def function(k, v):
        lengths = indices(device, 3, 9)
        return rapt.attention(q, k, v, k_new=new[0], v_new=new[1], k_lengths=lengths)

    copies = [cache.clone() for cache in caches]
    assert_near(torch.compile(function, fullgraph=True)(*copies), function(*caches))
    assert all(map(torch.equal, copies, caches))


@pytest.mark.parametrize("gradients", ["d_q d_k d_v", "d_q d_k d_v d_bias", "d_v d_q"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"causal": True, "align": "top_left", "scale": 0.3, "softcap": 2.0}, {"window_left": 3}],
    ids=["none", "plain", "decoded"],
)
def test_a_direct_call_gives_the_operators_bits_and_strides(device, settings, gradients):
    def both_passes(forward, backward):
        out, stats = forward(*inputs, **named)
        saved = (out[:1].expand_as(out), out, stats, None, stats[..., 0].cos(), None)
        return [out, stats, *backward(*saved, *inputs, **named, results=gradients)]

    inputs = (*(x.transpose(1, 2) for x in qkv(device)), normal(device, 4, 13, 9).mT)
    named = {"heads_first": True, "deterministic": True, **settings}
    direct = both_passes(ATTENTION.direct, BACKWARD.direct)
    for got, wanted in zip(direct, both_passes(ATTENTION, BACKWARD), strict=True):
        assert torch.equal(got, wanted) and got.stride() == wanted.stride()


def test_a_direct_call_leaves_lazy_tensors_and_modes_to_the_dispatcher(device):
    q, k, v = qkv(device)
    assert_near(ATTENTION.direct(q, k, torch._neg_view(v))[0], -rapt.attention(q, k, v))
    with Operators() as seen:
        out, stats = ATTENTION.direct(q, k, v)
    assert seen.names == ["rapt::attention"]
    others = (out, stats, None, None, None, q, k, v)
    d_q = BACKWARD(out, *others, results="d_q")[0]
    assert_near(BACKWARD.direct(torch._neg_view(out), *others, results="d_q d_k d_v")[0], -d_q)


def test_cached_code_serves_a_rapt_that_has_no_direct_calls(monkeypatch):
    q, k, v = qkv("cpu")
    compiled = torch.compile(rapt.attention, fullgraph=True)
    out, (code,) = run_and_get_code(compiled, q, k, v, causal=True)
    assert "'direct'" in code
    monkeypatch.delattr(ATTENTION, "direct")
    assert torch.equal(compiled(q, k, v, causal=True), out)


@pytest.mark.parametrize("wrapper", ["fx_wrapper", "cpp_wrapper"])
def test_inductors_other_wrappers_call_the_operator(wrapper):
    q, k, v = qkv("cpu")
    with config.patch({wrapper: True, "size_asserts": False, "alignment_asserts": False}):
        out = torch.compile(rapt.attention, fullgraph=True)(q, k, v, causal=True)
    assert_near(out, rapt.attention(q, k, v, causal=True))


def test_shapes_alone_do_not_import_inductor():
    run_python(
        """
        import sys, torch, rapt
        rapt.attention(*torch.empty(3, 1, 2, 1, 8, device="meta"))
        assert "torch._inductor.codegen.wrapper" not in sys.modules
        """
    )
