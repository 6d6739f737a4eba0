"""rapt.scaled_dot_product_attention and rapt.torch.enable(), against PyTorch's own attention."""

import inspect
import itertools

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional
from torch.nn.attention import SDPBackend, bias, sdpa_kernel

import rapt
from api_inputs import Operators, assert_near, assert_same_function, dtype_on, normal
from api_inputs import rapt_calls as rapt_calls

sdpa = rapt.scaled_dot_product_attention


def stock(q, k, v, mask=None, **keywords):
    if mask is not None and mask.is_floating_point():
        mask = mask.double()
    with rapt.torch.disable(), sdpa_kernel(SDPBackend.MATH):
        out = functional.scaled_dot_product_attention(
            q.double(), k.double(), v.double(), mask, **keywords
        )
    return out.to(q.dtype)


def test_the_signature_is_pytorchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    ours = [
        (p.name, None if p.default is p.empty else p.default, p.kind == p.KEYWORD_ONLY)
        for p in inspect.signature(sdpa).parameters.values()
    ]
    assert ours == [(a.name, a.default_value, a.kwarg_only) for a in schema.arguments]


@pytest.mark.parametrize(
    ("q", "k", "v", "keywords"),
    [
        ((2, 4), (2, 4), (2, 4), {}),
        ((2, 4), (2, 4), (2, 4), {"is_causal": True, "scale": 0.2}),
        ((), (), (), {"is_causal": True}),
        ((3,), (3,), (3,), {}),
        ((2, 4), (), (), {}),
        ((2, 4), (2, 1), (2, 1), {}),
        ((1, 1), (2, 4), (4,), {}),
        ((2, 4), (2, 2), (2, 2), {"enable_gqa": True}),
        ((2, 6), (1, 2), (2, 3), {"enable_gqa": True}),
        ((2, 3, 2), (3, 2), (2, 1, 2), {}),
        ((0, 4), (0, 4), (0, 4), {}),
    ],
)
def test_shapes_broadcast(device, q, k, v, keywords):
    inputs = normal(device, *q, 5, 64), normal(device, *k, 7, 64), normal(device, *v, 7, 64)
    assert_same_function(lambda *x: sdpa(*x, **keywords), lambda *x: stock(*x, **keywords), *inputs)


@pytest.mark.parametrize("shape", [(5, 7), (1, 7), (2, 5, 7), (3, 1, 5, 7), (2, 1, 1, 1, 7)])
def test_masks_broadcast(device, shape):
    q, k, v = (normal(device, 2, 3, 2, tokens, 64) for tokens in (5, 7, 7))
    assert_same_function(sdpa, stock, q, k, v, normal(device, *shape))
    keep = torch.rand(shape, device=device) > 0.6
    assert_same_function(lambda *x: sdpa(*x, keep), lambda *x: stock(*x, keep), q, k, v)


def test_a_finite_mask_is_not_masking(device):
    q, k, v = torch.zeros(1, 1, 2, 64, device=device), *torch.randn(2, 1, 1, 8, 64, device=device)
    mask = torch.tensor([[torch.finfo(torch.float32).min], [-torch.inf]], device=device)
    out = sdpa(q, k, v, mask)
    assert_near(out[0, 0, 0], v[0, 0].mean(0))
    assert not out[0, 0, 1].any()


def test_causal_bias_objects(device):
    q, k, v = (normal(device, 1, 2, tokens, 64) for tokens in (5, 7, 7))
    keep = torch.ones(5, 7, dtype=torch.bool, device=device)
    assert_near(sdpa(q, k, v, bias.causal_lower_right(5, 7)), stock(q, k, v, keep.tril(2)))
    assert_near(sdpa(q, k, v, bias.causal_upper_left(5, 7)), stock(q, k, v, keep.tril()))


@pytest.mark.parametrize(("queries", "keys"), [(3, 8), (8, 3), (5, 5)])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_is_causal_applies_beside_a_causal_bias_object(queries, keys):
    q, k, v = (normal("cpu", 1, 2, tokens, 8) for tokens in (queries, keys, keys))
    keep = torch.ones(queries, keys, dtype=torch.bool).tril()
    for make, diagonal in ((bias.causal_lower_right, keys - queries), (bias.causal_upper_left, 0)):
        got = sdpa(q, k, v, make(queries, keys), is_causal=True)
        assert_near(got, stock(q, k, v, keep.tril(diagonal)))


@pytest.mark.parametrize("sizes", [(5, 6), (8, 8), (3, 9)])
def test_a_lower_right_object_must_have_the_calls_sizes(sizes):
    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 8, 8)
    with pytest.raises(ValueError, match=r"sizes must be \(3, 8\)"):
        sdpa(q, k, k, bias.causal_lower_right(*sizes))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_output_is_stored_as_the_query_is(order):
    q = torch.empty_permuted((2, 3, 5, 8), (*order, 3)).normal_()
    out = sdpa(q, q, q)
    assert out.stride() == q.stride()
    assert_near(out, stock(q, q, q))


def test_dropout_keeps_the_mean():
    q, v = torch.zeros(1, 4, 256, 8), torch.ones(1, 4, 256, 8)
    out = sdpa(q, q, v, None, 0.25)
    assert abs(out.mean() - 1) < 0.01 and out.std() > 0.02


def test_grouped_heads_need_their_flag():
    q, k = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        sdpa(q, k, k)


def test_enable_lasts_for_its_block(rapt_calls):
    bound_before = functional.scaled_dot_product_attention
    q = torch.randn(1, 2, 5, 8)
    with rapt.torch.enable():
        with rapt.torch.enable(), rapt.torch.disable():
            bound_before(q, q, q)
        assert rapt.torch.is_enabled() and not rapt_calls
        bound_before(q, q, q)
    bound_before(q, q, q)
    assert len(rapt_calls) == 1 and not rapt.torch.is_enabled()
    assert torch.backends.mha.get_fastpath_enabled()

    rapt.torch.enable()
    bound_before(q, q, q)
    rapt.torch.disable()
    assert len(rapt_calls) == 2


def test_enable_takes_masks_gradients_and_inference(device, rapt_calls):
    q, k, v = (normal(device, 2, heads, 5, 64) for heads in (4, 2, 2))
    mask = normal(device, 5, 5)

    def attend(*x):
        return functional.scaled_dot_product_attention(*x, enable_gqa=True)

    with rapt.torch.enable():
        assert_same_function(attend, lambda *x: stock(*x, enable_gqa=True), q, k, v, mask)
        with torch.inference_mode():
            out = attend(q.clone(), k.clone(), v.clone())
    assert len(rapt_calls) == 2
    assert torch.equal(out, sdpa(q, k, v, enable_gqa=True))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_enable_leaves_to_pytorch_what_rapt_cannot_do(rapt_calls):
    q = torch.randn(1, 1, 3, 4, requires_grad=True)

    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x)

    with rapt.torch.enable():
        assert torch.autograd.gradcheck(attend, q.double())
        nested = torch.nested.nested_tensor([torch.randn(2, n, 8) for n in (3, 5)])
        assert attend(nested).is_nested
        with sdpa_kernel(SDPBackend.MATH):
            (first,) = torch.autograd.grad(attend(q).sum(), q, create_graph=True)
            assert torch.autograd.grad(first.square().sum(), q)[0].any()
    assert not rapt_calls


@pytest.mark.parametrize("training", [True, False])
def test_enable_reaches_the_transformer_layers(device, training):
    where = {"device": device, "dtype": dtype_on(device), "batch_first": True}
    heads = torch.nn.MultiheadAttention(128, 2, **where).train(training)
    layer = torch.nn.TransformerEncoderLayer(128, 2, 32, dropout=0.0, **where).train(training)
    x = normal(device, 2, 6, 128)
    padding = torch.arange(6, device=device) >= torch.tensor([[6], [4]], device=device)

    def model():
        with torch.set_grad_enabled(training):
            return layer(heads(x, x, x, key_padding_mask=padding, need_weights=False)[0])

    wanted = model()
    with rapt.torch.enable(), Operators() as seen:
        got = model()
    assert seen.names.count("rapt::attention") == 2
    assert_near(got, wanted)


def test_enable_under_autocast(device):
    q = torch.randn(1, 2, 5, 64, device=device)
    with rapt.torch.enable(), torch.autocast(device, torch.bfloat16):
        out = functional.scaled_dot_product_attention(q, q, q)
    assert torch.equal(out, sdpa(*[q.bfloat16()] * 3))


def test_enable_under_compile(device):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    def attend(*x):
        return functional.scaled_dot_product_attention(*x, is_causal=True)

    backend = aot_autograd(fw_compiler=record)
    with rapt.torch.enable():
        compiled = torch.compile(attend, backend=backend, fullgraph=True, dynamic=True)
        for tokens in (5, 9):
            inputs = [normal(device, 3, 2, tokens, 64) for _ in "qkv"]
            assert_same_function(compiled, lambda *x: stock(*x, is_causal=True), *inputs)
    assert len(graphs) == 2 and all("rapt.attention" in code for code in graphs)
