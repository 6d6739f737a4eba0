"""Cases, read by the `rapt` program so that files and flags mean the same here as there."""

from __future__ import annotations

import json
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
_CHECKOUT = _HERE.parents[2]
FOLDER = _HERE / "cases" if (_HERE / "cases").is_dir() else _CHECKOUT / "bench"
SETS = ("scorecard", "models", "cpu")

_SIZES = ("batch", "heads_q", "heads_kv", "len_q", "len_k", "dim_qk", "dim_v")


class BenchError(Exception):
    """Something that the user can put right."""


@dataclass(frozen=True)
class Case:
    """One pass of one problem."""

    name: str
    group: str
    dtype: str
    batch: int
    heads_q: int
    heads_kv: int
    len_q: int
    len_k: int
    dim_qk: int
    dim_v: int
    backward: bool = False
    trains: bool = False  # forward keeps what backward needs
    decoding: bool = False
    flops: float = 0.0
    cache_bytes: float = 0.0
    kernels: str | None = None
    causal: bool = False
    window: int | None = None
    lens: tuple[int, ...] = ()
    dropout: float = 0.0
    bias: bool = False
    deterministic: bool = False
    page: int = 0
    pattern: str = ""  # a mask or a change of scores, as _patterns.py names them

    @property
    def pass_name(self) -> str:
        return "bwd" if self.backward else "fwd"


def _program() -> str:
    places = [_HERE.parent / "bin", _CHECKOUT / "build"]
    for place in (*places, None):
        if found := shutil.which("rapt", path=place):
            return found
    raise BenchError("the rapt program, which reads the cases, is not built or not on PATH")


def _keys(flags: str) -> dict[str, str]:
    keys: dict[str, str] = {}
    name = ""
    for word in shlex.split(flags):
        if word.startswith("--"):
            name = word[2:].replace("-", "_")
        keys[name] = word
    return keys


def _lengths(text: str, batch: int) -> tuple[int, ...]:
    runs = [item.partition("x") for item in text.split("/") if item]
    lengths = tuple(int(value) for value, _, count in runs for _ in range(int(count or 1)))
    return lengths * batch if len(lengths) == 1 else lengths


def _case(line: str) -> Case:
    listed = json.loads(line)
    keys = _keys(listed["flags"])
    sizes: dict[str, Any] = {name: int(keys.pop(name, 0)) for name in _SIZES}
    lens = _lengths(keys.pop("lens_q", ""), sizes["batch"])
    lens_k = _lengths(keys.pop("lens_k", ""), sizes["batch"])
    mask, bias = keys.pop("mask"), keys.pop("bias", "")
    case = Case(
        name=listed["name"],
        group=listed["group"],
        backward=listed["pass"] == "bwd",
        trains="bwd" in keys.pop("passes"),
        decoding=listed["decoding"],
        flops=listed["flops"],
        cache_bytes=listed["cache_bytes"],
        kernels=keys.pop("kernels", None),
        dtype=keys.pop("dtype"),
        causal=mask == "causal",
        window=int(keys.pop("window")) if "window" in keys else None,
        lens=lens,
        dropout=float(keys.pop("dropout", 0)),
        bias=bool(bias),
        deterministic=bool(keys.pop("deterministic", False)),
        page=int(keys.pop("page", 0)),
        **sizes,
    )
    whole = not lens or sum(lens) == case.len_q == case.len_k
    limits = {
        f"mask={mask}": mask in ("none", "causal"),
        f"bias={bias}": bias in ("", "1xHxQxK"),
        "lens that differ between q and k, or leave tokens over": lens == lens_k and whole,
        "a page size that does not divide len_k": not case.page or case.len_k % case.page == 0,
        "a problem with nothing to do": case.flops > 0,
    }
    if beyond := [*keys, *(text for text, met in limits.items() if not met)]:
        raise BenchError(f"{case.name}: no peer is set up for {beyond[0]}; `rapt bench` takes it")
    return case


def read_cases(arguments: list[str]) -> list[Case]:
    """`arguments` are files, names from SETS, and flags of `rapt bench`."""
    words = [
        str(FOLDER / f"{word}.tsv") if word in SETS and before != "--only" else word
        for before, word in zip(["", *arguments], arguments, strict=False)
    ]
    command = [_program(), "bench", "--list", "--json", *words]
    listing = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if listing.returncode:
        raise BenchError(listing.stderr.strip().removeprefix("rapt bench: "))
    return [_case(line) for line in listing.stdout.split("\n") if line]
