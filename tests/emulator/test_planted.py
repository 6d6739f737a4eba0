"""Plants one fault in a copy of the kernels, and requires the emulator to say what is wrong.

A fault is a list of edits, each a pattern and its replacement, made in all of its case's files.
Patterns name a primitive or a barrier, and little else, so that they outlast changes around them.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from rapt.bench._cases import _program

SOURCES = Path(__file__).parents[2] / "src"


class Case(NamedTuple):
    files: str  # patterns under src/, with spaces between them
    flags: str


HOPPER = "gpu/families/hopper/device"
FORWARD = Case(
    f"{HOPPER}/* gpu/persistent/device/*",
    "--passes fwd --heads 4 --len-q 250 --len-k 500 --reserved-sms 5 --kernels "
    "family=hopper,consumers=2,tile_k=64,stages=2,turns=1,staged_out=1",
)
BACKWARD = "--passes bwd --len-q 200 --len-k 600 --kernels family=hopper,query_splits=1"
ORDERED = Case(f"{HOPPER}/backward*", f"--heads 2 --deterministic {BACKWARD}")
LAGGING = Case(f"{HOPPER}/backward*", f"--heads 8 {BACKWARD},section_mb=0,lag_waves=1")
HELD = Case(
    "gpu/persistent/device/boxes.h",
    "--passes bwd --heads 4 --len-q 60 --len-k 1500 --dim 128 "
    "--kernels family=hopper,hold=1,kv_pairs=1",
)
DECODE = Case(
    "gpu/families/decode/device/*",
    "--passes fwd --heads 64 --heads-kv 1 --len-q 1 --len-k 300 --kernels family=decode",
)

# A call's arguments, or the rest of them, with up to two more levels of parentheses.
REST = r"(?:[^()]|\((?:[^()]|\([^()]*\))*\))*"


def call(name, first=""):
    return rf"\b{name}\(({re.escape(first)}{REST})\)"


def remove(name, first=""):
    return call(name, first), "(void)0"


# In a message, <warp> stands for "warp" and a number.
FAULTS = {
    # mbarriers and named barriers
    "removed wait": (
        FORWARD,
        [remove("rapt_wait", "AT.v_full")],
        r"wgmma reads .* without waiting for the TMA load for phase \d+ of v_full"
        r"|of v_full\[\d\] writes .* without waiting for <warp>'s wgmma",
    ),
    "wrong parity": (
        FORWARD,
        [(call("rapt_wait", "AT.v_empty"), r"rapt_wait(\1 ^ 1)")],
        r"deadlock.*<warp>: waiting for parity 0 of v_empty\[0\] at \w+\.\w+:\d+",
    ),
    "parity that has already passed": (
        FORWARD,
        [(call("rapt_wait", "AT.q_full"), r"rapt_wait(\1 ^ 1)")],
        r"without waiting for .* of q_full|of q_full.* without waiting for|parity 1 of q_full",
    ),
    "too many bytes": (
        FORWARD,
        [(call("rapt_arrive_expecting", "AT.q_full"), r"rapt_arrive_expecting(\1 + 16)")],
        r"warps 0 to 3: waiting for parity 0 of q_full\[0\] .* lacks 0 of 1 arrivals and 16 bytes",
    ),
    "too few bytes": (
        FORWARD,
        [(call("rapt_arrive_expecting", "AT.q_full"), r"rapt_arrive_expecting(\1 * 0)")],
        r"wgmma reads .* without waiting for the TMA load for phase 1 of q_full",
    ),
    "too many arrivals": (
        FORWARD,
        [(call("rapt_mbarriers_init", "AT.k_empty"), r"rapt_mbarriers_init(\1 + 1)")],
        r"<warp>: waiting for parity 0 of k_empty\[0\] .* lacks 1 of 9 arrivals",
    ),
    "too few arrivals": (
        FORWARD,
        [(call("rapt_mbarriers_init", "AT.v_empty"), r"rapt_mbarriers_init(\1 - 1)")],
        r"of v_full\[\d\] writes .* without waiting for <warp>'s wgmma"
        r"|arrives in phase 1 of v_empty\[\d\], but nobody has waited for phase 0",
    ),
    "turn never passed": (
        FORWARD,
        [remove("rapt_pass_turn")],
        r"warps 0 to 3: waiting for named barrier 1 at \S+, which has 128 of 256 threads",
    ),
    "whole block at a named barrier": (
        FORWARD,
        [(r"rapt_barrier\(\)", "rapt_named_sync(9, 3 * RAPT_GROUP_THREADS)")],
        r"the whole block waits at named barrier 9",
    ),
    "no barrier after set-up": (
        FORWARD,
        [remove("rapt_barrier")],
        r"it uses \w+\[\d\] with no barrier since that was set up|holds no mbarrier",
    ),
    "overdrawn registers": (
        FORWARD,
        [(call("rapt_take_registers"), "rapt_take_registers(256)")],
        r"waiting for 256 registers a thread",
    ),
    # TMA
    "buffer freed early": (
        FORWARD,
        [
            remove("warp_arrive", "AT.v_empty"),
            (call("rapt_wait", "AT.v_full"), r"(\g<0>, free_values(\1))"),
            (
                r'#include "[^"]*/softmax.h"',
                r"\g<0>\n#define free_values(full, _) warp_arrive(full - AT.v_full + AT.v_empty)",
            ),
        ],
        r"of v_full\[\d\] writes .* without waiting for <warp>'s wgmma, which reads it"
        r"|wgmma reads .* without waiting for the TMA load for phase \d+ of v_full",
    ),
    "staging used again too soon": (
        FORWARD,
        [remove("rapt_stores_wait_read")],
        r"<warp> writes shared byte \d+ without waiting for <warp>'s TMA store",
    ),
    "store not committed": (
        FORWARD,
        [remove("rapt_stores_commit")],
        r"without waiting for <warp>'s TMA store",
    ),
    "misaligned box": (
        FORWARD,
        [(call("rapt_box_load"), r"rapt_box_load(16 + \1)")],
        r"TMA takes \d+ bytes at shared byte \d+, .* needs a multiple of 128",
    ),
    # wgmma
    "sums read in flight": (
        FORWARD,
        [(r"rapt_products_wait\(1\)", "rapt_products_wait(2)")],
        r"it \w+ a register of a wgmma that it has not waited for: group 1",
    ),
    "operand written in flight": (
        FORWARD,
        [(r"rapt_products_wait\(0\)", "rapt_products_wait(1)")],
        r"it writes a register of a wgmma that it has not waited for: group 2",
    ),
    "no commit": (
        FORWARD,
        [remove("rapt_products_commit")],
        r"a register of a wgmma that it has not committed",
    ),
    "no wgmma fence": (
        FORWARD,
        [remove("rapt_products_begin")],
        r"a wgmma uses registers that were touched since the last wgmma.fence",
    ),
    "wrong swizzle in a descriptor": (
        FORWARD,
        [(call("rapt_descriptor"), r"(\g<0> ^ 3ULL << 62)")],
        r"wgmma reads shared byte \d+ without waiting for",
    ),
    # Proxy fences
    "no proxy fence before a TMA store": (
        FORWARD,
        [remove("rapt_publish_shared")],
        r"TMA store reads shared byte \d+, but no proxy fence has followed the write by <warp>",
    ),
    "no proxy fence before wgmma": (
        ORDERED,
        [remove("rapt_publish_shared")],
        r"wgmma reads shared byte \d+, but no proxy fence has followed the write by <warp>",
    ),
    "no proxy fence after cp.async": (
        DECODE,
        [remove("rapt_publish_shared")],
        r"wgmma reads .* no proxy fence has followed the write by <warp>'s cp.async",
    ),
    "no proxy fence between a read and its arrival": (
        HELD,
        [remove("rapt_publish_shared")],
        r"TMA load .* writes shared byte \d+, but <warp> may still be reading it",
    ),
    # Between blocks
    "no wait for a turn": (
        ORDERED,
        [(call("rapt_load_acquire"), "(1 << 30)")],
        r"global address \w+ without waiting for <warp> of block \d",
    ),
    "no wait for cleared sums": (
        LAGGING,
        [(call("rapt_load_acquire"), "(1 << 30)")],
        r"global address \w+ without waiting for <warp> of block \d",
    ),
    "count without release": (
        ORDERED,
        [(call("rapt_increment_release"), r"rapt_atomic_count((uint32_t *)(\1), 1)")],
        r"global address \w+ without waiting for <warp> of block \d, .* no release",
    ),
    "wait for a block that has not started": (
        ORDERED,
        [(r"\bdraws_first = [^;]*", "draws_first = false")],
        r"3 more cannot start until one ends.*warps 10 to 11: waiting for another block at \S+:\d+",
    ),
}


def check(case, **variables):
    command = [_program(), "check", "--device", "cuda:0", *case.flags.split()]
    variables = os.environ | variables | {"RAPT_EMULATOR_FIRST": "sm_90"}
    return subprocess.run(command, capture_output=True, text=True, check=False, env=variables)


def plant(root, files, pattern, replacement):
    planted = 0
    for path in [path for one in files.split() for path in root.glob(one)]:
        text, count = re.subn(pattern, replacement, path.read_text())
        path.write_text(text)
        planted += count
    assert planted, f"nothing in {files} matches {pattern} now: plant this fault anew"


@pytest.mark.parametrize(
    "case",
    [FORWARD, ORDERED, LAGGING, HELD, DECODE],
    ids=["forward", "ordered", "lagging", "held", "decode"],
)
def test_the_case_passes_without_a_fault(case):
    run = check(case)
    assert run.returncode == 0 and "0 refused" in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_named(name, tmp_path):
    case, edits, message = FAULTS[name]
    for folder in ("gpu", "rules"):
        shutil.copytree(SOURCES / folder, tmp_path / folder)
    for edit in edits:
        plant(tmp_path, case.files, *edit)
    run = check(case, RAPT_EMULATOR_SOURCES=str(tmp_path))
    report = run.stdout + run.stderr
    assert run.returncode == 1, report
    assert re.search(message.replace("<warp>", r"warp \d+"), report, re.DOTALL), report
