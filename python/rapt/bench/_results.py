"""A run's results, their scores, and their file of JSON lines."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from ._cases import BenchError

VERSION = 1


def is_rapt(name: str) -> bool:
    """Some rows also call Rapt in other ways, such as `rapt-fp8`."""
    return name.partition("-")[0] == "rapt"


@dataclass
class Row:
    """One pass of one case. The dictionaries are keyed by implementation."""

    name: str
    group: str
    pass_name: str
    unit: str
    rates: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    estimates: dict[str, float] = field(default_factory=dict)  # recorded elsewhere, and scaled
    workspace: dict[str, int] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    wrong: dict[str, str] = field(default_factory=dict)
    kernels: list[str] = field(default_factory=list)

    def best_peer(self, *, estimated: bool) -> tuple[str, float] | None:
        """The fastest peer, and Rapt's best rate over its rate."""
        rates = (self.estimates if estimated else {}) | self.rates
        own = [rates.pop(name) for name in list(rates) if is_rapt(name)]
        if not own or not rates:
            return None
        name = max(rates, key=rates.__getitem__)
        return name, max(own) / rates[name]


@dataclass
class Run:
    """What the rows have in common."""

    device: str
    software: str
    method: str
    timed: list[str]
    estimated: list[str]
    yardsticks: dict[str, float]


def as_json(record: Run | Row) -> str:
    fields = dataclasses.asdict(record)
    named = {"pass" if name == "pass_name" else name: value for name, value in fields.items()}
    return json.dumps({"version": VERSION, **named})


def load(path: Path) -> tuple[Run, list[Row]]:
    records: list[Run | Row] = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            if fields.pop("version") != VERSION:
                raise BenchError(f"{path}, line {number}: this Rapt reads only version {VERSION}")
            records.append(
                Row(pass_name=fields.pop("pass"), **fields) if records else Run(**fields)
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BenchError(f"{path}, line {number}: not a line of --json ({error})") from None
    rows = [record for record in records if isinstance(record, Row)]
    if not rows or not isinstance(records[0], Run):
        raise BenchError(f"{path} holds no results")
    return records[0], rows
