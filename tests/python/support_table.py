"""Reads the families' lists of features from `rapt info --features`. As a program, it rewrites the
table in docs/support.md."""

import functools
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "support.md"

# A heading, the target that stands for it, its pass, and its fast family.
COLUMNS = (
    ("CPU forward", "cpu", "fwd", "cpu"),
    ("CPU backward", "cpu", "bwd", "cpu"),
    ("Hopper forward", "sm_90", "fwd", "hopper"),
    ("Hopper backward", "sm_90", "bwd", "hopper"),
    ("Other GPUs forward", "sm_80", "fwd", "portable"),
    ("Other GPUs backward", "sm_80", "bwd", "portable"),
    ("GPU decoding", "sm_90", "fwd", "decode"),
)
# Each column must hold for all of these.
ALIKE = {"portable": ("sm_120", "gfx942", "gfx1201"), "decode": ("sm_80", "gfx942", "gfx1201")}


@functools.cache
def lines(*targets):
    command = [ROOT / "build" / "rapt", "info", "--features", *targets]
    return [line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()]


def all_features():
    return lines()[0][3].split()


def lists(target, pass_name):
    """The words of each family that has the pass on the target."""
    return {family: words.split() for _, family, p, words in lines(target) if p == pass_name}


def cell(feature, target, pass_name, family):
    takers = [name for name, words in lists(target, pass_name).items() if feature in words]
    if not takers:
        return "refused"
    # This one kernel is written for debugging, whichever family runs.
    debugging = target != "cpu" and feature in ("probs", "dropout_mask")
    return "fast" if family in takers and not debugging else "slower"


def table():
    rows = [["Feature", *(column[0] for column in COLUMNS)], ["---"] * (1 + len(COLUMNS))]
    for feature in all_features():
        rows.append([f"`{feature}`"])
        for _, target, pass_name, family in COLUMNS:
            targets = (target, *ALIKE.get(family, ()))
            cells = {cell(feature, name, pass_name, family) for name in targets}
            assert len(cells) == 1, f"{feature} differs among {targets}: give each a column"
            rows[-1].append(cells.pop())
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def refreshed(page):
    new, count = re.subn(r"^\| Feature \| CPU .*\n(\|.*\n)*", table(), page, flags=re.MULTILINE)
    assert count == 1
    return new


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
