"""Tables of cases on the emulated H100. Their large rows run only with RAPT_SLOW=1."""

import csv
import os
import subprocess
from pathlib import Path

import pytest

from rapt.bench._cases import _program

TABLES = {
    "hopper": Path(__file__).parents[1] / "hopper.tsv",
    "brief": Path(__file__).with_name("brief.tsv"),
    "wide": Path(__file__).parents[1] / "wide.tsv",
}


def rows_of(family):
    lines = [line for line in TABLES[family].read_text().splitlines() if not line.startswith("#")]
    return [
        (family, row["name"])
        for row in csv.DictReader(lines, delimiter="\t")
        if row["group"] != "large" or os.environ.get("RAPT_SLOW") == "1"
    ]


@pytest.mark.parametrize(("family", "name"), [row for table in TABLES for row in rows_of(table)])
def test_the_kernels_are_right(family, name):
    command = [_program(), "check", TABLES[family], "--device", "cuda:0", "--only", name]
    variables = os.environ | {"RAPT_EMULATOR_FIRST": "sm_90"}
    run = subprocess.run(command, capture_output=True, text=True, check=False, env=variables)
    results = [line for line in run.stdout.splitlines() if line.startswith(f"{name} ")]
    assert run.returncode == 0 and results, run.stdout + run.stderr
    assert all(" ok " in line and f"{family}_" in line for line in results), run.stdout
