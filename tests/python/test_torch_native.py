"""Rapt among PyTorch's own: the registry, varlen, jagged tensors, FLOPs, the profiler, models."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import attention as registry
from torch.nn import functional
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.flop_counter import FlopCounterMode

import oracle
import rapt
import rapt.torch
from api_inputs import (
    assert_near,
    assert_same_function,
    indices,
    normal,
    qkv,
    rapt_calls,  # noqa: F401
    run_python,
    with_gradients,
)

OFFSETS = (0, 5, 5, 19)

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def packed(device, kv_heads=4):
    return [normal(device, OFFSETS[-1], heads, 64) for heads in (4, kv_heads, kv_heads)]


def exact(q, k, v, offsets, **options):
    wide = (x.double() for x in (q, k, v))
    return oracle.attention(*wide, q_offsets=offsets, k_offsets=offsets, **options).to(q.dtype)


def test_the_registry_switches_and_a_counter_sees_the_first_call():
    run_python("""
        import torch, rapt
        from torch.nn import attention
        from torch.utils.flop_counter import FlopCounterMode
        x = torch.randn(1, 2, 3, 8)
        with FlopCounterMode(display=False) as counter:
            attention.activate_flash_attention_impl("RAPT")
            torch.nn.functional.scaled_dot_product_attention(x, x, x)
        assert counter.get_flop_counts()["Global"] == {torch.ops.rapt.attention: 4 * 2 * 9 * 8}
        attention.restore_flash_attention_impl()
        assert not rapt.torch.is_enabled()
    """)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 1)])
@pytest.mark.filterwarnings("error::UserWarning")
def test_varlen_attention_runs_on_rapt(device, window, rapt_calls):  # noqa: F811
    offsets = indices(device, *OFFSETS)
    sides = tuple(None if side < 0 else side for side in window)

    def attend(q, k, v):  # backward comes after the switch is off again
        registry.activate_flash_attention_impl("RAPT")
        try:
            return varlen_attn(q, k, v, offsets, offsets, 14, 14, window_size=window, scale=0.2)
        finally:
            registry.restore_flash_attention_impl()

    assert_same_function(
        attend, lambda *x: exact(*x, offsets, window=sides, scale=0.2), *packed(device)
    )
    assert rapt_calls == [1]


def test_varlen_attention_compiles_and_gives_its_lse(device, rapt_calls):  # noqa: F811
    offsets = indices(device, *OFFSETS)

    def attend(q, k, v):
        out, lse = varlen_attn(q, k, v, offsets, offsets, 14, 14, return_aux=AuxRequest(lse=True))
        return out + lse.detach().T[..., None].to(out.dtype)

    def reference(q, k, v):
        out, lse = rapt.attention(q, k, v, q_offsets=offsets, k_offsets=offsets, return_lse=True)
        return out + lse.detach()[..., None].to(out.dtype)

    with rapt.torch.enable():
        compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
        assert_same_function(compiled, reference, *packed(device))
    assert len(rapt_calls) == 2


def test_the_dense_flash_operator_runs_on_rapt(device, rapt_calls):  # noqa: F811
    def attend(q, k, v):
        forward = torch.ops.aten._flash_attention_forward
        return forward(q, k, v, None, None, 9, 13, 0.0, True, False)[0]

    with rapt.torch.enable():
        assert_same_function(attend, lambda *x: rapt.attention(*x, causal=True), *qkv(device))
    assert len(rapt_calls) == 2


def test_pytorchs_flash_kernels_run_while_rapt_is_off(gpu, rapt_calls):  # noqa: F811
    offsets = indices(gpu, *OFFSETS)

    def attend(q, k, v):
        return varlen_attn(q, k, v, offsets, offsets, 14, 14)

    with rapt.torch.enable(), rapt.torch.disable():
        assert_same_function(attend, lambda *x: exact(*x, offsets), *packed(gpu))
    assert not rapt_calls


def enabled(q, k, v):
    with rapt.torch.enable():
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


JAGGED = {
    "attention": lambda *x: rapt.attention(*x, causal=True),
    "sdpa": lambda *x: rapt.scaled_dot_product_attention(
        *[y.transpose(1, 2) for y in x], is_causal=True, enable_gqa=True
    ).transpose(1, 2),
    "enable": lambda *x: enabled(*[y.transpose(1, 2) for y in x]).transpose(1, 2),
}


@pytest.mark.parametrize("road", JAGGED)
def test_jagged_tensors(device, road, rapt_calls):  # noqa: F811
    offsets = torch.tensor(OFFSETS, device=device)

    def attend(*values):
        nested = [torch.nested.nested_tensor_from_jagged(x, offsets) for x in values]
        return (JAGGED[road](*nested) + nested[0]).values()  # the sum needs q's very offsets

    def reference(q, k, v):
        return exact(q, k, v, offsets, causal=True) + q

    assert_same_function(attend, reference, *packed(device, kv_heads=2))
    assert rapt_calls == [1]


@pytest.mark.parametrize("attend", [rapt.scaled_dot_product_attention, None])
def test_jagged_tensors_compile(device, attend, rapt_calls):  # noqa: F811
    offsets = torch.tensor(OFFSETS, device=device)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(x):
        x = x.transpose(1, 2)
        return (attend or functional.scaled_dot_product_attention)(x, x, x).transpose(1, 2)

    with rapt.torch.enable():
        assert_same_function(
            lambda x: compiled(torch.nested.nested_tensor_from_jagged(x, offsets)).values(),
            lambda x: exact(x, x, x, offsets),
            packed(device)[0],
        )
    assert rapt_calls == [1]


def test_jagged_keys_with_gaps_serve_dense_queries():
    q, k, _ = qkv("cpu")
    starts, lengths = torch.tensor([2, 0]), torch.tensor([7, 4])
    keys = torch.nested.narrow(k, 1, starts, lengths, layout=torch.jagged)
    wanted = rapt.attention(q, k, k, k_starts=starts, k_lengths=lengths)
    assert_near(rapt.attention(q, keys, keys), wanted)
    with pytest.raises(ValueError, match="jagged tensors take no bias"):
        rapt.attention(q, keys, keys, bias=torch.zeros(9, 13))
    with pytest.raises(ValueError, match="same offsets"):
        rapt.attention(q, keys, k)


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        with_gradients(function, *inputs)
    return counter.get_total_flops()


def test_flops_are_counted_as_pytorch_counts_them():
    from torch.utils.flop_counter import sdpa_backward_flop_count, sdpa_flop_count

    q, k, v = normal("cpu", 2, 4, 9, 16), normal("cpu", 2, 4, 13, 16), normal("cpu", 2, 4, 13, 8)
    shapes = q.shape, k.shape, v.shape
    wanted = sdpa_flop_count(*shapes) + sdpa_backward_flop_count((2, 4, 9, 8), *shapes)
    assert flops(rapt.scaled_dot_product_attention, q, k, v) == wanted

    offsets = indices("cpu", *OFFSETS)
    counted = flops(
        lambda *x: rapt.attention(*x, q_offsets=offsets, k_offsets=offsets), *packed("cpu")
    )
    assert counted == 14 * (5 * 5 + 14 * 14) * 4 * 64


def test_the_profiler_names_rapt():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        rapt.attention(*qkv("cpu"))
        with_gradients(rapt.attention, *qkv("cpu"))
    counts = {event.key: event.count for event in profile.key_averages()}
    assert (counts["rapt::forward"], counts["rapt::backward"]) == (2, 1)
    assert counts["RaptAttentionBackward"] == 1


@pytest.mark.parametrize("attend", ["attention", "sdpa"])
def test_a_changing_scale_or_rate_compiles_and_plans_nothing(device, attend):
    q, k, v = qkv(device, kv_heads=4, keys=9)

    def function(q, scale, rate):
        if attend == "sdpa":
            return rapt.scaled_dot_product_attention(q, k, v, dropout_p=rate, scale=scale)
        return rapt.attention(q, k, v, scale=scale, dropout=rate)

    def results(function, step):
        torch.manual_seed(step)
        return with_gradients(lambda q: function(q, 0.1 * step, 0.1 + 0.05 * step), q)

    counter = CompileCounterWithBackend("aot_eager")
    compiled, seen = torch.compile(function, backend=counter, fullgraph=True), []
    for step in range(1, 6):
        for got, wanted in zip(results(compiled, step), results(function, step), strict=True):
            assert_near(got, wanted)
        seen.append((counter.frame_count, rapt._native.plan_count()))
    assert seen[1] == seen[-1]  # the compiler takes a number for constant until it has changed


@pytest.mark.parametrize("captures", [False, True])
def test_a_graph_that_may_be_captured_takes_no_number_from_the_host(captures, monkeypatch):
    def noted(graph, *arguments, **settings):
        codes.append(graph.code)
        return graph

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", noted)
    codes, (q, k, v) = [], qkv("cpu")
    mode = "reduce-overhead" if captures else "default"
    compiled = torch.compile(rapt.attention, mode=mode, dynamic=True, fullgraph=True)
    for scale in (0.1, 0.2):
        assert_near(compiled(q, k, v, scale=scale), rapt.attention(q, k, v, scale=scale))
    assert ["extra_names" in code for code in codes] == ([False, False] if captures else [True])


def test_a_changing_scale_is_not_frozen_into_a_cuda_graph(gpu):
    q, k, v = qkv(gpu)

    def function(scale):
        return rapt.attention(2 * q, k, v, scale=scale) + 1

    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for step in range(1, 8):
        assert_near(compiled(0.02 * step), function(0.02 * step))


def timm_model(device):
    timm = pytest.importorskip("timm", reason="needs timm")
    model = timm.models.VisionTransformer(32, 8, embed_dim=64, depth=2, num_heads=2)
    return model.to(device), torch.randn(2, 3, 32, 32, device=device), 2


def diffusers_model(device):
    diffusers = pytest.importorskip("diffusers", reason="needs diffusers")
    model = diffusers.PixArtTransformer2DModel(
        *(2, 16), num_layers=2, cross_attention_dim=32, sample_size=8, caption_channels=8
    ).to(device)
    text, kept = torch.randn(2, 5, 8), torch.arange(5) < torch.tensor([[5], [3]])
    given = {"encoder_hidden_states": text, "encoder_attention_mask": kept, "timestep": kept[:, 0]}
    given = {name: x.to(device) for name, x in given.items()}
    return lambda x: model(x, **given).sample, torch.randn(2, 4, 8, 8, device=device), 4


@pytest.mark.parametrize("make", [timm_model, diffusers_model])
def test_other_libraries_models_run_on_rapt(device, make, rapt_calls):  # noqa: F811
    model, x, attentions = make(device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        wanted = with_gradients(model, x)
        with rapt.torch.enable():
            torch.testing.assert_close(with_gradients(model, x), wanted, atol=2e-4, rtol=2e-4)
    assert len(rapt_calls) == attentions
