"""rapt.jax.dot_product_attention against JAX's function of that name, and inside Flax."""

import inspect
from functools import partial

import numpy as np
import pytest

import rapt
from jax_arrays import assert_alike, jax, jnp, normal, on_device, with_gradients  # noqa: F401
from rapt.jax import dot_product_attention

MASK = np.random.default_rng(0).random((2, 1, 9, 11)) < 0.5
MASK[0, 0, 3] = False
CASES = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "a mask that hides a row": {"mask": MASK},
    "a window": {"local_window_size": 2},
    "a window that hides rows": {"local_window_size": (-4, 5)},
    "lengths": {
        "query_seq_lengths": np.int32([20, 4]),
        "key_value_seq_lengths": np.int32([0, 6]),
        "is_causal": True,
        "local_window_size": (1, 3),
    },
}


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def test_the_signature_starts_with_jaxs():
    def described(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    theirs = described(jax.nn.dot_product_attention)
    assert described(dot_product_attention)[: len(theirs)] == theirs


@pytest.mark.parametrize("case", CASES)
def test_it_means_what_jaxs_does(on_device, case):  # noqa: F811
    arrays = normal(2, 9, 4, 16), normal(2, 11, 2, 16), normal(2, 11, 2, 16, seed=1)
    arrays += (normal(4, 9, 11),)

    def results(attend):
        attend = partial(attend, **CASES[case])
        return jax.jit(lambda *x: (with_gradients(attend)(*x), attend(*x, return_residual=True)))

    wanted = results(jax.nn.dot_product_attention)(*arrays)
    assert_alike(results(dot_product_attention)(*arrays), wanted)


def test_one_sequence_and_a_learned_scale():
    def results(attend):
        return with_gradients(lambda x, scale: attend(x, x, x, scale=scale))(normal(7, 2, 8), 0.4)

    assert_alike(results(dot_product_attention), results(jax.nn.dot_product_attention))


def test_an_implementation_is_jaxs_to_run():
    x = normal(1, 7, 2, 8)
    attend = jax.jit(dot_product_attention, static_argnames="implementation")
    assert "rapt_attention" not in attend.lower(x, x, x, implementation="xla").as_text()
    with pytest.raises(ValueError, match="mask"):
        dot_product_attention(x, x, x, mask=jnp.zeros((7, 7)))


@pytest.fixture
def flax():
    return pytest.importorskip("flax", reason="needs Flax")


def test_it_serves_flaxs_linen_layer(flax):
    layer = partial(flax.linen.MultiHeadDotProductAttention, num_heads=2)
    ours = partial(layer, attention_fn=dot_product_attention)
    x = normal(2, 3, 7, 16)
    valid = jnp.arange(7) < jnp.array([[7, 4, 1], [2, 7, 5]])[..., None]
    mask = flax.linen.make_attention_mask(valid, valid)
    weights = jax.jit(layer().init)(jax.random.key(0), x)

    def results(make):
        return with_gradients(partial(make().apply, mask=mask))(weights, x)

    assert_alike(results(ours), results(layer), 1e-4)

    def dropped(**settings):
        apply = partial(ours(dropout_rate=0.5, **settings).apply, deterministic=False)
        return jax.jit(apply)(weights, x, rngs={"dropout": jax.random.key(1)})

    assert abs(dropped(broadcast_dropout=False) - ours().apply(weights, x)).max() > 0.1
    with pytest.raises(rapt.UnsupportedError, match="broadcast_dropout=False"):
        dropped()


def test_it_serves_flaxs_nnx_layer(flax):
    from flax import nnx

    def results(**settings):
        layer = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0), **settings)
        return with_gradients(partial(layer, is_causal=True))(normal(2, 7, 16))

    assert_alike(results(attention_fn=dot_product_attention), results(), 1e-4)
