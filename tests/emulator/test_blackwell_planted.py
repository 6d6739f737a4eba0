"""Faults planted in the Blackwell kernels, which the emulator must name. One copy of the kernels
holds them all, and $PLANTED picks one, so that they cost one compilation."""

import re
import shutil
from pathlib import Path

import pytest
from test_blackwell import check
from test_planted import SOURCES, call

DEVICE = Path("gpu/families/blackwell/device")
FLAGS = "--kernels family=blackwell --reserved-sms 5 --heads 5 --dim 64 --amplitude 3"
CASES = {
    "forward": f"{FLAGS} --passes fwd --len-q 140 --len-k 260",
    "backward": f"{FLAGS} --passes bwd --len-q 260 --len-k 40",
}
SELECTOR = """
extern "C" char *getenv(const char *);
extern "C" int atoi(const char *);
EMU_ROUTINE bool planted(int number) {
    static int chosen;
    if (!chosen) chosen = atoi(getenv("PLANTED"));
    return chosen == number;
}
"""
NOTHING = "(void)0"
RACE = r"without waiting for|nobody has waited for|deadlock"

# The pass, its files, the call, what takes its place, and the message.
FAULTS = {
    "foreign lanes": (
        "forward",
        "forward_softmax.h",
        call("rapt_tmem_load"),
        r"rapt_tmem_load(\1 ^ 32 << 16)",
        r"tcgen05.ld starts at lane \d+ of tensor memory, but here it must start at lane",
    ),
    "an address for each lane": (
        "forward",
        "forward_softmax.h",
        call("rapt_tmem_load"),
        r"rapt_tmem_load(\1 + (rapt_lane() << 16))",
        "its lanes give tcgen05.ld different operands",
    ),
    "columns never allocated": (
        "forward",
        "block.h",
        call("rapt_tmem_allocate"),
        "rapt_tmem_allocate(TMEM_ADDRESS, 256)",
        r"column 512 of tensor memory, which is not allocated",
    ),
    "columns never freed": (
        "forward",
        "block.h",
        call("rapt_tmem_free"),
        NOTHING,
        "without freeing",
    ),
    "columns freed in use": (
        "backward",
        "block.h",
        r"rapt_named_(?:sync|arrive)\(TMEM_UNUSED, [^;]*",
        NOTHING,
        r"tcgen05.dealloc takes column .* tcgen05.ld|which is not allocated",
    ),
    "no election": (
        "forward",
        "block.h",
        r"rapt_elect\(\)(?=\) rapt_tmem_commit)",
        "true",
        "a second thread of the block issues",
    ),
    "scores used before their wait": (
        "forward",
        "forward_softmax.h",
        call("rapt_tmem_await_loads"),
        NOTHING,
        r"tcgen05.st takes column .* no tcgen05.wait after warp \d+'s tcgen05.ld",
    ),
    "weights announced in flight": (
        "forward",
        "forward_softmax.h",
        call("rapt_tmem_await_stores"),
        NOTHING,
        r"first operand takes column .* no tcgen05.wait after warp \d+'s tcgen05.st",
    ),
    "correction announced in flight": (
        "forward",
        "forward_correction.h",
        call("rapt_tmem_await_stores"),
        NOTHING,
        r"sum takes column .* no tcgen05.wait after warp \d+'s tcgen05.st",
    ),
    "no fence before an arrival": (
        "forward",
        "block.h",
        call("rapt_tmem_fence_before"),
        NOTHING,
        r"no tcgen05.fence::before after",
    ),
    "no fence after a wait": (
        "forward",
        "block.h",
        call("rapt_tmem_fence_after"),
        NOTHING,
        r"no tcgen05.fence::after since",
    ),
    "an arrival for a commit": (
        "forward",
        "forward.cu",
        call("rapt_tmem_commit", "SCORES_FULL"),
        r"rapt_arrive(\1)",
        r"tcgen05.ld takes column .* without waiting for warp 12's tcgen05.mma",
    ),
    "keys freed in flight": (
        "forward",
        "forward.cu",
        call("commit_products", "K_EMPTY"),
        r"warp_arrive(\1)",
        r"TMA load .* of K_FULL.* without waiting for warp 12's tcgen05.mma",
    ),
    "no wait for an empty stage": (
        "forward",
        "forward_loaders.h",
        call("rapt_wait", "(values ? V_EMPTY : K_EMPTY)"),
        NOTHING,
        RACE,
    ),
    "no wait for a record": ("forward", "block.h", call("rapt_wait", "RECORD_FULL"), NOTHING, RACE),
    "no proxy fence before a product": (
        "backward",
        "backward_scores.h",
        call("rapt_publish_shared"),
        NOTHING,
        r"tcgen05.mma reads shared byte \d+, but no proxy fence",
    ),
    "sums that start from what was there": (
        "forward",
        "forward.cu",
        r"!h->first",
        "true",
        r"out has \d+ of \d+ NaN",
    ),
    "values read along their rows": (
        "backward",
        "backward.cu",
        r"true(?=\}, TILE, add)",
        "false",
        r"d_k.* wrong|an operand takes|without waiting",
    ),
}

# Each of these waits is taken out in turn.
WAITS = {
    "forward": "Q_FULL K_FULL V_FULL Q_EMPTY SCORES_FULL FACTORS_FULL EARLY_WEIGHTS_FULL "
    "WEIGHTS_FULL OUT_FULL GAINS_FULL GAINS_EMPTY",
    "backward": "KV_FULL KV_EMPTY Q_FULL D_OUT_FULL STAGE_EMPTY SCORES_FULL P_FULL DP_FULL "
    "DS_FULL DQ_FULL DQ_EMPTY SUMS_FULL",
}
for _pass, _barriers in WAITS.items():
    for _barrier in _barriers.split():
        _wait = call("(?:rapt_wait|take_over_tmem)", _barrier)
        _message = rf"{RACE}|no tcgen05\."
        FAULTS[f"no wait for {_barrier} in {_pass}"] = (
            _pass,
            f"{_pass}*",
            _wait,
            NOTHING,
            _message,
        )


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    for folder in ("gpu", "rules"):
        shutil.copytree(SOURCES / folder, root / folder)
    for number, (name, (_, files, pattern, faulty, _)) in enumerate(FAULTS.items(), 1):
        planted = 0
        for path in (root / DEVICE).glob(files):
            text, count = re.subn(
                pattern, rf"(planted({number}) ? {faulty} : \g<0>)", path.read_text()
            )
            path.write_text(text)
            planted += count
        assert planted, f"nothing in {files} matches {pattern} now: plant '{name}' anew"
    block = root / DEVICE / "block.h"
    block.write_text(block.read_text().replace("#define TILE ", f"{SELECTOR}#define TILE ", 1))
    return str(root)


@pytest.mark.parametrize("case", CASES)
def test_the_case_passes_without_a_fault(sources, case):
    run = check(*CASES[case].split(), RAPT_EMULATOR_SOURCES=sources, PLANTED="-1")
    assert run.returncode == 0 and "0 refused" in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize(("number", "name"), list(enumerate(FAULTS, 1)), ids=list(FAULTS))
def test_the_fault_is_named(sources, number, name):
    case, *_, message = FAULTS[name]
    run = check(*CASES[case].split(), RAPT_EMULATOR_SOURCES=sources, PLANTED=str(number))
    report = run.stdout + run.stderr
    assert run.returncode == 1 and re.search(message, report, re.DOTALL), report
