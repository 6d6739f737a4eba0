"""tests/hopper.tsv on the emulated H100. Its large rows run only with RAPT_SLOW=1."""

import csv
import os
import subprocess
from pathlib import Path

import pytest

from rapt.bench._cases import _program

CASES = Path(__file__).parents[1] / "hopper.tsv"
LINES = [line for line in CASES.read_text().splitlines() if not line.startswith("#")]
NAMES = [
    row["name"]
    for row in csv.DictReader(LINES, delimiter="\t")
    if row["group"] != "large" or os.environ.get("RAPT_SLOW") == "1"
]


@pytest.mark.parametrize("name", NAMES)
def test_the_hopper_kernels_are_right(name):
    command = [_program(), "check", CASES, "--device", "cuda:0", "--only", name]
    variables = os.environ | {"RAPT_EMULATOR_FIRST": "sm_90"}
    run = subprocess.run(command, capture_output=True, text=True, check=False, env=variables)
    results = [line for line in run.stdout.splitlines() if line.startswith(f"{name} ")]
    assert run.returncode == 0 and results, run.stdout + run.stderr
    assert all(" ok " in line and "hopper_" in line for line in results), run.stdout
