"""rapt.torch.enable() and disable() in every order with checkpoints, the compiler and threads."""

import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils import checkpoint

from api_inputs import assert_near, assert_same_function, normal, run_python
from api_inputs import rapt_calls as rapt_calls
from rapt.torch import _switch, disable, enable, is_enabled

SWITCH = {True: enable, False: disable}
BOTH_WAYS = list(itertools.product([True, False], repeat=2))


@pytest.fixture(autouse=True)
def ends_disabled():
    torch.compiler.reset()
    yield
    assert not is_enabled() and torch.backends.mha.get_fastpath_enabled()
    assert "rapt" not in torch.compiler.config.cache_key_tag


def block(x):
    """Both attention and what follows it draw random numbers."""
    return torch.dropout(attend(x.sin(), x.cos(), x, dropout_p=0.3), 0.3, True).square()


def partly_excepted(x):
    x = block(x)
    with disable():
        x = block(x)
    with enable():
        x = block(x)
    return block(x)


class Recompute(torch.autograd.Function):
    """Checkpointing as other libraries write it."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach()
        ctx.random = torch.get_device_module(x.device) if x.is_cuda else torch
        ctx.state = ctx.random.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx, d_out):
        ctx.random.set_rng_state(ctx.state)
        with torch.enable_grad():
            out = ctx.function(ctx.x.requires_grad_())
        return None, *torch.autograd.grad(out, ctx.x, d_out)


reentrant = partial(checkpoint.checkpoint, use_reentrant=True)
plain = partial(checkpoint.checkpoint, use_reentrant=False)
kept = [torch.ops.rapt.attention.default, torch.ops.aten.bmm.default]
CHECKPOINTS = {
    "reentrant": reentrant,
    "not reentrant": plain,
    "unchecked": partial(plain, determinism_check="none", early_stop=False),
    "selective": partial(
        plain, context_fn=partial(checkpoint.create_selective_checkpoint_contexts, kept)
    ),
    "another library's": Recompute.apply,
    **{
        f"nested {n}": lambda f, x, outer=outer, inner=inner: outer(partial(inner, f), x)
        for n, (outer, inner) in enumerate(itertools.product([reentrant, plain], repeat=2))
    },
}


def gradient(device, function, in_forward, in_backward, run=lambda f: f()):
    torch.manual_seed(1)
    x = normal(device, 1, 2, 6, 8, grad=True)
    with SWITCH[in_forward]():
        loss = function(x).sum()
    with SWITCH[in_backward]():
        run(loss.backward)
    return x.grad


@pytest.mark.parametrize("function", [block, partly_excepted])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_recomputation_has_forwards_attention(device, kind, function):
    for in_forward, in_backward in BOTH_WAYS:
        wanted = gradient(device, function, in_forward, in_forward)
        got = gradient(device, partial(CHECKPOINTS[kind], function), in_forward, in_backward)
        assert_near(got, wanted)


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
def test_one_backward_serves_both_attentions(kind, rapt_calls):
    def halves(wrap, x):
        with enable():
            x = wrap(block, x)
        return wrap(block, x)

    wanted = gradient("cpu", partial(halves, lambda f, x: f(x)), False, False)
    with ThreadPoolExecutor(1) as pool:
        wrapped = partial(halves, CHECKPOINTS[kind])
        got = gradient("cpu", wrapped, False, True, lambda f: pool.submit(f).result())
    assert_near(got, wanted)
    assert len(rapt_calls) == 3


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
def test_another_thread_switches_in_the_middle_of_a_checkpoint(kind):
    def interrupted(x):
        x = block(x)
        if not torch._C._current_autograd_node():
            pool.submit(enable).result()
        return block(x)

    wanted = gradient("cpu", lambda x: block(block(x)), False, False)
    with ThreadPoolExecutor(1) as pool:
        torch.manual_seed(1)
        x = normal("cpu", 1, 2, 6, 8, grad=True)
        CHECKPOINTS[kind](interrupted, x).sum().backward()
        pool.submit(disable).result()
    assert_near(x.grad, wanted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
def test_compiled_autograd_recomputes_with_forwards_attention(kind):
    def compiled(backward):
        gc.collect()  # of earlier checkpoints
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            backward()

    wrapped = partial(CHECKPOINTS[kind], block)
    for on in (True, False):
        assert_near(gradient("cpu", wrapped, on, not on, compiled), gradient("cpu", block, on, on))
    if kind == "reentrant":
        with pytest.raises(RuntimeError, match="both with Rapt enabled and without"):
            gradient("cpu", lambda x: disabled(wrapped)(wrapped(x)), True, True, compiled)


def test_a_function_without_a_context_keeps_pytorchs_attention(rapt_calls):
    class Contextless(torch.autograd.Function):
        forward = staticmethod(block)
        setup_context = staticmethod(lambda *_: None)

    with enable():
        Contextless.apply(torch.randn(1, 2, 6, 8))
    assert not rapt_calls


def test_checkpoints_that_cannot_be_followed_are_reported(monkeypatch):
    monkeypatch.delattr(checkpoint, "_recomputation_hook")
    with pytest.warns(UserWarning, match="Rapt cannot follow"):
        _switch.follow_checkpoints.__wrapped__()


def test_a_fresh_process_is_restored_and_may_enable_late():
    run_python("""
        import sys
        import torch
        from torch.nn.functional import scaled_dot_product_attention as attend
        from torch.utils.checkpoint import checkpoint
        import rapt

        x = torch.randn(1, 2, 6, 8, requires_grad=True)
        block = lambda x: attend(x, x, x, dropout_p=0.3).square().sum()
        with rapt.torch.enable():
            block(x).backward()
        assert "torch._dynamo" not in sys.modules
        assert not torch._C._dispatch_has_kernel_for_dispatch_key(
            "aten::scaled_dot_product_attention", "CPU"
        )

        def seeded(function):
            torch.manual_seed(0)
            return function(x)

        compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
        stock = seeded(compiled)
        (wanted,) = torch.autograd.grad(seeded(block), x)
        losses = [seeded(lambda x: checkpoint(block, x, use_reentrant=r)) for r in (True, False)]
        with rapt.torch.enable():
            for loss in losses:
                x.grad = None
                loss.backward()
                torch.testing.assert_close(x.grad, wanted)
            assert seeded(compiled) == seeded(block) != stock
    """)


def causal(x, w):
    q = x @ w
    return attend(q, q, q, is_causal=True) @ w


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("first", [True, False])
def test_compiled_code_follows_the_switch(device, backend, first, rapt_calls):
    inputs = normal(device, 1, 2, 6, 8), normal(device, 8, 8) / 4
    compiled = torch.compile(causal, backend=backend, fullgraph=True)
    for on, reset in ((first, False), (not first, False), (first, False), (not first, True)):
        if reset:
            torch.compiler.reset()
        rapt_calls.clear()
        with SWITCH[on]():
            assert_same_function(compiled, disabled(causal), *inputs)
        assert len(rapt_calls) == on


def disabled(function):
    def run(*inputs):
        with disable():
            return function(*inputs)

    return run


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_inference_follows_the_switch(mode, rapt_calls):
    compiled = torch.compile(causal, backend="aot_eager", fullgraph=True)
    with mode():
        inputs = torch.randn(1, 2, 6, 8), torch.randn(8, 8) / 4
        for on in (False, True, False):
            with SWITCH[on]():
                assert_near(compiled(*inputs), disabled(causal)(*inputs))
    assert len(rapt_calls) == 1


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
@pytest.mark.parametrize("compiled_part", ["inside", "outside"])
def test_compiled_checkpoints(kind, compiled_part):
    compile_ = partial(torch.compile, backend="aot_eager" if compiled_part == "inside" else "eager")
    wrap = CHECKPOINTS[kind]
    inside = compiled_part == "inside"
    function = partial(wrap, compile_(block)) if inside else compile_(lambda x: wrap(block, x))
    for in_forward, in_backward in BOTH_WAYS:
        wanted = gradient("cpu", block, in_forward, in_forward)
        assert_near(gradient("cpu", function, in_forward, in_backward), wanted)


@pytest.mark.filterwarnings("ignore")
def test_switching_inside_compiled_code(rapt_calls):
    def switching(x):
        x = attend(x, x, x)
        with enable():
            x = attend(x, x, x)
        return attend(x, x, x)

    x = torch.randn(1, 2, 6, 8)
    compiled = torch.compile(switching, backend="aot_eager")
    for _ in range(2):
        assert_same_function(compiled, switching, x)
    assert len(rapt_calls) == 4


@pytest.mark.slow
def test_inductors_caches_on_disk_keep_the_attentions_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for on in (True, False, True):
        run_python(f"""
            import torch
            from torch.nn.functional import scaled_dot_product_attention as attend
            if {on}:
                import rapt
                rapt.torch.enable()
            torch.compiler.config.cache_key_tag = "the user's"
            x = torch.randn(1, 2, 6, 8, requires_grad=True)
            compiled = torch.compile(lambda x: attend(x, x, x))
            with torch.profiler.profile() as profile:
                compiled(x).sum().backward()
            assert any("rapt" in event.name for event in profile.events()) == {on}
            assert x.grad is not None
        """)


class Causal(torch.nn.Module):
    forward = staticmethod(causal)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("on", [False, True])
def test_export_records_pytorchs_operator(on, strict):
    inputs = torch.randn(1, 2, 6, 8), torch.randn(8, 8) / 4
    with enable(), SWITCH[on]():
        program = torch.export.export(Causal(), inputs, strict=strict)
        programs = program, program.run_decompositions({}), program.run_decompositions()
    assert "aten.scaled_dot_product_attention" in programs[1].graph_module.code
    for each in programs:
        assert "rapt" not in each.graph_module.code
        assert_near(each.module()(*inputs), causal(*inputs))


def test_blocks_may_end_in_any_order():
    for order in itertools.permutations(range(3)):
        blocks = []
        for on in (True, False, True):
            blocks.append(SWITCH[on]())
            blocks[-1].__enter__()
        for count, index in enumerate(order, 1):
            blocks[index].__exit__(None, None, None)
            assert is_enabled() == (max(order[count:], default=1) != 1)


def test_plain_calls_end_with_their_block_and_do_not_pile_up():
    with enable():
        disable()
        assert not is_enabled()
    before = len(_switch.state.changes)
    for _ in range(50):
        enable()
        with disable():
            enable()
        assert is_enabled()
        disable()
    assert len(_switch.state.changes) <= before + 2


def test_a_block_binds_its_own_thread_and_reaches_those_without_one():
    with ThreadPoolExecutor(1) as pool, enable():
        assert pool.submit(is_enabled).result()
        theirs = pool.submit(disable).result()
        pool.submit(theirs.__enter__).result()
        assert is_enabled() and not pool.submit(is_enabled).result()
        pool.submit(theirs.__exit__, None, None, None).result()


def test_threads_that_switch_while_others_train():
    x = torch.randn(1, 2, 6, 8, requires_grad=True)

    def step():
        return torch.autograd.grad(plain(lambda x: attend(x, x, x), x).square().sum(), x)[0]

    wanted, start = step(), threading.Barrier(3)

    def work(on):
        start.wait()
        for _ in range(50):
            if on is None:
                assert_near(step(), wanted)
            else:
                with SWITCH[on]():
                    assert is_enabled() == on
                    assert_near(step(), wanted)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (True, False, None)))
