"""rapt.flex_attention and Python functions, against PyTorch's unfused FlexAttention in float64."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    or_masks,
)
from torch.nn.functional import gelu, silu

import rapt
from targets import SLOW

BATCH, HEADS, TOKENS, DIM = 2, 4, 150, 16


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def inputs(kv_heads=HEADS):
    sizes = (HEADS, kv_heads, kv_heads)
    return [torch.randn(BATCH, heads, TOKENS, DIM, requires_grad=True) for heads in sizes]


def scores(q, k, score_mod=None, mask_mod=None):
    at = torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.size(2))), indexing="ij")
    s = q.double() @ k.double().repeat_interleave(q.size(1) // k.size(1), 1).mT / math.sqrt(DIM)
    s = score_mod(s, *at) if score_mod else s
    return s.masked_fill(~mask_mod(*at), -math.inf) if mask_mod else s


def dense(q, k, v, score_mod=None, mask_mod=None):
    weights = scores(q, k, score_mod, mask_mod).softmax(-1).nan_to_num()
    return weights @ v.double().repeat_interleave(q.size(1) // v.size(1), 1)


def assert_same(got, expected, leaves=()):
    seed = torch.randn_like(got)
    results = [
        [x, *(torch.autograd.grad(x, leaves, seed.to(x.dtype)) if leaves else ())]
        for x in (got, expected)
    ]
    for a, b in zip(*results, strict=True):
        assert (a - b).abs().max() <= 2e-5 * max(b.abs().max(), 1)


OPERATIONS = {
    "floored ints": lambda s, b, h, i, j: s + (i - j) // 7 / 9 + (j - i) % -3,
    "truncated ints": lambda s, b, h, i, j: (
        s + torch.div(i - j, 50, rounding_mode="trunc") + torch.fmod(j - i, 3)
    ),
    "bits": lambda s, b, h, i, j: s + ((i ^ j) & 3) + (~j >> 6) - (1 << h) * (i > j),
    "rounding": lambda s, b, h, i, j: s + (j / 4).round() % 2.5 + ((i - j) / 64).long(),
    "softcap": lambda s, b, h, i, j: 2 * torch.tanh(s / 2),
    "powers": lambda s, b, h, i, j: s**2 / 4 - torch.exp2(-(h + 1.0)) * (i - j).abs() ** 0.5,
    "bends": lambda s, b, h, i, j: s.clamp(-1, 1) + torch.relu(s) + torch.maximum(s, -s / 2),
    "choice": lambda s, b, h, i, j: torch.where((i >= j) | (b == 1), s.sigmoid(), -math.inf),
    "logarithms": lambda s, b, h, i, j: s * torch.log(i + 2.0) / 4 + torch.log1p(s.exp()),
    "activations": lambda s, b, h, i, j: s.erf() + gelu(s) + gelu(s, approximate="tanh") - silu(s),
    "operators": lambda s, b, h, i, j: torch.ops.aten.mul.Tensor(s, (h / 4).tan()),
    "new values": lambda s, b, h, i, j: s * b.new_ones(size=()) + torch.full_like(s, 2) * (j % 2),
    "no score": lambda s, b, h, i, j: s * 0 + torch.sin(j.float()),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_keeps_pytorch_s_meaning(device, name):
    q, k, v = inputs()
    score_mod = OPERATIONS[name]
    assert_same(rapt.flex_attention(q, k, v, score_mod), dense(q, k, v, score_mod), (q, k, v))


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_short_rows_of_a_tensor_are_unrolled(device, compiler):
    q, k, v = inputs()
    places, chosen = torch.randn(TOKENS, 3, requires_grad=True), torch.randint(15, (TOKENS, 4))

    def score_mod(s, b, h, i, j):
        bonus = (chosen[i] == (j // 10).unsqueeze(-1)).any(dim=-1) + (chosen[j] > 7).sum(-1)
        return s - ((places[i] - places[j]).pow(2).sum(-1) + 1).sqrt() + bonus

    torch.compiler.reset()
    attend = rapt.flex_attention
    attend = torch.compile(attend, fullgraph=True, backend=compiler) if compiler else attend
    assert_same(attend(q, k, v, score_mod), dense(q, k, v, score_mod), (q, places))


def learned_pattern():
    table = torch.randn(HEADS, 2 * TOKENS, requires_grad=True)
    heat = torch.tensor(0.7, requires_grad=True)
    documents = torch.arange(TOKENS) // 37

    def score_mod(score, b, h, i, j):
        return score * heat + table[h, i - j]

    near = or_masks(lambda b, h, i, j: j <= i + b, lambda b, h, i, j: j < 5)
    return (
        score_mod,
        and_masks(lambda b, h, i, j: documents[i] == documents[j], near),
        (table, heat),
    )


@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
def test_captured_tensors_get_gradients_under_a_block_mask(device, compiler):
    if (device, compiler) == ("cpu", "inductor") and not SLOW:
        pytest.skip("compiles C++ for half a minute; run with RAPT_SLOW=1")
    q, k, v = inputs(kv_heads=2)
    score_mod, mask_mod, learned = learned_pattern()
    mask = create_block_mask(mask_mod, BATCH, None, TOKENS, TOKENS, device, BLOCK_SIZE=32)
    attend = rapt.flex_attention
    if compiler:
        torch.compiler.reset()
        attend = torch.compile(attend, fullgraph=True, backend=compiler)
    out = attend(q, k, v, score_mod, mask, enable_gqa=True)
    assert_same(out, dense(q, k, v, score_mod, mask_mod), (q, k, v, *learned))


def test_one_compiled_graph_serves_every_length():
    def layer(q, table):
        tokens = q.size(2)
        return rapt.flex_attention(q, q, q, lambda s, b, h, i, j: s + table[i - j + tokens])

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (70, 150, 33):
        q, table = torch.randn(BATCH, HEADS, tokens, DIM), torch.randn(2 * tokens)
        assert torch.equal(compiled(q, table), layer(q, table))
    assert counter.frame_count == 1


def test_attention_takes_the_same_functions(device):
    q, k, v = inputs()
    score_mod, mask_mod, learned = learned_pattern()
    out = rapt.attention(q, k, v, heads_first=True, score_mod=score_mod, mask_mod=mask_mod)
    assert_same(out, dense(q, k, v, score_mod, mask_mod), (q, k, v, *learned))


def test_a_block_mask_s_lists_decide_before_its_function(device):
    """The first block of keys is full, the second is left to the function, the third is hidden."""
    q, k, v = inputs()
    ones, order = torch.ones(1, 1, 3, dtype=torch.int32), torch.arange(3).int().repeat(1, 1, 3, 1)
    lists = ones, order.roll(-1, -1), ones.clone(), order
    mask = BlockMask.from_kv_blocks(*lists, 64, lambda b, h, i, j: j % 2 == 0, (TOKENS, TOKENS))
    expected = dense(q, k, v, None, lambda b, h, i, j: (j < 64) | (j < 128) & (j % 2 == 0))
    assert_same(rapt.flex_attention(q, k, v, block_mask=mask), expected)
    mask.kv_indices.fill_(-1)
    expected = dense(q, k, v, None, lambda b, h, i, j: j < 64)
    assert_same(rapt.flex_attention(q, k, v, block_mask=mask), expected)


def test_the_lse_and_the_largest_scores_are_returned(device):
    q, k, v = inputs()
    score_mod = OPERATIONS["choice"]
    _, aux = rapt.flex_attention(q, k, v, score_mod, return_aux=AuxRequest(True, True))
    assert_same(aux.lse, scores(q, k, score_mod).logsumexp(-1), (q, k))
    assert_same(aux.max_scores, scores(q, k, score_mod).amax(-1))


def test_a_kept_trace_follows_all_that_the_function_reads(device):
    q, k, v = inputs()
    gain, table, items, owner = 1.5, torch.randn(TOKENS), [2], SimpleNamespace(shift=0.5)
    functions = (
        lambda s, b, h, i, j: s * gain + table[j] * items[0],
        lambda s, b, h, i, j: s + owner.shift * (j % 3),
        lambda s, b, h, i, j: s * table[0].item(),
        lambda s, b, h, i, j: s + (table * 2)[j],
    )

    def check():
        for score_mod in functions:
            assert_same(rapt.flex_attention(q, k, v, score_mod), dense(q, k, v, score_mod))

    check()
    table.neg_()
    check()
    gain, table, items[0], owner.shift = -0.5, torch.randn(TOKENS), 3, 2
    check()


def test_deterministic_gradients_do_not_depend_on_the_threads():
    q, k, v = inputs()
    score_mod, _, learned = learned_pattern()
    options = {"heads_first": True, "score_mod": score_mod, "deterministic": True}
    outs = [rapt.attention(q, k, v, threads=threads, **options) for threads in (1, 3)]
    first, second = (torch.autograd.grad(out.square().sum(), learned) for out in outs)
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
def test_a_cuda_graph_reads_captured_tensors_when_it_is_replayed():
    with torch.device("cuda"), torch.no_grad():
        q, k, v = inputs()
        score_mod, mask_mod, (table, _) = learned_pattern()
        mask = create_block_mask(mask_mod, BATCH, None, TOKENS, TOKENS, "cuda")
        rapt.flex_attention(q, k, v, score_mod, mask)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = rapt.flex_attention(q, k, v, score_mod, mask)
        table.normal_()
        graph.replay()
        assert_same(out, dense(q, k, v, score_mod, mask_mod))


def test_other_captured_values_need_no_other_kernel(device):
    def texts(width):
        table = torch.randn(width)
        functions = {"mask_mod": lambda b, h, i, j: (i - j < width) & (table[j % width] > 0)}
        return rapt._functions.expanded(torch.empty(0), functions)["mask_mod"]

    assert texts(40) == texts(90)


class OwnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: OwnGradient.apply(s), "autograd.Function"),
        (lambda s, b, h, i, j: s + j.long() * 10**8 % 7, "kv_idx = 22, .* over 32 bits"),
        (lambda s, b, h, i, j: s + (torch.arange(TOKENS)[j] << 30), "kv_idx = 2, .* over 32 bits"),
        (lambda s, b, h, i, j: s + (torch.ones(4).byte()[h] - 2), "arithmetic in torch.uint8"),
        (lambda s, b, h, i, j: s + j.to(torch.int8), "convert to torch.int8"),
        (lambda s, b, h, i, j: s if i > j else -s, "use torch.where"),
        (lambda s, b, h, i, j: torch.lgamma(s), "use the operation lgamma"),
        (lambda s, b, h, i, j: math.exp(s), "as Python numbers"),
        (lambda s, b, h, i, j: s + [1, 2][h], "index anything but a tensor"),
        (lambda s, b, h, i, j: s + torch.ones(4, 4)[h], "a row of 4 values as one value"),
        (lambda s, b, h, i, j: s + torch.ones(4, 4)[h].max(-1)[0], "max over an axis"),
        (lambda s, b, h, i, j: s + torch.ones(4, 4)[h].unsqueeze(-1).sum(), "as one value"),
        (lambda s, b, h, i, j: s + torch.ones(4, 99)[h].sum(), r"shape \(99,\) as one value"),
        (lambda s, b, h, i, j: s + (i + 2**40) % 3, "32 bits"),
    ],
)
def test_what_cannot_be_traced_is_named(score_mod, message):
    with pytest.raises((rapt.UnsupportedError, ValueError), match=message):
        rapt.flex_attention(*inputs(), score_mod)


def test_a_block_mask_must_fit_the_call():
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, 256, 256, "cpu")
    with pytest.raises(ValueError, match="created for lengths"):
        rapt.flex_attention(*inputs(), block_mask=mask)
    with pytest.raises(ValueError, match="enable_gqa"):
        rapt.flex_attention(*inputs(kv_heads=2))
