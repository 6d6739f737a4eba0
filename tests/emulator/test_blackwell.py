"""The Blackwell kernels on the emulated B200."""

import os
import subprocess
from pathlib import Path

from rapt.bench._cases import _program

CHECKS = Path(__file__).parents[2] / "cli/tune/blackwell_checks.tsv"
SMALL = ("--len", "520", "--heads", "1", "--dim", "64")


def check(*flags, card="sm_100", **variables):
    command = [_program(), "check", "--device", "cuda:0", *flags]
    variables = os.environ | variables | {"RAPT_EMULATOR_FIRST": card}
    return subprocess.run(command, capture_output=True, text=True, check=False, env=variables)


def test_every_path_is_right():
    run = check(CHECKS, "--kernels", "family=blackwell", "--every-row")
    assert run.returncode == 0 and "0 failed, 0 refused" in run.stdout, run.stdout + run.stderr


def test_they_are_nobodys_default():
    run = check(*SMALL)
    assert run.returncode == 0 and "blackwell" not in run.stdout, run.stdout + run.stderr


def test_a_tuning_entry_turns_them_on_only_for_code_that_the_card_runs(tmp_path):
    """The emulator's NVRTC, like 12.8, builds sm_100 code for sm_103."""
    columns = "arch pass type mask layout features dim_qk dim_v group heads len_q len_k settings"
    tuning = tmp_path / "tuning"
    tuning.write_text(f"rapt-tuning 1\n{columns}\nsm_100 {'any ' * 11}family=blackwell\n")
    for card, family in (("sm_100", "blackwell_forward"), ("sm_103", "portable-fwd")):
        run = check(*SMALL, "--passes", "fwd", card=card, RAPT_TUNING=str(tuning))
        assert run.returncode == 0 and family in run.stdout, run.stdout + run.stderr
    run = check(*SMALL, "--kernels", "family=blackwell", card="sm_103")
    assert "knows the card's own architecture" in run.stdout, run.stdout + run.stderr


def test_info_gives_the_command_that_turns_them_on():
    devices = subprocess.check_output([_program(), "info"], text=True).split("\ncuda:")[1:]
    told = ["rapt tune blackwell -o" in text for text in devices]
    assert any(told) and told == ["(sm_10" in text for text in devices]
