"""Whatever runs with PyTorch's attention runs the same under rapt.torch.enable()."""

import contextlib
import itertools
import random
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

import rapt
from api_inputs import assert_near, normal, with_gradients
from api_inputs import rapt_calls as rapt_calls
from rapt.torch import _stand_in


def on_both(function):
    """The results of PyTorch's attention, then Rapt's."""
    wanted = function()
    with rapt.torch.enable():
        return wanted, function()


def assert_all_near(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        assert_near(a, b)


def view_of(draw, x):
    """The same shape, stored in any order, and perhaps sliced, expanded or lazily negated."""
    order = list(range(x.ndim))
    order[:-1] = draw.sample(order[:-1], k=len(order[:-1]))
    if draw.random() < 0.1:
        draw.shuffle(order)
    shape, axis = list(x.shape), draw.randrange(x.ndim or 1)
    kind = draw.choice(["dense"] * 3 + ["sliced", "expanded", "negated"]) if x.ndim else "dense"
    if kind == "sliced":
        shape[axis] *= 3
        wide = torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)
        return wide.narrow(axis, 1, x.shape[axis]).copy_(x)
    x = torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device).copy_(x)
    if kind == "expanded":
        return x.narrow(axis, 0, 1).expand(shape)
    return torch._neg_view(x) if kind == "negated" and x.is_floating_point() else x


def drawn_call(seed, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    leading = [draw.choice([1, 2, 3]) for _ in range(draw.choice([0, 1, 2, 2, 2, 2, 2, 3, 4]))]
    queries, keys = draw.choice([1, 5]), draw.choice([1, 7, 8])
    dim = draw.choice([8, 8, 8, 3])
    keywords = {"scale": draw.choice([None, None, 0.3, 1.0]), "is_causal": draw.random() < 0.3}
    own = [list(leading) for _ in "qkv"]
    if leading and draw.random() < 0.2:
        keywords["enable_gqa"] = True
        own[0][-1] = leading[-1] = 2 * leading[-1]
    elif draw.random() < 0.2:
        own = [[draw.choice([n, 1]) for n in leading][draw.randrange(2) :] for _ in "qkv"]
    ends = (queries, dim), (keys, dim), (keys, draw.choice([dim, dim, dim, 16]))
    inputs = [normal(device, *first, *last) for first, last in zip(own, ends, strict=True)]
    scores = [draw.choice([n, n, 1]) for n in (*leading, queries, keys)]
    mask = torch.randn(scores[draw.choice([0, 0, draw.randint(0, len(scores))]) :], device=device)
    kind = draw.choice([None, None, "bool", "own", "float32", "learned"])
    if kind == "learned":
        inputs.append(mask.to(inputs[0].dtype))
    elif kind == "bool":
        keywords["attn_mask"] = view_of(draw, mask > -0.5)
    elif kind:
        keywords["attn_mask"] = view_of(draw, mask.to(inputs[0].dtype) if kind == "own" else mask)
    return partial(attend, **keywords), [view_of(draw, x) for x in inputs]


def strides_that_matter(x):
    return [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def sound_kernels(function, inputs):
    """On a GPU, PyTorch's fused kernels crash on misaligned tensors, and cuDNN misreads masks."""
    tensors = [*inputs, *filter(torch.is_tensor, function.keywords.values())]
    if any(x.is_cuda and x.data_ptr() % 16 for x in tensors):
        return [SDPBackend.MATH]
    usual = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return usual if len(tensors) > 3 else [SDPBackend.CUDNN_ATTENTION, *usual]


@pytest.mark.filterwarnings("ignore")
def test_drawn_shapes_masks_and_views(device, rapt_calls):
    taken, other_strides = 0, {}
    for seed in range(600):
        function, inputs = drawn_call(seed, device)
        kernels = sound_kernels(function, inputs)
        unfused = kernels == [SDPBackend.MATH]
        try:
            with sdpa_kernel(kernels):
                wanted = [function(*inputs), *with_gradients(function, *inputs)]
        except (RuntimeError, IndexError):
            continue
        taken += 1
        with rapt.torch.enable(), contextlib.nullcontext() if unfused else sdpa_kernel(kernels):
            got = [function(*inputs), *with_gradients(function, *inputs)]
        for a, b in zip([] if unfused else got[:2], wanted, strict=False):
            # Where PyTorch slices a padded output, Rapt's has the same order without the gaps.
            if strides_that_matter(a) != strides_that_matter(torch.empty_like(b)):
                other_strides[seed] = a.shape, a.stride(), b.stride()
        # Sums over broadcast axes grow, and a GPU rounds them to 16 bits.
        for a, b in zip(got, wanted, strict=True):
            size = b.abs().max().clamp(min=1)
            assert_near(a / size, b / size)
    assert not other_strides
    assert taken > 400 and len(rapt_calls) > 1.95 * taken


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_dropout_gives_pytorchs_strides(device, order):
    q = torch.empty_permuted((2, 3, 5, 8), (*order, 3), device=device).normal_()
    wanted, got = on_both(lambda: attend(q, q, q, dropout_p=0.5))
    assert got.stride() == wanted.stride()


@pytest.mark.parametrize("edited", ["query", "key", "value", "mask", "out"])
@pytest.mark.parametrize("mask_type", [torch.bool, torch.float32])
@pytest.mark.parametrize("shape", [(2, 2, 5, 8), (2, 5, 8)])
def test_what_pytorch_lets_a_program_overwrite(device, shape, mask_type, edited, rapt_calls):
    def gradients():
        torch.manual_seed(0)
        leaves = [torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in "qkv"]
        tensors = [x.requires_grad_().clone() for x in leaves]
        mask = (torch.rand(8, 8, device=device) > 0.3)[:5, :5]
        tensors.append(mask if mask_type == torch.bool else mask.bfloat16())
        tensors.append(attend(*tensors))
        tensors[["query", "key", "value", "mask", "out"].index(edited)].mul_(edited == "out")
        return torch.autograd.grad(tensors[-1].square().sum(), leaves)

    try:
        wanted = gradients()
    except RuntimeError:
        with rapt.torch.enable(), pytest.raises(RuntimeError, match="inplace operation"):
            gradients()
    else:
        with rapt.torch.enable():
            for a, b in zip(gradients(), wanted, strict=True):
                assert_near(a / b.abs().max(), b / b.abs().max())
    assert rapt_calls


@pytest.mark.parametrize(
    "loss",
    [
        lambda out: torch.complex(out.detach(), out).conj().mul(1 + 2j).imag.sum(),
        lambda out: torch._neg_view(out).mul(torch.arange(8.0)).sum(),
        lambda out: out.sgn().sum(),
        lambda out: out.mean(),
        lambda out: out[..., :0].sum(),
    ],
)
def test_lazy_and_expanded_output_gradients(loss):
    q = torch.randn(1, 2, 5, 8, requires_grad=True)
    assert_all_near(*on_both(lambda: torch.autograd.grad(loss(attend(q, q, q)), q)))


@pytest.mark.parametrize("mask_type", [None, torch.bool, torch.float32, torch.float16])
def test_autocast_of_mixed_types(device, mask_type, rapt_calls):
    inputs = [torch.randn(1, 2, 5, 8, device=device) for _ in "qkv"]
    mask = mask_type and torch.ones(5, 5, device=device).tril().to(mask_type)

    @torch.autocast(device, torch.bfloat16)
    def mixed(q, k, v):
        return attend(q, k.half(), v.bfloat16(), mask)

    for got, wanted in zip(*on_both(lambda: with_gradients(mixed, *inputs)), strict=True):
        assert got.dtype == wanted.dtype
        assert_near(got.bfloat16(), wanted.bfloat16())
    assert rapt_calls


@pytest.mark.parametrize(
    "change",
    [
        {"scale": 1e-60},
        {"scale": -0.5},
        {"dropout_p": 1.0},
        {"key": torch.ones(1, 2, 0, 8), "value": torch.ones(1, 2, 0, 8)},
        {"value": torch.ones(1, 2, 5, 0)},
        {"attn_mask": torch.full((5, 5), -torch.inf)},
        {"attn_mask": torch.zeros(5, 5, dtype=torch.bool)},
        {"attn_mask": torch.full((5, 5), torch.finfo(torch.float32).min)},
    ],
)
def test_odd_values(change):
    q = torch.randn(1, 2, 5, 8)
    assert_near(*on_both(lambda: attend(**{"query": q, "key": q, "value": q} | change)))


@pytest.mark.parametrize(
    "change",
    [
        {"key": torch.ones(1, 2, 5, 4)},
        {"attn_mask": torch.ones(3, 3)},
        {"attn_mask": torch.ones(5, 5, dtype=torch.int64)},
        {"key": torch.ones(1, 3, 5, 8)},
    ],
)
def test_a_bad_call_gets_pytorchs_error(change):
    def message():
        q = torch.randn(1, 2, 5, 8)
        with pytest.raises(RuntimeError) as error:
            attend(**{"query": q, "key": q, "value": q} | change)
        return str(error.value)

    wanted, got = on_both(message)
    assert got == wanted


def test_a_problem_that_the_device_refuses_goes_to_pytorch(monkeypatch):
    def refuse(*arguments):
        raise rapt.UnsupportedError("no kernel")

    monkeypatch.setattr(rapt._native, "run", refuse)
    q = torch.randn(1, 2, 5, 8)
    wanted, got = on_both(lambda: with_gradients(attend, q, q, q))
    assert all(map(torch.equal, got, wanted))


@pytest.mark.parametrize("families", ["", "portable", None])
def test_a_card_without_kernels_is_known_while_tracing(monkeypatch, families):
    def describe(kind, index):
        if families is None:
            raise RuntimeError("no driver")
        return "card", "sm_75", families, "", 1, 1

    monkeypatch.setattr(rapt._native, "device_describe", describe)
    monkeypatch.setattr(_stand_in, "_has_kernels", _stand_in._has_kernels.__wrapped__)
    mode = torch._subclasses.FakeTensorMode()
    q = torch._subclasses.FakeTensor(mode, torch.empty(1, 2, 5, 8, device="meta"), "cuda:0")
    assert _stand_in._takes(q, q, q, None) == bool(families)
