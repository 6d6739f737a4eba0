"""`extra` and `settings`, through which an option reaches an operator without an argument."""

import io
from pathlib import Path

import pytest
import torch

import rapt
import rapt.torch
from api_inputs import Operators, assert_near, assert_same_function, indices, normal, qkv
from rapt.torch import _operators, _schema

ops = torch.ops.rapt


@pytest.fixture
def as_new_options(monkeypatch):
    """Send every option as one that was added after the operators' arguments were fixed."""
    torch.compiler.reset()
    kept = ("window_left", "window_right", "out_dtype", "seed_value")
    monkeypatch.setattr(_schema, "_KEYWORDS", {name: _schema._KEYWORDS[name] for name in kept})
    monkeypatch.setattr(_operators, "FORWARD_ARGUMENTS", ())
    monkeypatch.setattr(_operators, "BACKWARD_ARGUMENTS", ())


def attend(q, k, v, bias, sinks):
    lengths = torch.full(q.shape[:1], 4, dtype=torch.int32, device=q.device)
    options = {"causal": True, "align": "top_left", "scale": 0.25, "chunk": 4, "invariant": True}
    return rapt.attention(q, k, v, bias=bias, sinks=sinks, k_lengths=lengths, **options)


class Attend(torch.nn.Module):
    forward = staticmethod(attend)


def inputs_on(device):
    return *qkv(device), normal(device, 9, 13), normal(device, 4)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_new_options_compile_with_their_gradients(device, backend, as_new_options):
    compiled = torch.compile(attend, backend=backend, fullgraph=True, dynamic=True)
    assert_same_function(compiled, attend, *inputs_on(device))


def test_new_options_are_exported_saved_and_trained(as_new_options):
    stored = io.BytesIO()
    torch.export.save(torch.export.export(Attend(), inputs_on("cpu")).run_decompositions(), stored)
    stored.seek(0)
    loaded = torch.export.load(stored).module()
    assert "extra_names = 'bias sinks k_lengths'" in loaded.code
    assert_same_function(loaded, attend, *inputs_on("cpu"))


def test_new_tensors_are_mapped_negated_and_cast(as_new_options):
    q, k, v, bias, sinks = inputs_on("cpu")

    def biased(bias):
        return attend(q, k, v, bias, sinks)

    biases = torch.stack([bias, 2 * bias])
    assert_same_function(torch.vmap(biased), lambda x: torch.stack(list(map(biased, x))), biases)
    assert_near(biased(torch._neg_view(-bias)), biased(bias))
    with torch.autocast("cpu", torch.bfloat16):
        got = ops.attention(q, k, v, extra=[q], extra_names="qv")[0]
        assert_near(got, rapt.attention(q, k, v, qv=q))


def test_new_tensors_append(as_new_options):
    q, k_new, v_new = qkv("cpu", queries=1, keys=1)
    k, v = torch.zeros(2, 4, 2, 64), torch.zeros(2, 4, 2, 64)

    def decode():
        return rapt.attention(q, k, v, k_new=k_new, v_new=v_new, k_lengths=indices("cpu", 0, 2))

    torch.compile(decode, backend="aot_eager", fullgraph=True)()
    assert torch.equal(k[1, 2], k_new[1, 0])


def test_a_new_integer_that_changes_compiles_once(device):
    (q, *_), pool = qkv(device, queries=1), normal(device, 4, 16, 2, 64)
    table = indices(device, 0, 1, 2, 0, 1, 3).view(2, 3)

    def decode(shared):
        return rapt.attention(q, pool, pool, page_table=table, shared_prefix=shared)

    compiled = torch.compile(decode, backend="aot_eager", fullgraph=True, dynamic=True)
    for shared in (32, 16, 21):
        with torch.compiler.set_stance("default" if shared == 32 else "fail_on_recompile"):
            assert_near(compiled(shared), decode(None))


def test_any_text_and_any_float_survive_as_settings(as_new_options):
    options = {"kernels": "a 'b' \"c\" \\ {d}\n", "softcap": float("inf"), "splits": 3}
    assert _schema.from_operator((), _schema.to_operator(options, (), "cpu")) == options


def test_opcheck_with_extra(device):
    extra = [normal(device, 9, 13, grad=True), torch.tensor(0.25)]
    keywords = {"extra": extra, "extra_names": "bias scale", "settings": "{'deterministic': True}"}
    torch.library.opcheck(ops.attention, qkv(device, grad=True), keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"extra": [torch.ones(1)]}, "extra has 1 tensors"),
        ({"extra_names": "bias"}, "extra has 0 tensors"),
        ({"extra": [torch.ones(1)], "extra_names": "faults"}, "extra_names has 'faults'"),
        ({"extra": [torch.ones(1)], "extra_names": "bias", "bias": torch.ones(1)}, "given twice"),
        ({"settings": "{'scale': 1}", "scale": 2.0}, "scale is given twice"),
        ({"settings": "{'window': (1, 1)}", "window_left": 2}, "window is given twice"),
        ({"settings": "{'colour': 1}"}, "settings has 'colour'"),
        ({"settings": "scale=1"}, "text of a dict"),
    ],
)
def test_bad_extras_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        ops.attention(*qkv("cpu"), **keywords)


def test_a_flag_is_not_text_on_either_path():
    with pytest.raises(TypeError, match="causal must be a bool"), Operators():
        rapt.attention(*qkv("cpu"), causal="no")


def described(arguments):
    return [(x.name, str(x.real_type), x.kwarg_only, x.has_default_value()) for x in arguments]


def test_the_first_releases_schemas_are_still_served():
    """Each line is the schema of an operator as version 0.1.0 declared it."""
    for line in (Path(__file__).parent / "first_operators.txt").read_text().splitlines():
        old = torch._C.parse_schema(line)
        new = getattr(ops, old.name.removeprefix("rapt::")).default._schema
        added = ("extra", "extra_names", "settings")
        assert described(x for x in new.arguments if x.name not in added) == described(
            old.arguments
        )
        assert described(new.returns) == described(old.returns)


def test_the_first_releases_flags_are_read():
    q, k, v = qkv("cpu")
    assert _schema.from_operator((), {"flags": "invariant"}) == {"invariant": True}
    got = ops.attention(q, k, v, flags="invariant any_layout")[0]
    assert torch.equal(got, rapt.attention(q, k, v, invariant=True, any_layout=True))
