"""The back ends that the contract holds on, as the fixture `target`.

They are the CPU, the GPU's default choice and each GPU family or, under `emulate`, the same on an
emulated H100 and an emulated MI300. $RAPT_TARGETS, such as "hopper,portable", picks others.
"""

import contextlib
import os
import re
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import oracle
import rapt
import refusals
from guarded import Call

# With more scores than this, the oracle is faster on the GPU.
FEW_SCORES = 500_000
PERSISTENT = ("hopper", "blackwell")


class PredictedRefusal(Exception):
    """A forced family refused a call, as its list of features or its limits say that it will."""


@dataclass(frozen=True)
class Target:
    name: str
    device: str
    family: str | None = None
    emulated: int = 0  # the rapt_device whose back end is given the host's arrays

    @property
    def kernels(self):
        return self.family and f"family={self.family}"

    @property
    def arch(self):
        """One that has the family's lists of features."""
        return (
            "sm_100" if self.family == "blackwell" else "gfx942" if self.emulated == 2 else "sm_90"
        )

    @property
    def backward_kernels(self):
        """The decode family has no backward pass, so that one is left to the default choice."""
        return None if self.family == "decode" else self.kernels

    @contextlib.contextmanager
    def active(self):
        rapt._native.send_host_arrays_to(self.emulated)
        try:
            yield
        finally:
            rapt._native.send_host_arrays_to(0)

    def reference(self, call):
        q, k = call.inputs["q"], call.inputs["k"]
        device = self.device if q.shape[:-1].numel() * k.shape[-3] > FEW_SCORES else "cpu"

        def moved(x):
            return x.to(device) if torch.is_tensor(x) else x

        tensors = map(moved, (*call.inputs.values(), call.d_out, call.d_lse))
        return oracle.Reference(*tensors, **{name: moved(x) for name, x in call.options.items()})

    def exact(self, *tensors, **options):
        return self.reference(Call(*tensors, **options))

    def results(self, call):
        try:
            return call.run(self.device, self.kernels, self.backward_kernels)
        except rapt.UnsupportedError as refusal:
            reasons = self.family and refusals.predicted(self.family, self.arch, call)
            if not reasons:
                raise
            raise PredictedRefusal(f"{self.family} does not take {', '.join(reasons)}") from refusal

    def run(self, *tensors, **options):
        """Takes guarded.Call's arguments, and returns its results as attributes."""
        return SimpleNamespace(**self.results(Call(*tensors, **options)))

    def check(self, *tensors, **options):
        """`run`, which must agree with the oracle, as must rapt.attention."""
        call = Call(*tensors, **options)
        results = self.results(call)
        reference = self.reference(call)
        compare(reference, results)
        # An emulated family would only run the same kernels again.
        if not (self.emulated and self.family):
            # Autograd gives an fp32 output an fp32 d_out, which their lists lack.
            widened = call.gradients and results["out"].dtype != call.inputs["q"].dtype
            kernels = None if widened and self.family in PERSISTENT else self.kernels
            compare(reference, call.run_with_autograd(self.device, kernels))
        return SimpleNamespace(**results)


def compare(reference, results):
    unchecked = ("kernels", "stats", "faults")
    reference.check(**{name: x for name, x in results.items() if name not in unchecked})


TARGETS = {
    t.name: t
    for t in (
        Target("cpu", "cpu"),
        Target("gpu", "cuda"),
        Target("blackwell", "cuda", "blackwell"),
        Target("brief", "cuda", "brief"),
        Target("hopper", "cuda", "hopper"),
        Target("portable", "cuda", "portable"),
        Target("emulated", "cpu", emulated=1),
        Target("emulated-blackwell", "cpu", "blackwell", emulated=1),
        Target("emulated-brief", "cpu", "brief", emulated=1),
        Target("emulated-hopper", "cpu", "hopper", emulated=1),
        Target("emulated-decode", "cpu", "decode", emulated=1),
        Target("emulated-portable", "cpu", "portable", emulated=1),
        Target("emulated-amd", "cpu", emulated=2),
    )
}
EMULATING = "emulator" in os.environ.get("RAPT_CUDA_DRIVER", "")
SLOW = os.environ.get("RAPT_SLOW") == "1"
ON_BLACKWELL = os.environ.get("RAPT_TARGETS") == "emulated-blackwell"
USUAL = "cpu,gpu,brief,hopper,portable"
if EMULATING:
    # Host arrays go to the first card of a kind, so Blackwell needs a process of its own.
    os.environ.setdefault("RAPT_EMULATOR_FIRST", "sm_100" if ON_BLACKWELL else "sm_90")
    USUAL = "emulated-brief,emulated-hopper,emulated-decode,emulated-portable,emulated-amd"
# These families have short lists, and would refuse nearly all of the other tests.
ONLY_TESTS = {
    "brief": "test_(contract_values|contract_memory(?!.*skewed)|features|accuracy|training_mixes)",
    "blackwell": r"test_(contract_(values|memory)|features|accuracy|fp8_tails|\w+_mixes"
    r"|serving.py::test_(pages|garbage|a_nan|a_bad)|invariant.py(?!.*(fp32|dtype1)))",
}
CHOSEN = [TARGETS[name] for name in os.environ.get("RAPT_TARGETS", USUAL).split(",")]


@pytest.fixture(
    params=[
        pytest.param(t, id=t.name, marks=[pytest.mark.gpu] * (t.device == "cuda")) for t in CHOSEN
    ]
)
def target(request):
    assert EMULATING or not request.param.emulated, "run the tests under build/emulate"
    with request.param.active():
        yield request.param


def pytest_collection_modifyitems(items):
    def is_wanted(item):
        params = getattr(getattr(item, "callspec", None), "params", {})
        target = params.get("target") or TARGETS.get(str(params.get("device")))
        return re.search(ONLY_TESTS.get(getattr(target, "family", None), ""), item.nodeid)

    items[:] = filter(is_wanted, items)


@pytest.fixture(params=["emulated" if EMULATING else pytest.param("gpu", marks=pytest.mark.gpu)])
def hopper_card(request):
    if not EMULATING and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("this family needs a Hopper card")
    with TARGETS[request.param].active():
        yield TARGETS[request.param]


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Any other refusal fails the test."""
    try:
        return (yield)
    except PredictedRefusal as refusal:
        pytest.skip(str(refusal))
