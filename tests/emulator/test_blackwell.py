"""The Blackwell kernels on the emulated B200."""

import os
import subprocess
from pathlib import Path

from rapt.bench._cases import _program

CHECKS = Path(__file__).parents[2] / "cli/tune/blackwell_checks.tsv"


def check(*flags, card="sm_100", **variables):
    command = [_program(), "check", "--device", "cuda:0", *flags]
    variables = os.environ | variables | {"RAPT_EMULATOR_FIRST": card}
    return subprocess.run(command, capture_output=True, text=True, check=False, env=variables)


def test_every_path_is_right():
    run = check(CHECKS, "--kernels", "family=blackwell", "--every-row")
    assert run.returncode == 0 and "0 failed, 0 refused" in run.stdout, run.stdout + run.stderr


def test_they_are_nobodys_default():
    run = check("--len", "130", "--heads", "1", "--dim", "128")
    assert run.returncode == 0 and "blackwell" not in run.stdout, run.stdout + run.stderr
