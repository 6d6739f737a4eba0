"""The released Python names, parameters and options, and the programs' flags."""

import json
import re

import numpy as np
import pytest

import surface
from rapt import attention
from released import BUILD, RELEASE, rapt

RECORDED = json.loads((RELEASE / "surface.json").read_text())
VARIABLES = """KERNELS PACKS TUNING CACHE_DIR CACHE_MB NVRTC CLANG CUDA_DRIVER HIP_RUNTIME LINE_INFO
               TRAP_STUCK"""


def positional(parameters):
    ends = [i for i, word in enumerate(parameters) if word.startswith("*")]
    return parameters[: min(ends, default=len(parameters))]


def assert_takes_the_same_calls(old, new):
    """A parameter may gain a default, and new ones with defaults may follow."""
    names = [word.partition("=")[0] for word in new]
    for word in old:
        assert word in ("*", *new, *names) or word.startswith("**"), f"{word} is gone or changed"
    assert any(w.startswith("**") for w in new) or not any(w.startswith("**") for w in old)
    old_order = [word.partition("=")[0] for word in positional(old)]
    assert names[: len(positional(new))][: len(old_order)] == old_order
    assert not [word for word in new if word not in old and not {"=", "*"} & set(word)]


@pytest.fixture(scope="module")
def names():
    return surface.python_names()


@pytest.mark.parametrize("name", RECORDED["names"])
def test_a_public_name_takes_the_same_calls(names, name):
    old, new = RECORDED["names"][name], names[name]
    assert set(old.get("members", ())) <= set(new.get("members", ()))
    assert old.get("fields") == new.get("fields"), "a program may unpack this tuple"
    if "parameters" in old:
        assert_takes_the_same_calls(old["parameters"], new["parameters"])


def test_every_option_is_still_taken():
    assert not surface.is_option("no_such_option")
    assert [name for name in RECORDED["options"] if not surface.is_option(name)] == []


def split_schema(text):
    """An operator's parameters, as in "name: type=default", and what it returns."""
    parameters, returned = text.partition("(")[2].rsplit(") -> ", 1)
    return [re.sub(r"(\S+) (\w+)", r"\2: \1", word) for word in parameters.split(", ")], returned


@pytest.mark.parametrize("name", RECORDED["operators"])
def test_an_operator_takes_the_same_calls(name):
    old, new = map(split_schema, (RECORDED["operators"][name], surface.operator_schemas()[name]))
    assert_takes_the_same_calls(old[0], new[0])
    assert new[1] == old[1]


def test_a_seed_gives_the_same_dropout_mask():
    q, k = np.zeros((2, 4, 2, 1), "f4"), np.zeros((2, 16, 2, 1), "f4")
    _, kept = attention(q, k, k, dropout=0.4, seed=2**40 + 7, offset=12, return_dropout_mask=True)
    released = "dfe99e737dff297fa0b7ab026abf6f76f43dcb4152cdec5ef81534a8b7f93b8b"
    assert np.packbits(kept).tobytes().hex() == released


def test_the_programs_keep_their_flags_and_keys():
    today = surface.flags(BUILD / "rapt")
    for command, flags in RECORDED["flags"].items():
        assert set(flags) - set(today[command]) == set(), command


def test_released_command_lines_give_the_same_cases():
    """The file holds `rapt check --list --json`, whose flags use every key of the built-in set."""
    recorded = [json.loads(line) for line in (RELEASE / "cases.jsonl").read_text().splitlines()]
    for old in recorded:
        listed = rapt("check", "--list", "--json", "--name", old["name"], *old["flags"].split())
        (new,) = (row for row in map(json.loads, listed.splitlines()) if row["pass"] == old["pass"])
        assert {key: new[key] for key in old} == old | {"group": ""}


def test_the_library_reads_the_same_variables():
    library = (BUILD / "librapt.so").read_bytes()
    assert [name for name in VARIABLES.split() if f"RAPT_{name}\0".encode() not in library] == []
