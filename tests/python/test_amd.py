"""The numbers that AMD's matrix instructions treat in ways of their own, on the emulated cards."""

import contextlib

import pytest
import torch

import rapt
from oracle import relative_rms
from samples import E4M3, F16, F32, assert_same_bits, problem
from targets import EMULATING, Target
from test_fp8_tails import PLACES
from test_fp8_tails import problem as tail_problem

pytestmark = pytest.mark.skipif(not EMULATING, reason="needs the emulator's AMD cards")

FNUZ = torch.float8_e4m3fnuz
FP8_CARDS = ["gfx942", "gfx950", "gfx1201"]
NAN_BYTES = {E4M3: [0x7F, 0xFF], FNUZ: [0x80]}


@contextlib.contextmanager
def emulated(arch, family):
    index = [device.arch for device in rapt.devices() if device.kind == "hip"].index(arch)
    target = Target(arch, "cpu", family, emulated=2)
    with target.active():
        rapt._native.send_host_arrays_to(target.emulated, index)
        yield target


@pytest.fixture(params=FP8_CARDS)
def card(request):
    with emulated(request.param, "portable") as target:
        yield target


def every_number(dtype):
    """Each finite number of the type once, and then zeros, as 256 elements."""
    bytes_ = torch.arange(256, dtype=torch.uint8)
    bytes_[NAN_BYTES[dtype]] = 0
    return bytes_.view(dtype)


def run_on_fp8_instructions(card, *tensors, **options):
    result = card.run(*tensors, out_dtype=F32, **options)
    assert "-fp8" in str(result.kernels)
    return result


@pytest.mark.parametrize("dtype", [E4M3, FNUZ], ids=str)
@pytest.mark.parametrize("name", ["q", "k"])
def test_every_fp8_number_is_exact_in_a_score(card, dtype, name):
    """Each head has one key, so its LSE is one product. The other factor is the largest number."""
    numbers, largest = every_number(dtype).view(1, 1, 256, 1), torch.finfo(dtype).max
    if name == "q":
        q, k = numbers.transpose(1, 2), torch.full((1, 1, 1, 1), -largest).to(dtype)
    else:
        q, k = torch.full((1, 1, 256, 1), -largest).to(dtype), numbers
    lse = run_on_fp8_instructions(card, q, k, k, scale=2.0**-10).lse
    exact = numbers.double().flatten() * -largest * 2.0**-10
    torch.testing.assert_close(lse.double().flatten(), exact, rtol=0, atol=2e-5)


@pytest.mark.parametrize("dtype", [E4M3, FNUZ], ids=str)
def test_every_fp8_number_is_exact_in_v(card, dtype):
    v = every_number(dtype).view(1, 1, 2, 128)
    zeros = torch.zeros(1, 1, 2, 32).to(dtype)
    out = run_on_fp8_instructions(card, zeros, zeros, v).out
    torch.testing.assert_close(out, v.float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [E4M3, FNUZ], ids=str)
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_an_fp8_nan_stays_a_nan(card, dtype, name):
    for byte in NAN_BYTES[dtype]:
        tensors = dict(zip("qkv", problem(3, 40, dim=32, dtype=dtype), strict=False))
        tensors[name].view(torch.uint8)[0, 1, 0, 5] = byte
        q, k, v = (x[0, :, 0].double() for x in tensors.values())
        exact = (q @ k.T).softmax(1) @ v
        out = run_on_fp8_instructions(card, *tensors.values()).out
        assert torch.equal(out[0, :, 0].isnan(), exact.isnan())


@pytest.mark.parametrize("dtype", [E4M3, FNUZ], ids=str)
def test_fp8_that_is_scaled_to_its_largest_number_meets_the_bound(card, dtype):
    largest = torch.finfo(dtype).max
    q, k, v = (
        (x * largest / 3).clamp(-largest, largest).to(dtype)
        for x in problem(20, 300, dim=128, dtype=F32)[:3]
    )
    options = {"scale": 128**-0.5 * (3 / largest) ** 2}
    exact = card.exact(q, k, v, **options).out
    assert relative_rms(run_on_fp8_instructions(card, q, k, v, **options).out, exact) < 3e-2


@pytest.mark.parametrize("place", ["newest", "oldest", "several"])
def test_a_tail_behind_strong_keys_keeps_its_weight(card, place):
    for score in (8, 14):
        q, k, v = tail_problem(2048, PLACES[place](2048), score, queries=2)
        exact = k[0, :, 0, 0].double().softmax(0) @ v[0, :, 0].double()
        out = run_on_fp8_instructions(card, q, k, v, scale=1.0, splits=1).out
        assert (out - exact).abs().max() < 3e-2


def test_lifting_a_rows_weights_changes_no_other_row(card):
    q, k, v = tail_problem(640, [150, 500], 12, queries=32)
    q = (q.float() * torch.linspace(0, 1.5, 32)[:, None, None]).to(E4M3)
    together = run_on_fp8_instructions(card, q, k, v, scale=1.0, invariant=True).out
    for row in (0, 3, 20):
        alone = run_on_fp8_instructions(card, q[:, row : row + 1], k, v, scale=1.0, invariant=True)
        assert_same_bits(alone.out, together[:, row : row + 1])


@pytest.mark.parametrize(
    ("small", "size"), [("d_out", 1e-2), ("d_out", 1e-4), ("v", 1e-4), ("q", 1e-4), ("k", 1e-4)]
)
def test_gfx90a_keeps_small_fp16_numbers_as_gfx942_does(small, size):
    tensors = dict(zip(("q", "k", "v", "d_out"), problem(32, 256, dim=32, dtype=F32), strict=True))
    tensors[small] *= size
    tensors = [x.to(F16) for x in tensors.values()]
    errors = {}
    for arch in ("gfx90a", "gfx942"):
        with emulated(arch, "portable") as target:
            result, exact = target.run(*tensors), target.exact(*tensors)
        names = ("out", "d_q", "d_k", "d_v")
        errors[arch] = [relative_rms(getattr(result, x), getattr(exact, x)) for x in names]
    assert errors["gfx90a"] == pytest.approx(errors["gfx942"], rel=0.05)


def test_gfx90a_keeps_faint_fp16_weights_in_decoding():
    """Each of the tail's weights is e^-10, a subnormal, and together they are 4% of the row."""
    q, k, v = torch.zeros(1, 1, 1, 64), torch.zeros(1, 1024, 1, 64), torch.ones(1, 1024, 1, 64)
    q[..., 0], k[0, 0, 0, 0] = 1, 10
    with emulated("gfx90a", "decode") as target:
        out = target.run(*(x.to(F16) for x in (q, k, v)), scale=1.0, splits=1).out
    assert (out - 1).abs().max() < 1e-3
