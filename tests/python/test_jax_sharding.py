"""rapt.jax over four CPU devices: sharded calls equal whole ones, and gather nothing."""

from functools import partial

import numpy as np
import pytest

from jax_arrays import assert_alike, jax, jnp, normal, with_gradients
from rapt.jax import attention

P, AxisType = jax.P, jax.sharding.AxisType
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
ROWS, BIAS = P("data", None, "model"), P(None, "model")


def mesh_of(*kinds):
    return jax.make_mesh((2, 2), ("data", "model"), kinds, devices=jax.devices("cpu"))


def inputs(kv_heads=2, *mapped):
    keys = (*mapped, 4, 6, kv_heads, 8)
    return normal(*mapped, 4, 6, 6, 8), normal(*keys), normal(*keys, seed=1), normal(1, 6, 6, 6)


def attend(q, k, v, bias, **options):
    return attention(q, k, v, bias=bias, causal=True, **options)


def check(function, mesh, arrays, specs, sharded_function=None):
    """Returns whether anything was gathered."""
    wanted = with_gradients(function)(*arrays)
    with jax.set_mesh(mesh):
        placed = [jax.device_put(x, spec) for x, spec in zip(arrays, specs, strict=True)]
        program = with_gradients(sharded_function or function).lower(*placed).compile()
        assert_alike(program(*placed), wanted)
    return any(word in program.as_text() for word in ("all-gather", "all-to-all"))


@pytest.mark.parametrize("kinds", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)], ids=str)
def test_batch_and_heads_stay_sharded_and_dropout_does_not_notice(kinds):
    dropping = partial(attend, dropout=0.3, seed=5, k_lengths=np.int32([6, 2, 5, 4]))
    assert not check(dropping, mesh_of(*kinds), inputs(), (ROWS, ROWS, ROWS, BIAS))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
class TestEitherKindOfMesh:
    def test_one_kv_head_is_shared(self, kind):
        assert not check(attend, mesh_of(kind, kind), inputs(1), (ROWS, P("data"), P("data"), BIAS))

    def test_vmap_over_a_sharded_axis(self, kind):
        specs = (*[P("data", "model")] * 3, P())
        assert not check(
            jax.vmap(attend, (0, 0, 0, None)), mesh_of(kind, kind), inputs(2, 2), specs
        )

    def test_shard_map_over_one_axis_of_two(self, kind):
        mapped = jax.shard_map(
            attend, in_specs=(*[P("data")] * 3, P()), out_specs=P("data"), axis_names={"data"}
        )
        check(attend, mesh_of(kind, kind), inputs(), (ROWS, ROWS, ROWS, BIAS), mapped)

    def test_tokens_and_heads_that_do_not_divide_are_gathered(self, kind):
        specs = (P(None, "data", "model"), P(None, "data"), P(), P())
        assert check(attend, mesh_of(kind, kind), inputs(3), specs)


def test_a_function_is_given_the_whole_problems_numbers():
    function = partial(attention, score_mod="score * (h + 1)")
    assert check(function, mesh_of(AUTO, AUTO), inputs()[:3], [ROWS] * 3)


def test_packed_sequences_shard_by_head():
    offsets = np.int32([0, 1, 4, 6])
    function = partial(attention, q_offsets=offsets, k_offsets=offsets)
    assert not check(function, mesh_of(AUTO, AUTO), [x[0] for x in inputs()[:3]], [BIAS] * 3)


def test_shard_map_sums_a_shared_biass_gradient():
    specs = (ROWS, ROWS, ROWS, BIAS)
    mapped = jax.shard_map(attend, in_specs=specs, out_specs=ROWS)
    assert not check(attend, mesh_of(EXPLICIT, EXPLICIT), inputs(), specs, mapped)


def test_a_fault_on_one_device_is_reported():
    with jax.set_mesh(mesh_of(AUTO, AUTO)):
        q, k, v = (jax.device_put(x, ROWS) for x in inputs()[:3])
        assert attention(q, k, v, k_lengths=jnp.array([6, 6, 6, 7]), return_faults=True)[1]
