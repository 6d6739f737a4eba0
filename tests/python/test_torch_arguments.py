"""No argument is dropped or misread: lazy tensors, and numbers that come as arrays."""

from functools import partial

import numpy as np
import pytest
import torch

import rapt
from api_inputs import Operators, assert_near, assert_same_function, indices, normal, qkv
from rapt.compat import fa2, fa3, fa4
from rapt.torch import _schema

ops = torch.ops.rapt

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def negated(x):
    """The same values, stored with the other sign."""
    return torch._neg_view(-x)


def test_every_tensor_may_be_a_negated_view(device):
    q, k, v = qkv(device)
    given = {"q": q, "k": k, "v": v, "bias": normal(device, 9, 13), "sinks": normal(device, 4)}
    given |= {"k_lengths": indices(device, 5, 13), "scale": torch.tensor(0.25)}
    done = rapt.forward(**given, lse=True)
    backward = {"d_out": torch.randn_like(q), "out": done.out, "lse": done.lse, "d_lse": done.lse}
    wanted = rapt.backward(**given, **backward)
    for name, x in given.items():
        assert_near(rapt.attention(**given | {name: negated(x)}), done.out)
        assert_near(rapt.forward(**given | {name: negated(x)}).out, done.out)
    for name, x in (given | backward).items():
        assert_near(rapt.backward(**given | backward | {name: negated(x)}).d_k, wanted.d_k)
    assert rapt.plan_forward(**given | {"k": negated(k)}).kernels
    assert_same_function(lambda *x: rapt.attention(*map(negated, x)), rapt.attention, q, k, v)


def test_buffers_and_merged_parts_may_be_negated_views(device):
    q, k, v = qkv(device)
    done, out, d_q = rapt.forward(q, k, v, lse=True), negated(q), negated(q)
    rapt.forward(q, k, v, out=out)
    assert_near(out, done.out)
    wanted = rapt.backward(q, q, k, v, done.out, lse=done.lse).d_q
    rapt.backward(q, q, k, v, done.out, lse=done.lse, d_q=d_q)
    assert_near(d_q, wanted)

    parts = torch.stack([done.out, q]), torch.stack([done.lse, done.lse + 1])
    wanted = rapt.merge(*parts)
    for got in (
        rapt.merge(*map(negated, parts)),
        rapt.merge(*parts, out=negated(q)),
        rapt.merge(*parts, lse=negated(done.lse)),
    ):
        assert_near(got[0], wanted[0])
        assert_near(got[1], wanted[1])


def test_zeros_without_memory():
    q, k, v = qkv("cpu")
    got = rapt.attention(torch._efficientzerotensor(q.shape), k, v)
    assert_near(got, rapt.attention(torch.zeros_like(q), k, v))


def test_a_refused_append_through_the_operator_writes_nothing():
    q, k_new, v_new = qkv("cpu", queries=1, keys=1)
    k, v = torch.zeros(2, 2, 4, 2, 64)
    append = partial(rapt.forward, k_new=k_new, v_new=v_new, k_lengths=indices("cpu", 0, 1))
    with pytest.raises(ValueError, match="negated"):
        append(q, negated(k), v)
    for bad in ({"lse": torch.empty(3)}, {"out": q[:1].expand(q.shape)}, {"out": None}):
        with Operators(), pytest.raises(ValueError, match=next(iter(bad))):
            append(q, k, v, **bad)
    assert not k.any() and not v.any()
    version = k._version
    with Operators():
        append(q, k, v, lse=torch.empty(2, 1, 4))
    assert k.any() and k._version > version


def test_out_dtype_must_agree_with_a_buffer_under_a_mode():
    q, k, v = qkv("cpu")
    with Operators(), pytest.raises(ValueError, match="out_dtype"):
        rapt.forward(q, k, v, out=q.bfloat16(), out_dtype=torch.float32)


LEARNED = {
    "scale": lambda x, t: rapt.attention(x, x, x, scale=t),
    "softcap": lambda x, t: rapt.attention(x, x, x, softcap=t),
    "dropout": lambda x, t: rapt.attention(x, x, x, dropout=t),
    "scale in sdpa": lambda x, t: rapt.scaled_dot_product_attention(x, x, x, scale=t),
    "dropout in sdpa": lambda x, t: rapt.scaled_dot_product_attention(x, x, x, None, t * 0),
    "scale in fa2": lambda x, t: fa2.flash_attn_func(x, x, x, softmax_scale=t),
    "softcap in fa2": lambda x, t: fa2.flash_attn_func(x, x, x, softcap=t),
    "scale in fa3": lambda x, t: fa3.flash_attn_func(x, x, x, softmax_scale=t),
    "softcap in fa4": lambda x, t: fa4.flash_attn_func(x, x, x, softcap=t)[0],
}


@pytest.mark.parametrize("name", LEARNED)
@pytest.mark.parametrize("others_learn", [False, True])
def test_a_number_that_needs_a_gradient_is_refused(name, others_learn):
    x = torch.randn(1, 4, 2, 8, requires_grad=others_learn)
    number, call = torch.tensor(0.5, requires_grad=True), LEARNED[name]
    refused = partial(pytest.raises, rapt.UnsupportedError, match=f"{name.split()[0]} requires a")
    with refused():
        call(x, number).sum().backward()
    with refused(), Operators():
        call(x, number).sum().backward()
    with refused():
        torch.func.grad(lambda t: call(x, t).sum())(number)
    with torch.no_grad():
        assert call(x, number).isfinite().all()


def test_a_compiled_number_that_needs_a_gradient_is_refused():
    compiled = torch.compile(LEARNED["scale"], backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="scale requires a gradient"):
        compiled(torch.randn(1, 4, 2, 8), torch.tensor(0.5, requires_grad=True)).sum().backward()


def test_backward_has_the_numbers_that_forward_had():
    def changed_afterwards(*inputs):
        scale, cap, window = torch.tensor(0.25), np.array(2.0), [torch.tensor(3), 1]
        out = rapt.attention(*inputs, scale=scale, softcap=cap, window=window)
        scale.zero_(), cap.fill(9), window[0].zero_(), window.reverse()
        return out

    steady = partial(rapt.attention, scale=0.25, softcap=2.0, window=(3, 1))
    assert_same_function(changed_afterwards, steady, *qkv("cpu"))


NUMBERS = {
    **{"scale": 0.25, "softcap": 2.0, "dropout": 0.25, "seed": 5, "offset": 8, "chunk": 8},
    **{"first_batch": 1, "first_head": 2, "q_position": 3, "k_position": 1, "threads": 1},
    **{"max_q_length": 9, "max_k_length": 13, "splits": 1, "reserved_sms": 0, "shared_prefix": 0},
    "key_block": 0,
}


def test_the_numbers_above_are_all_there_are():
    numeric = {name for name, kind in _schema.KINDS.items() if kind in ("int", "float", "seed")}
    assert numeric == NUMBERS.keys()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("wrap", [lambda x: np.array(x)[()], torch.tensor], ids=["numpy", "tensor"])
def test_numbers_in_arrays_compile_into_one_graph(backend, wrap):
    blocks = torch.ones(3, 4, dtype=torch.bool).tril(1)

    def attend(numbers, left, side, *inputs):
        masks = {"window": (left, None), "block_mask": blocks, "block_size": side}
        return rapt.attention(*inputs, **masks, **numbers)

    compiled = torch.compile(attend, backend=backend, fullgraph=True)
    for changed in ({}, {"scale": 0.5, "dropout": 0.0, "chunk": 4}):
        plain = NUMBERS | changed
        arrays = {name: wrap(x) for name, x in plain.items()}, wrap(6), wrap(4)
        with torch.compiler.set_stance("fail_on_recompile" if changed else "default"):
            wanted = partial(attend, plain, 6, 4)
            assert_same_function(partial(compiled, *arrays), wanted, *qkv("cpu"))


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.array])
def test_numpy_numbers_in_every_entry_point(kind):
    def calls(x, scale, rate):
        out = rapt.scaled_dot_product_attention(x, x, x, None, rate, scale=scale)
        out = out + fa2.flash_attn_func(x, x, x, rate, 1 / np.sqrt(16))
        out = out + fa3.flash_attn_func(x, x, x, softmax_scale=scale)
        done = rapt.forward(x, x, x, scale=scale, dropout=rate, lse=True)
        keywords = {"scale": scale, "dropout": rate, "dropout_state": done.dropout_state}
        return out + rapt.backward(x, x, x, x, done.out, lse=done.lse, **keywords).d_q

    x, numbers = torch.randn(1, 4, 4, 16), (kind(0.5), kind(0.0))
    wanted = calls(x, 0.5, 0.0)
    assert_near(calls(x, *numbers), wanted)
    with Operators():
        assert_near(calls(x, *numbers), wanted)
    assert_near(torch.compile(calls, backend="aot_eager", fullgraph=True)(x, *numbers), wanted)


def test_a_numpy_flag_compiles():
    q, k, v = qkv("cpu")
    compiled = torch.compile(lambda on: rapt.attention(q, k, v, causal=on), backend="eager")
    for on in (np.True_, np.False_):
        assert_near(compiled(on), rapt.attention(q, k, v, causal=bool(on)))


def test_vmap_over_a_scale():
    q, k, v = qkv("cpu")
    got = torch.vmap(lambda scale: rapt.attention(q, k, v, scale=scale))(torch.tensor([0.25, 0.5]))
    assert_near(got, torch.stack([rapt.attention(q, k, v, scale=x) for x in (0.25, 0.5)]))
