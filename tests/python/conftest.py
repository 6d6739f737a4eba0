"""Fixtures that run a test on each device, or on each kernel family.

def test_this(device): ...    # "cpu" and "cuda"
def test_that(family): ...    # family.device, and kernels=family.kernels
def test_other(gpu): ...      # "cuda" only; the marker `gpu` skips in the same way

`-m gpu` selects the tests that need a GPU and `-m "not gpu"` the rest. Those marked `slow` run only
with RAPT_SLOW=1.
"""

import functools
from typing import NamedTuple

import pytest
import torch

import rapt
from targets import (  # noqa: F401
    SLOW,
    hopper_card,
    pytest_collection_modifyitems,
    pytest_pyfunc_call,
    target,
)

GPU_FAMILIES = ("hopper", "portable")


class Family(NamedTuple):
    name: str
    device: str
    kernels: str | None  # for the option of that name


@functools.cache
def families_of(device):
    found = [d for d in rapt.devices() if (d.kind == "cpu") == (device == "cpu")]
    return found[0].families if found else ()


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "slow: runs only with RAPT_SLOW=1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and PyTorch finds none")
    if item.get_closest_marker("slow") and not SLOW:
        pytest.skip("takes long; run with RAPT_SLOW=1")


def on_gpu(*values):
    return [pytest.param(value, marks=pytest.mark.gpu) for value in values]


@pytest.fixture(autouse=True)
def seeded_generators():
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(params=["cpu", *on_gpu("cuda")])
def device(request):
    return request.param


@pytest.fixture(params=on_gpu("cuda"))
def gpu(request):
    return request.param


def find_family(name):
    if name == "cpu":
        return Family(name, "cpu", None)
    if name not in families_of("cuda"):
        pytest.skip(f"this GPU cannot run the {name} kernels")
    return Family(name, "cuda", f"family={name}")


@pytest.fixture(params=["cpu", *on_gpu(*GPU_FAMILIES)])
def family(request):
    """The CPU's best kernels, and each GPU family forced."""
    return find_family(request.param)


@pytest.fixture(params=on_gpu(*GPU_FAMILIES))
def gpu_family(request):
    return find_family(request.param)


def pytest_generate_tests(metafunc):
    """`cpu_family` is each instruction set that this CPU has."""
    if "cpu_family" in metafunc.fixturenames:
        names = families_of("cpu")
        families = [Family(name, "cpu", f"family={name}") for name in names]
        metafunc.parametrize("cpu_family", families, ids=names)
