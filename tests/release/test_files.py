"""Tuning files and packs that the release wrote."""

import os
import shlex

import pytest

from format1 import pack_of
from released import RELEASE, rapt

TUNING, PACK = RELEASE / "written.tuning", RELEASE / "small.pack"
# The command that made the pack.
PACK_CASES = ("--arch", "sm_90", "--passes", "fwd", "--len", "64", "--dim", "32", "--causal")


def kernels(*words, **variables):
    """Each line has a kernel's architecture, name, source and options."""
    return set(rapt("compile", "--list", "--verbose", *words, **variables).splitlines())


def test_a_tuning_file_opens_whole(tmp_path):
    """It has every word of every column, and every setting of every family."""
    rapt("tune", "merge", TUNING, "-o", tmp_path / "again")
    assert (tmp_path / "again").read_text() == TUNING.read_text()


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("--arch sm_90 --passes fwd --dim 128 --causal", "family=hopper,consumers=2,tile_k=64"),
        ("--arch sm_90 --passes bwd --dim 64", "family=hopper,query_blocks=1,stages=2"),
        ("--arch sm_89 --passes fwd --dim 96 --softcap 9", "family=portable,column_blocks=1"),
        ("--arch gfx942 --len 1 --len-k 4k --page 16", "family=decode,tile_k=16"),
    ],
)
def test_its_entries_take_effect(case, settings):
    tuned = kernels(*case.split(), RAPT_TUNING=TUNING)
    assert tuned == kernels(*case.split(), "--kernels", settings) != kernels(*case.split())


def test_a_pack_loads_and_names_its_migration():
    assert f"`rapt compile --from {PACK} -o" in rapt("info", RAPT_PACKS=PACK)


def test_a_pack_is_rebuilt(tmp_path):
    new = tmp_path / "new.pack"
    assert kernels("--from", PACK) >= kernels(*PACK_CASES)
    if "cuda compiler: NVRTC" not in rapt("info"):
        pytest.skip("NVRTC is not installed")
    rapt("compile", "--from", PACK, "--match", "merge", "-o", new)
    assert "another version" not in rapt("info", RAPT_PACKS=new)
    assert kernels("--from", new) == kernels("--from", PACK)


def recorded_packs():
    """Each row has a command line, then the kernels that the release built for it."""
    rows = [line.split("\t") for line in (RELEASE / "packs.tsv").read_text().splitlines()]
    return rows if os.environ.get("RAPT_SLOW") == "1" else rows[::3]


@pytest.mark.parametrize("row", recorded_packs(), ids=lambda row: row[0][:70])
def test_names_alone_tell_what_a_pack_served(tmp_path, row):
    (tmp_path / "old.pack").write_bytes(pack_of([kernel.split() for kernel in row[1:]]))
    missing = kernels(*shlex.split(row[0])) - kernels("--from", tmp_path / "old.pack")
    assert sorted(missing) == []
