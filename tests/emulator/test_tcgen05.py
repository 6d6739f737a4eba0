"""The emulator's tcgen05 and Rapt's descriptors, each against sources that share no code with them,
so that kernel and emulator cannot agree on one misreading of the manual."""

import ctypes
from ctypes import byref, c_void_p

import numpy as np
import pytest
import torch
from test_model import TYPES, Launch, checked, driver  # noqa: F401
from triton_ptx import SHARED_BYTES, Interpreter, Product, compile_product

BF16, F16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
TRITON_TYPES = {BF16: "bf16", F16: "fp16", E4M3: "fp8e4nv"}
LEADING = 0x3FFF << 16

# CuTe's values for a bf16 tile of two panels, from the host code of CUTLASS's mma_sm100_desc.hpp
# and mma_traits_sm100.hpp: the descriptor less its address, and the bytes that step s adds.
CUTE_MATRICES = {
    "along": lambda s: 0x4000404000010000 + (16384 * (s // 4) + 32 * (s % 4)) // 16,
    "across": lambda s: 0x4000404004000000 + 2048 * s // 16,
}
CUTE_INSTRUCTIONS = {
    ("along", "along", 128): 0x08200490,
    ("along", "across", 128): 0x08210490,
    ("along", "across", 64): 0x08110490,
    ("across", "across", 128): 0x08218490,
}
GOOD = Product(0, 0, 0, CUTE_MATRICES["along"](0), CUTE_MATRICES["along"](0), 0x08200490, 0)


@pytest.fixture
def launch(driver):  # noqa: F811
    code, kernel = b"sm_100a ../tests/emulator/products.cu\n", c_void_p()
    checked(driver, driver.cuLibraryLoadData(byref(kernel), code, None, None, 0, None, None, 0))

    def run(products=(), shared=None, tmem=None, form=(BF16, "along", "along", 128), first=GOOD):
        """Without `products`, it makes Rapt's product of that form, and returns its descriptors."""
        dtype, a_form, b_form, width = form
        shared = np.zeros(SHARED_BYTES, np.uint8) if shared is None else shared
        tmem = np.zeros((128, 512), np.uint32) if tmem is None else tmem
        listed, own = np.array(products, np.uint64), np.zeros((8, len(GOOD)), np.uint64)
        words = [x.ctypes.data for x in (shared, tmem, listed, own)]
        words += [len(listed), TYPES[dtype], width, a_form == "across", b_form == "across", *first]
        argument = (ctypes.c_uint64 * len(words))(*words)
        arguments = (c_void_p * 1)(ctypes.addressof(argument))
        shape = Launch((1, 1, 1, 128, 1, 1, SHARED_BYTES + 16))
        checked(driver, driver.cuLaunchKernelEx(byref(shape), kernel, arguments, None))
        return [Product(*map(int, row)) for row in own[: 4 * dtype.itemsize]]

    return run


@pytest.mark.parametrize("form", CUTE_INSTRUCTIONS, ids=str)
def test_rapts_descriptors_are_cutes(launch, form):
    own = launch(form=(BF16, *form), first=GOOD._replace(a=0, b=0x8000))
    assert [(p.a, p.b, p.instruction) for p in own] == [
        (CUTE_MATRICES[form[0]](s), CUTE_MATRICES[form[1]](s) + 0x800, CUTE_INSTRUCTIONS[form])
        for s in range(8)
    ]


def start_of(descriptor):
    return (descriptor & 0x3FFF) << 4


def used_bits(descriptor, form, row_bytes):
    """Only a product across rows of more than one panel uses the leading offset."""
    return descriptor if form == "across" and row_bytes > 128 else descriptor & ~LEADING


# Every form of product that the kernels make.
@pytest.mark.parametrize(
    "form",
    [
        (BF16, "along", "along", 128),
        (BF16, "held", "across", 128),
        (BF16, "along", "across", 128),
        (BF16, "across", "across", 128),
        (F16, "held", "across", 64),
        (F16, "across", "across", 64),
        (E4M3, "along", "along", 128),
        (E4M3, "held", "across", 128),
    ],
    ids=str,
)
def test_tritons_product_is_right_on_the_emulator_and_is_rapts(launch, form, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    dtype, a_form, b_form, width = form
    ptx = compile_product(TRITON_TYPES[dtype], a_form=a_form, b_form=b_form, width=width)
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-8, 9, (128, n), generator=generator).float() for n in (128, width))
    expected = (a.T if a_form == "across" else a) @ (b if b_form == "across" else b.T)

    def result(multiply):
        operands = (x.to(dtype).view(torch.uint8).numpy() for x in (a, b))
        machine = Interpreter(multiply, *operands, np.zeros((128, width), np.float32))
        machine.run(ptx)
        return torch.from_numpy(machine.array(2).view(np.float32)).view(128, width)

    def as_rapt(shared, tmem, theirs):
        first = theirs[0]
        first = first._replace(a=first.a if first.held else start_of(first.a), b=start_of(first.b))
        for own, their in zip(launch((), shared, tmem, form, first), theirs, strict=True):
            assert own.instruction == their.instruction
            assert len({used_bits(p.b, b_form, width * dtype.itemsize) for p in (own, their)}) == 1
            assert their.held or len({used_bits(p.a, a_form, 256) for p in (own, their)}) == 1

    assert torch.equal(result(lambda shared, tmem, theirs: launch(theirs, shared, tmem)), expected)
    assert torch.equal(result(as_rapt), expected)


def test_tensor_memory_starts_as_nan(launch):
    tmem = np.zeros((128, 512), np.uint32)
    launch([GOOD._replace(sum=256, add=1), GOOD._replace(sum=384)], tmem=tmem)
    assert np.isnan(tmem.view(np.float32)[:, 256:384]).all() and not tmem[:, 384:].any()


RESERVED = {"b": (14, 15, 30, 31, *range(53, 61)), "instruction": (6, 23, 29)}
UNMODELLED = {"b": (*range(46, 53), 61), "instruction": (0, 1, 2, 3, 4, 5, 13, 14, 30, 31)}


@pytest.mark.parametrize("field", RESERVED)
def test_every_stray_bit_is_refused(launch, field):
    for bit in (*RESERVED[field], *UNMODELLED[field]):
        message = "sets a reserved bit" if bit in RESERVED[field] else "descriptor 0x"
        with pytest.raises(RuntimeError, match=message):
            launch([GOOD._replace(**{field: getattr(GOOD, field) ^ 1 << bit})])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([{"a": GOOD.a & ~(1 << 46)}], "is not of version 1"),
        ([{"a": GOOD.a + 8}], "starts inside its swizzle's pattern"),
        ([{"b": GOOD.b + 0xE00}], "an operand takes 128 bytes at shared byte"),
        ([{"instruction": 0x04200490}], "an M other than 128"),
        ([{"instruction": 0x08220490}], "an N that is not"),
        ([{"instruction": 0x08200090}], "not both fp16, bf16 or e4m3"),
        ([{"fp8": 1}], "not both fp16, bf16 or e4m3"),
        ([{"sum": 32 << 16}], "starts at lane 32 .* must start at lane 0"),
        ([{"sum": 400}], "column 512 of tensor memory, which is not allocated"),
        ([{"held": 1, "a": 200, "instruction": 0x08208490}], "transposes an operand in tensor"),
        ([{"held": 1, "a": 120}], "overlaps its first operand"),
        ([{}, {"held": 1, "a": 0, "sum": 128}], "first operand takes column 0 .* without waiting"),
        ([{}, {"sum": 64}], "sum takes column 64 .* without waiting for warp 0's tcgen05.mma"),
    ],
)
def test_a_bad_product_is_named(launch, changes, message):
    with pytest.raises(RuntimeError, match=message):
        launch([GOOD._replace(**change) for change in changes])
