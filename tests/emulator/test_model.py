"""The emulator through the driver's own calls: tensor maps, and the kernel in sample.cu."""

import ctypes
import os
from ctypes import byref, c_char_p, c_uint, c_uint64, c_void_p

import pytest
import torch

TYPES = {torch.float16: 2, torch.bfloat16: 3, torch.float8_e4m3fn: 4}  # rapt_type
FAULTS = [None, "proxy fence", "one lane", "wait", "wgmma fence", "tiling"]  # as in sample.cu


class Launch(ctypes.Structure):
    _fields_ = (("sizes", c_uint * 7), ("stream", c_void_p), ("attributes", c_void_p * 2))


@pytest.fixture(scope="module")
def driver():
    return ctypes.CDLL(os.environ["RAPT_CUDA_DRIVER"])


def checked(driver, result):
    if result:
        text = c_char_p()
        driver.cuGetErrorString(result, byref(text))
        raise RuntimeError(text.value.decode())


def add_product(driver, total, a, b, copies=True, fault=None):
    values = f"-DTYPE={TYPES[a.dtype]} -DCOPIES={copies:d} -DFAULT={FAULTS.index(fault)}"
    code, kernel = f"sm_90a ../tests/emulator/sample.cu {values}\n".encode(), c_void_p()
    checked(driver, driver.cuLibraryLoadData(byref(kernel), code, None, None, 0, None, None, 0))
    operands, total = torch.cat((a.view(torch.uint8), b.view(torch.uint8))), total.clone()
    argument = (c_void_p * 2)(operands.data_ptr(), total.data_ptr())
    launch = Launch((1, 1, 1, 160, 1, 1, operands.numel() + 8))
    arguments = (c_void_p * 1)(ctypes.addressof(argument))
    checked(driver, driver.cuLaunchKernelEx(byref(launch), kernel, arguments, None))
    return total


def small_integers(dtype):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-4, 5, (2, 64, 128 // dtype.itemsize), generator=generator).to(dtype)


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_products_of_small_integers_are_exact(driver, dtype, copies):
    a, b = small_integers(dtype)
    total = torch.arange(64.0 * 64).view(64, 64)
    expected = total + a.float() @ b.float().T
    assert torch.equal(add_product(driver, total, a, b, copies), expected)


@pytest.mark.parametrize(("start", "gain"), [(2.0**12, 128), (2.0**14, 0)])
def test_an_fp8_sum_loses_terms_under_its_fourteenth_bit(driver, start, gain):
    ones = torch.ones(64, 128).to(torch.float8_e4m3fn)
    assert (add_product(driver, torch.full((64, 64), start), ones, ones) == start + gain).all()


@pytest.mark.parametrize(
    ("copies", "fault", "message"),
    [
        (
            False,
            "proxy fence",
            r"no proxy fence has followed .* warp 4\. .* of FULL\[0\]",
        ),
        (True, "proxy fence", "no proxy fence has followed the write by warp 4's cp.async"),
        (True, "one lane", "wgmma reads .* without waiting for warp 4's cp.async"),
        (True, "wait", "without waiting for warp .'s (cp.async|wgmma)"),
        (False, "wait", "without waiting for warp"),
        (True, "wgmma fence", "registers that were touched since the last wgmma.fence"),
        (True, "tiling", "the kernel assumes that its tiling is good"),
    ],
)
def test_a_fault_is_named(driver, copies, fault, message):
    with pytest.raises(RuntimeError, match=message):
        add_product(driver, torch.zeros(64, 64), *small_integers(torch.bfloat16), copies, fault)


def encode(driver, base=4096, extent=(64, 100), stride=128, box=(64, 8), shift=0):
    """A map of 16-bit numbers with the 128-byte swizzle."""
    room = torch.empty(256, dtype=torch.uint8)
    place = c_void_p(room.data_ptr() + -room.data_ptr() % 64 + shift)
    shape = (c_uint64 * 2)(*extent), (c_uint64 * 1)(stride), (c_uint * 2)(*box), (c_uint * 2)(1, 1)
    checked(driver, driver.cuTensorMapEncodeTiled(place, 1, 2, c_void_p(base), *shape, 0, 3, 0, 0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shift": 32}, "the map is not aligned"),
        ({"base": 4104}, "the base is not aligned"),
        ({"extent": (64, 0)}, "an extent"),
        ({"extent": (64, 2**32 + 1)}, "an extent"),
        ({"stride": 136}, "a stride"),
        ({"stride": 2**40}, "a stride"),
        ({"box": (64, 257)}, "a side of the box"),
        ({"box": (60, 8)}, "not a multiple of 16 bytes"),
        ({"box": (128, 8)}, "wider than the swizzle"),
    ],
)
def test_a_map_that_the_driver_would_refuse(driver, change, message):
    encode(driver)
    with pytest.raises(RuntimeError, match=message):
        encode(driver, **change)
