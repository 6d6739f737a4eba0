"""JAX with four CPU devices, and its arrays to and from tensors. Import JAX from here."""

import os

import pytest
import torch

# By default each process would take three quarters of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax", reason="needs JAX")
jax.config.update("jax_num_cpu_devices", 4)
jnp = jax.numpy


@pytest.fixture
def on_device(device):
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    with jax.default_device(jax.devices(device)[0]):
        yield device


def to_jax(x):
    if isinstance(x, dict):
        return {name: to_jax(value) for name, value in x.items()}
    if not torch.is_tensor(x):
        return x
    if not x.is_floating_point():
        return jnp.asarray(x.numpy())
    return jnp.asarray(x.float().numpy().astype(jax_type(x.dtype)))


def jax_type(dtype):
    return jnp.dtype(str(dtype).removeprefix("torch."))


def to_torch(x):
    values = jax.device_get(x)
    return torch.tensor(values.astype("float32")).to(getattr(torch, values.dtype.name))


def normal(*shape, seed=0, dtype="float32"):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return to_jax(torch.randn(shape, generator=generator).to(getattr(torch, dtype)))


def assert_alike(got, wanted, tolerance=2e-5):
    """Of trees of arrays."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        torch.testing.assert_close(to_torch(a), to_torch(b), rtol=tolerance, atol=tolerance)


def with_gradients(function):
    """Makes a function that also returns a gradient for each argument."""

    def both(*arrays):
        out, pull_back = jax.vjp(function, *arrays)
        return out, pull_back(jnp.cos(3 * out))

    return jax.jit(both)
