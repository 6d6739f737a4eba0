"""Forward-mode and second derivatives by each of PyTorch's ways, against unfused attention's."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional, grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import oracle
import rapt
import rapt.torch
from samples import int32

FORWARD, BACKWARD, FORWARD_TANGENT, BACKWARD_TANGENT = range(4)


@pytest.fixture
def passes(monkeypatch):
    """The passes that have run."""
    seen, run = [], rapt._native.run
    monkeypatch.setattr(rapt._native, "run", lambda *x: seen.append(int(x[0])) or run(*x))
    return seen


def inputs(device="cpu", batch=(2,)):
    shapes = [(5, 2, 8), (6, 1, 8), (6, 1, 4)]
    return tuple(torch.randn(*batch, *shape, device=device) for shape in shapes)


def leaves(x):
    return tuple(one.detach().requires_grad_() for one in x)


def loss_of(f):
    return lambda *x: sum(y.sin().sum() for y in tree_leaves(f(*x)))


def by_dual_numbers(f, x, t):
    with forward_ad.dual_level():
        results = f(*map(forward_ad.make_dual, x, t))
        return [tuple(forward_ad.unpack_dual(y)) for y in tree_leaves(results)]


def one_tangent(f, x, t):
    return func.jvp(lambda k: f(x[0], k, x[2]), x[1:2], t[1:2])


def gradient_through_the_primal(f, x, t):
    x = leaves(x)
    value, rate = func.jvp(loss_of(f), x, t)
    return grad((value - rate.detach()).square(), x)


def gradient_of_the_tangent(f, x, t):
    x, t = leaves(x), leaves(t)
    with forward_ad.dual_level():
        rate = forward_ad.unpack_dual(loss_of(f)(*map(forward_ad.make_dual, x, t))).tangent
    return grad(rate.square(), x + t)


def gradient_penalty(f, x, t):
    x = leaves(x)
    loss = loss_of(f)(*x)
    (loss + sum(g.square().sum() for g in grad(loss, x, create_graph=True))).backward()
    return [one.grad for one in x]


def checkpointed_penalty(f, x, t):
    return gradient_penalty(lambda *y: checkpoint(f, *y, use_reentrant=False), x, t)


def tangent_of_the_gradient(f, x, t):
    with forward_ad.dual_level():
        duals = tuple(map(forward_ad.make_dual, leaves(x), t))
        return [forward_ad.unpack_dual(g).tangent for g in grad(loss_of(f)(*duals), duals)]


ALL = (0, 1, 2)
WAYS = {
    "jvp": func.jvp,
    "dual numbers": by_dual_numbers,
    "one tangent": one_tangent,
    "gradient through the primal": gradient_through_the_primal,
    "gradient of the tangent": gradient_of_the_tangent,
    "gradient penalty": gradient_penalty,
    "checkpointed penalty": checkpointed_penalty,
    "tangent of the gradient": tangent_of_the_gradient,
    "functional.jvp": functional.jvp,
    "functional.vhp": lambda f, x, t: functional.vhp(loss_of(f), x, t),
    "functional.hvp": lambda f, x, t: functional.hvp(loss_of(f), x, t),
    "vectorized hessian": lambda f, x, t: functional.hessian(
        lambda v: loss_of(f)(*x[:2], v), x[2], vectorize=True
    ),
    "jvp of grad": lambda f, x, t: func.jvp(func.grad(loss_of(f), ALL), x, t),
    "grad of jvp": lambda f, x, t: func.grad(lambda *y: func.jvp(loss_of(f), y, t)[1], ALL)(*x),
    "grad of grad": lambda f, x, t: func.grad(loss_of(func.grad(loss_of(f), ALL)), ALL)(*x),
    "jacfwd": lambda f, x, t: func.jacfwd(f, 1)(*x),
    "hessian": lambda f, x, t: func.hessian(loss_of(f), 1)(*x),
    "jacrev of jacfwd": lambda f, x, t: func.jacrev(func.jacfwd(loss_of(f), 2), 0)(*x),
    "jvp of vmap": lambda f, x, t: func.jvp(
        torch.vmap(f), *(tuple(torch.stack((y, -y)) for y in side) for side in (x, t))
    ),
}


def assert_same_derivatives(way, attend, exact, x):
    t = tuple(map(torch.randn_like, x))
    expected = way(exact, *(tuple(y.double() for y in side) for side in (x, t)))
    got = tree_leaves(way(attend, x, t))
    torch.testing.assert_close(
        [y.double() for y in got], tree_leaves(expected), rtol=2e-5, atol=2e-5
    )


def weighted(scores, v):
    """PyTorch cannot take the gradient of its own softmax's tangent."""
    sums = scores.exp().sum(-1, keepdim=True)
    return scores.exp() / sums @ v.transpose(1, 2), sums[..., 0].log()


def formula(q, k, v):
    scores = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 8**0.5 / 2).tanh() * 2
    scores = scores.masked_fill(torch.ones_like(scores[0, 0]).triu(2).bool(), -torch.inf)
    out, lse = weighted(scores, v)
    return out.transpose(1, 2), lse.transpose(1, 2)


@pytest.mark.parametrize("name", WAYS)
def test_each_way_to_differentiate(device, name):
    def attend(*x):
        return rapt.attention(*x, causal=True, softcap=2.0, return_lse=True)

    assert_same_derivatives(WAYS[name], attend, formula, inputs(device))


@pytest.mark.parametrize("name", WAYS)
def test_each_way_reaches_rapt_under_enable(device, passes, name):
    bias = torch.randn(5, 6, device=device)

    def attend(*x):
        return sdpa(*(y.transpose(1, 2) for y in x), bias.to(x[0].dtype), enable_gqa=True)

    def exact(q, k, v):
        return weighted(q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 8**0.5 + bias, v)[0]

    with rapt.torch.enable():
        assert_same_derivatives(WAYS[name], attend, exact, inputs(device))
    assert FORWARD_TANGENT in passes


@pytest.mark.parametrize("name", ["jvp", "gradient penalty", "jvp of grad"])
def test_packing_masks_and_constants(device, name):
    options = {"q_offsets": int32(0, 2, 5), "k_offsets": int32(0, 4, 6), "window": (2, 1)}
    options |= {
        "bias": torch.randn(2, 5, 6),
        "mask": torch.rand(5, 6) < 0.8,
        "sinks": torch.ones(2),
    }
    options = tree_map(lambda x: x.to(device) if torch.is_tensor(x) else x, options)
    attend, exact = (lambda *x, f=f: f(*x, **options) for f in (rapt.attention, oracle.attention))
    assert_same_derivatives(WAYS[name], attend, exact, inputs(device, ()))


@pytest.mark.parametrize("name", ["jvp", "dual numbers"])
def test_a_jvp_is_one_pass(passes, name):
    WAYS[name](rapt.attention, inputs(), inputs())
    assert passes == [FORWARD_TANGENT]


def test_a_word_of_faults_may_be_written_before_a_tangent_is_differentiated():
    faults = torch.zeros(1, dtype=torch.int32)
    way = WAYS["gradient of the tangent"]
    assert_same_derivatives(way, partial(rapt.attention, faults=faults), oracle.attention, inputs())


def test_a_call_without_tangents_in_forward_mode_is_a_plain_one(passes):
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(rapt.attention(*inputs())).tangent is None
    assert passes == [FORWARD]


def test_a_jvp_under_autocast_and_an_operation_in_place(device):
    x, t = inputs(device), inputs(device)
    with torch.autocast(device, torch.bfloat16):
        got = func.jvp(lambda *y: rapt.attention(*y).mul_(2), x, t)
    low = [tuple(y.bfloat16() for y in side) for side in (x, t)]
    torch.testing.assert_close(got, func.jvp(lambda *y: rapt.attention(*y) * 2, *low))


def test_a_compiled_jvp_runs_eagerly(passes):
    x, t = inputs(), inputs()
    got = torch.compile(lambda: func.jvp(rapt.attention, x, t), backend="aot_eager")()
    torch.testing.assert_close(got, func.jvp(oracle.attention, x, t), check_dtype=False)
    assert passes == [FORWARD_TANGENT]


def by_autograd(f):
    def derivative(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return grad(f(x), x, create_graph=True)[0]

    return derivative


@pytest.mark.parametrize(
    ("derivatives", "words"),
    [
        ((by_autograd,) * 3, "third derivative"),
        ((func.grad,) * 3, "third derivative"),
        ((func.grad, func.grad, func.jacfwd), "third derivative"),
        ((func.grad, func.jacfwd, func.grad), "third derivative"),
        ((func.jacfwd, func.grad, func.grad), "third derivative"),
        ((func.jacfwd, func.jacfwd), "of a forward-mode derivative"),
        ((func.jacfwd, func.grad, func.jacfwd), "third derivative|of a forward-mode derivative"),
    ],
)
def test_a_derivative_too_many_is_refused(derivatives, words):
    q, k, v = inputs()
    f = loss_of(lambda x: rapt.attention(q * x, k, v))
    for derivative in derivatives:
        f = derivative(f)
    with pytest.raises(rapt.UnsupportedError, match=words):
        f(torch.tensor(1.0))


@pytest.mark.parametrize("name", ["jvp", "gradient penalty", "jvp of grad"])
@pytest.mark.parametrize(
    "option",
    [{"dropout": 0.5, "seed": 1}, {"score_mod": "score * 2"}, {"qv": torch.ones(2, 5, 2, 4)}],
)
def test_an_option_that_is_not_covered_is_refused_by_name(name, option):
    with pytest.raises(rapt.UnsupportedError, match=next(iter(option))):
        WAYS[name](lambda *x: rapt.attention(*x, **option), inputs(), inputs())


@pytest.mark.parametrize(("name", "shape"), [("bias", (5, 6)), ("sinks", (2,))])
def test_a_learned_constant_is_refused_only_when_it_is_differentiated(name, shape):
    x, learned = leaves(inputs()), torch.randn(shape, requires_grad=True)

    def penalty(f, of):
        return grad(f(*x, **{name: learned}).sin().sum(), of, create_graph=True)[0].square().sum()

    got, exact = (grad(penalty(f, x[0]), x) for f in (rapt.attention, oracle.attention))
    torch.testing.assert_close(got, exact, rtol=2e-5, atol=2e-5)
    out, _ = func.jvp(lambda *y: rapt.attention(*y, **{name: learned}), x, x)
    assert grad(out.sum(), learned)[0].any()
    for derive in (
        lambda: penalty(rapt.attention, x[0]).backward(),
        lambda: grad(penalty(rapt.attention, learned), x),
        lambda: func.jvp(lambda y: rapt.attention(*x, **{name: y}), (learned,), (learned,)),
    ):
        with pytest.raises(rapt.UnsupportedError, match=f"takes {name} as a constant"):
            derive()


def test_enable_leaves_to_pytorch_the_transforms_that_rapt_would_refuse(passes):
    q, k, _ = (x.transpose(1, 2) for x in inputs())
    bias = torch.randn(5, 6)
    with rapt.torch.enable():
        func.jvp(lambda x: sdpa(x, k, k, dropout_p=0.5), (q,), (q,))
        func.grad(lambda x: sdpa(q, k, k, x).sum())(bias)
        func.jacfwd(func.jacfwd(lambda x: sdpa(q * x, k, k).sum()))(torch.tensor(1.0))
        with sdpa_kernel(SDPBackend.MATH):
            func.jvp(lambda x: sdpa(x, k, k), (q,), (q,))
        assert not passes
        got = func.jvp(lambda x: sdpa(q, k, k, x), (bias,), (bias,))
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(got, func.jvp(lambda x: sdpa(q, k, k, x), (bias,), (bias,)))


def test_the_operators_have_their_shapes_and_no_derivatives():
    x = inputs()
    forward, backward = torch.ops.rapt.attention_tangent, torch.ops.rapt.attention_backward_tangent
    results = forward(*x, *x)
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(forward, (*x, *x), {"results": "lse"}, test_utils=checks)
    arguments = (results[0], None, *results, *x, *x)
    torch.library.opcheck(backward, arguments, {"results": "d_q d_v"}, test_utils=checks)
    with pytest.raises(rapt.UnsupportedError, match="this operator has no gradient"):
        forward(*x, *leaves(x))[2].sum().backward()


def test_the_meanflow_example_matches_unfused_attention(device, passes, monkeypatch, capsys):
    flags = f"--steps 12 --batch 8 --tokens 16 --device {device}"
    monkeypatch.setattr(sys, "argv", ["meanflow.py", *flags.split()])
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "meanflow.py"))
    assert example["main"]() is None
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:-1]]
    assert losses[-1] < 0.8 * losses[0]
    assert passes.count(FORWARD_TANGENT) == passes.count(BACKWARD) == 12 * example["LAYERS"]
    assert len(passes) == 2 * 12 * example["LAYERS"]
