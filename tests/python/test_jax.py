"""rapt.jax.attention against the oracle, and under JAX's transformations."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import oracle
import rapt
from jax_arrays import (
    assert_alike,
    jax,
    jax_type,
    jnp,
    normal,
    on_device,  # noqa: F401
    to_jax,
    to_torch,
    with_gradients,
)
from mixes import SUITES, Mix
from rapt.jax import attention

Q, K = (2, 9, 4, 16), (2, 11, 2, 16)


def inputs(*mapped):
    return normal(*mapped, *Q), normal(*mapped, *K, seed=1), normal(*mapped, *K, seed=2)


def run_mix(call):
    options = {name: x for name, x in call.options.items() if name not in ("seed", "offset")}
    options = to_jax(options) | {x: int(call.options[x]) for x in call.options.keys() - options}
    if "out_dtype" in options:
        options["out_dtype"] = jax_type(options["out_dtype"])
    given = to_jax(call.inputs) | options
    given |= {f"captured_{name}": x for name, x in options.get("captured", {}).items()}

    def attend(learned):
        own = {name: learned.get(name, x) for name, x in (to_jax(call.inputs) | options).items()}
        if "captured" in own:
            own["captured"] = {
                n: learned.get(f"captured_{n}", x) for n, x in own["captured"].items()
            }
        return attention(**own, return_lse=True)

    learned = {name[2:]: given[name[2:]] for name in call.gradients}
    (out, lse), pull_back = jax.vjp(attend, learned)
    results = {"out": out, "lse": lse}
    if learned:
        d_lse = torch.zeros(lse.shape) if call.d_lse is None else call.d_lse
        (gradients,) = pull_back((to_jax(call.d_out.to(to_torch(out).dtype)), to_jax(d_lse)))
        results |= {f"d_{name}": x for name, x in gradients.items()}
    return {name: to_torch(x) for name, x in results.items()}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("suite", ["training", "serving", "training-one-function"])
def test_mixes_of_options_agree_with_the_oracle(on_device, suite, seed):  # noqa: F811
    calls = (Mix(SUITES[suite], n, 100).call for n in range(seed, 600, 6))
    call = next(call for call in calls if "k_new" not in call.options)
    reference = oracle.Reference(*call.inputs.values(), call.d_out, call.d_lse, **call.options)
    reference.check(**run_mix(call))


@pytest.mark.parametrize("heads_first", [False, True])
def test_the_side_results_are_those_of_rapt_attention(on_device, heads_first):  # noqa: F811
    arrays = [x.swapaxes(1, 2) if heads_first else x for x in inputs()]
    asked = {f"return_{x}": True for x in ("lse", "max_logit", "probs", "dropout_mask")}
    options = {"dropout": 0.3, "seed": 2**63 + 5, "offset": -7, "heads_first": heads_first}
    wanted = rapt.attention(*map(to_torch, arrays), **asked, **options)
    assert_alike(attention(*arrays, **asked, **options), [to_jax(x) for x in wanted])


def test_a_seed_may_be_a_traced_integer_or_key():
    drop = jax.jit(lambda seed: attention(*inputs(), dropout=0.5, seed=seed))
    assert_alike(drop(-3), attention(*inputs(), dropout=0.5, seed=-3), 0)
    assert_alike(drop(jax.random.key(1)), drop(jax.random.PRNGKey(1)), 0)
    assert (drop(jax.random.key(1)) != drop(jax.random.key(2))).any()


def test_checkpoints_and_scans_replay_dropout(on_device):  # noqa: F811
    def layers(wrap, q, k, v):
        def layer(x, key):
            return attention(x, k, v, causal=True, dropout=0.2, seed=key), None

        return jax.lax.scan(wrap(layer), q, jax.random.split(jax.random.key(0), 2))[0]

    kept, recomputed = (with_gradients(partial(layers, f)) for f in (lambda x: x, jax.checkpoint))
    assert_alike(recomputed(*inputs()), kept(*inputs()))


LENGTHS = [[3, 11], [0, 7], [5, 5]]
# The last argument's name and shape, which arguments are mapped, other options, and whether the
# examples must run as one batch.
MAPPED = {
    "all": ("bias", (2, 4, 9, 11), (0, 0, 0, 0), {"causal": True}, True),
    "queries": ("bias", (2, 1, 9, 11), (0, None, None, 0), {}, True),
    "a shared bias": ("bias", (4, 9, 11), (0, 0, 0, None), {}, False),
    "only the sinks": ("sinks", (4,), (None, None, None, 0), {}, False),
    "dropout": ("sinks", (2, 4), (0, 0, 0, 0), {"dropout": 0.4, "seed": 3}, False),
    "a function of b": ("sinks", (2, 4), (0, 0, 0, 0), {"score_mod": "score * (b + 1)"}, False),
}


@pytest.mark.parametrize("case", MAPPED)
def test_vmap_equals_a_loop(case):
    name, shape, axes, options, is_one_batch = MAPPED[case]
    arrays = [*inputs(3), normal(3, *shape)]
    arrays = [x[0] if axis is None else x for x, axis in zip(arrays, axes, strict=True)]
    one = with_gradients(lambda q, k, v, x: attention(q, k, v, **{name: x}, **options))
    each = [
        one(*(x if axis is None else x[n] for x, axis in zip(arrays, axes, strict=True)))
        for n in range(3)
    ]
    mapped = jax.jit(jax.vmap(one, axes))
    assert_alike(mapped(*arrays), jax.tree.map(lambda *parts: jnp.stack(parts), *each))
    assert ("stablehlo.while" not in mapped.lower(*arrays).as_text()) == is_one_batch


def test_nested_vmaps_over_lengths_and_single_sequences():
    q, k, v = inputs(3)
    lengths = jnp.array(LENGTHS)

    def one(q, k, v, length):
        return attention(q, k, v, k_lengths=length[None])

    wanted = [attention(q[n], k[n], v[n], k_lengths=lengths[n]) for n in range(3)]
    mapped = jax.jit(jax.vmap(jax.vmap(one)))
    assert_alike(mapped(q, k, v, lengths), jnp.stack(wanted))
    assert "stablehlo.while" not in mapped.lower(q, k, v, lengths).as_text()


def test_a_bad_index_is_reported(on_device):  # noqa: F811
    attend = jax.jit(lambda x: attention(*inputs(), k_lengths=x, return_faults=True)[1])
    assert attend(jnp.array([3, 12]))[0] == rapt.Fault.LENGTH
    assert attend(jnp.array([3, 11]))[0] == 0
    if on_device == "cpu":
        with pytest.raises(jax.errors.JaxRuntimeError, match="lengths"):
            attention(*inputs(), k_lengths=jnp.array([3, 12])).block_until_ready()


def test_a_latent_cache_of_fp8_rows_is_both_k_and_v():
    cache = torch.zeros(1, 8, 1, 656, dtype=torch.uint8)
    cache[..., :512] = torch.randn(8, 1, 512).to(torch.float8_e4m3fn).view(torch.uint8)
    cache[..., 512:528] = torch.ones(4).view(torch.uint8)
    q, rows = normal(1, 2, 4, 576, dtype="bfloat16"), to_jax(cache)
    wanted = rapt.attention(to_torch(q), cache, cache)
    assert_alike(attention(q, rows, rows), to_jax(wanted), 2e-2)


def test_empty_arrays(on_device):  # noqa: F811
    q, k, v = inputs()
    assert attention(q[:, :0], k, v).shape == (2, 0, 4, 16)
    out, gradients = with_gradients(attention)(q, k[:, :0], v[:, :0])
    assert not out.any() and not gradients[0].any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"casual": True}, TypeError, "unknown option 'casual'"),
        ({"dropout": 0.1}, ValueError, "dropout needs a seed"),
        ({"dropout": 0.1, "seed": "7"}, TypeError, "seed must be one integer or one random key"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"bias": torch.zeros(9, 11)}, TypeError, "bias must be a JAX array"),
        ({"mask": torch.ones(9, 10).bool().numpy()}, ValueError, r"mask has shape \(9, 10\)"),
        ({"k_new": 1}, rapt.UnsupportedError, r"\.at\[\]\.set"),
        ({"score_mod": lambda *x: x[0]}, TypeError, "give its C text"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        attention(*inputs(), **options)


def test_what_has_no_derivative_is_refused():
    q, k, v = inputs()
    with pytest.raises(rapt.UnsupportedError, match="alibi_slopes needs a gradient"):
        jax.grad(lambda x: attention(q, k, v, alibi_slopes=x).sum())(jnp.ones(4))
    with pytest.raises(rapt.UnsupportedError, match="cache_index is forward only"):
        jax.grad(lambda q: attention(q, k, v, cache_index=jnp.array([1, 0])).sum())(q)
    with pytest.raises(TypeError, match="scale is traced"):
        jax.grad(lambda x: attention(q, k, v, scale=x).sum())(1.0)
    with pytest.raises(rapt.UnsupportedError, match="second derivatives"):
        jax.grad(lambda q: jax.grad(lambda q: attention(q, k, v).sum())(q).sum())(q)


@jax.default_device("cpu")
def test_a_program_runs_in_another_process(tmp_path):
    """It holds no address or handle, so JAX's compilation cache may keep it too."""
    options = {"score_mod": "score * t[h] + c", "captured": {"t": jnp.arange(4.0), "c": 0.5}}
    attend = jax.jit(lambda q: attention(q, q, q, **options))
    q = jnp.sin(jnp.arange(128.0)).reshape(1, 4, 4, 8)
    text = attend.lower(q).as_text()
    assert "callback" not in text and text.count("custom_call @rapt_attention") == 1
    (tmp_path / "program").write_text(text)
    script = f"""
import sys, rapt
assert "jax" not in sys.modules and rapt.jax and "torch" not in sys.modules
import jax, jax.extend, numpy
device = jax.devices("cpu")[0]
program = device.client.compile_and_load(open("program").read(), [device])
(out,) = program.execute([jax.device_put(numpy.float32({q.tolist()}), device)])
numpy.testing.assert_allclose(out, {attend(q).tolist()}, atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_our_declarations_match_xlas_header():
    source, python = Path(__file__).with_name("xla_layout.c"), Path(__file__).parents[2] / "python"
    command = ["c++", "-xc++", "-fsyntax-only", "-fpermissive", f"-I{python}", source]
    subprocess.run([*command, "-isystem", jax.ffi.include_dir()], check=True)
