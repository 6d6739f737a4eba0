"""Checks and times every implementation on one case."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

import rapt

from ._cases import Case
from ._implementations import Call, Implementation, rapt_plan
from ._inputs import Inputs, Reference, make_inputs
from ._modern import Step
from ._results import Row
from ._steps import Batch, StepImplementation, StepReference, rapt_arguments
from ._timing import Method, Work, as_graph, take_turns

# Decoding rotates through this many bytes of caches, several times any GPU's L2.
_ROTATED_BYTES = 1 << 29
_MOST_CACHES = 64
_FEWEST_RUNS_IN_GRAPH = 8

_Operation = Callable[[], Sequence[torch.Tensor]]


def compile_ahead(cases: Sequence[Case], device: torch.device) -> None:
    """Compiles Rapt's kernels on all cores. A case that fails here says so when its turn comes."""

    def plan(case: Case) -> None:
        with contextlib.suppress(Exception):
            rapt_plan(case, make_inputs(case, device, torch.empty))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(plan, cases))


@contextlib.contextmanager
def _determinism(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    # PyTorch would also fill every allocation, which is no part of attention.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _listed(call: Call) -> _Operation:
    return lambda: [call()]


def _operation(implementation: Implementation, case: Case, x: Inputs) -> _Operation:
    call = implementation(case, x)
    if not case.backward:
        return _listed(call)
    out, leaves = call(), x.leaves
    return lambda: torch.autograd.grad(out, leaves, x.d_out, retain_graph=True)


def _workspace(operation: _Operation) -> int:
    """The GPU memory that a call takes and gives back."""
    gc.collect()  # or garbage that is freed during the call would count
    torch.cuda.reset_peak_memory_stats()
    results = operation()
    transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return transient


def _is_right(
    row: Row, name: str, operation: _Operation, reference: Reference | StepReference, on_gpu: bool
) -> bool:
    if fault := reference.fault(operation()):
        row.wrong[name] = fault
    elif on_gpu:
        row.workspace[name] = _workspace(operation)
    return not fault


@contextlib.contextmanager
def _noting_refusal(row: Row, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # peers refuse in many ways
        row.refused[name] = str(error).strip().partition("\n")[0] or type(error).__name__


def _fill_in(row: Row, case: Case | Step, plan: Callable[[], rapt.Plan]) -> Row:
    """Adds what follows from the row's seconds."""
    work = case.cache_bytes if row.unit == "TB/s" else case.flops
    work /= 1e9 if row.unit == "GFLOP/s" else 1e12
    row.rates = {name: work / seconds for name, seconds in row.seconds.items()}
    if "rapt" in row.rates:
        kernels, workspace = plan()
        row.kernels = list(kernels)
        row.workspace["rapt"] = max(workspace, row.workspace.get("rapt", 0))
    return row


def _empty_row(case: Case | Step, on_gpu: bool) -> Row:
    unit = "GFLOP/s" if not on_gpu else "TB/s" if case.decoding else "TFLOP/s"
    return Row(case.name, case.group, case.pass_name, unit)


@functools.cache
def _flush(device: torch.device) -> Work:
    """A read that empties the L2 cache."""
    size = 4 * torch.cuda.get_device_properties(device).L2_cache_size
    return torch.zeros(size // 4, device=device).sum


def measure_step(
    step: Step, implementations: dict[str, StepImplementation], method: Method, device: torch.device
) -> Row:
    on_gpu = device.type != "cpu"
    row = _empty_row(step, on_gpu)
    torch.manual_seed(0)
    x = Batch(step, device)
    reference = StepReference(step, x)
    laps = _FEWEST_RUNS_IN_GRAPH if on_gpu else 1
    works: dict[str, Work] = {"": as_graph([_flush(device)] * laps)} if on_gpu else {}
    for name, implementation in implementations.items():
        with _noting_refusal(row, name):
            call = implementation(step, x)
            if _is_right(row, name, _listed(call), reference, on_gpu):
                works[name] = as_graph([call, _flush(device)] * laps) if on_gpu else call
    times = take_turns(works, method, device)
    flushes = times.pop("", 0.0)
    row.seconds = {name: (seconds - flushes) / laps for name, seconds in times.items()}
    tensors, options = rapt_arguments(step, x)
    return _fill_in(row, step, lambda: rapt.plan_forward(*tensors, **options))


def measure(
    case: Case, implementations: dict[str, Implementation], method: Method, device: torch.device
) -> Row:
    on_gpu = device.type != "cpu"
    replayed = on_gpu and case.decoding
    row = _empty_row(case, on_gpu)
    if replayed:
        case = dataclasses.replace(case, trains=False)
    torch.manual_seed(0)
    x = make_inputs(case, device, torch.randn)
    reference = Reference(case, x)
    caches = min(math.ceil(_ROTATED_BYTES / case.cache_bytes), _MOST_CACHES) if replayed else 1
    copies = [dataclasses.replace(x, k=x.k.clone(), v=x.v.clone()) for _ in range(caches - 1)]
    laps = math.ceil(_FEWEST_RUNS_IN_GRAPH / caches) if replayed else 1

    works: dict[str, Work] = {}
    with _determinism(case.deterministic), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch's reasons for each back end not chosen
        for name, implementation in implementations.items():
            with _noting_refusal(row, name):
                operation = _operation(implementation, case, x)
                if _is_right(row, name, operation, reference, on_gpu):
                    others = [_operation(implementation, case, copy) for copy in copies]
                    works[name] = as_graph([operation, *others] * laps) if replayed else operation
        times = take_turns(works, method, device)
    row.seconds = {name: seconds / (caches * laps) for name, seconds in times.items()}
    return _fill_in(row, case, lambda: rapt_plan(case, x))
