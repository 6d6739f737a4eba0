"""Estimates for peers that a run does not time, from rates recorded on the same kind of card."""

from __future__ import annotations

import csv
import dataclasses

from ._cases import FOLDER, Case, read_cases
from ._modern import NAME, Step, read_modern
from ._results import Row

# By card and set. These are the SXM cards; the PCIe and NVL ones have other names.
_FILES = {
    "NVIDIA H100 80GB HBM3": {"scorecard": "peers-h100.tsv", NAME: "peers-modern-h100.tsv"},
    "NVIDIA H200": {"scorecard": "peers-h200.tsv"},
}
_NOT_PEERS = ("name", "group", "pass", "unit")


class Recorded:
    """Empty for a card with no record."""

    def __init__(self, card: str, cases: str = "scorecard") -> None:
        self._rates: dict[Case | Step, dict[str, float]] = {}
        # Few of the modern rows have cuDNN, and there it is far from the best.
        self._by_cudnn = cases != NAME
        file = _FILES.get(card, {}).get(cases)
        if file is None:
            return
        _, yardsticks, *table = (FOLDER / file).read_text().splitlines()
        pairs = (item.split("=") for item in yardsticks.split()[1:])
        self._yardsticks = {name: float(rate) for name, rate in pairs}
        listed = read_modern([]) if cases == NAME else read_cases([cases])
        named = {(case.name, case.pass_name): case for case in listed}
        for line in csv.DictReader(table, delimiter="\t"):
            self._rates[named[line["name"], line["pass"]]] = {
                peer: float(rate)
                for peer, rate in line.items()
                if peer not in _NOT_PEERS and rate != "-"
            }

    def rates(self, case: Case | Step) -> dict[str, float]:
        """Empty unless the case is exactly one of the set's."""
        return self._rates.get(dataclasses.replace(case, kernels=None), {})

    def estimates(
        self, case: Case | Step, row: Row, yardsticks: dict[str, float]
    ) -> dict[str, float]:
        """Scales by this run's cuDNN over the recorded one or, failing that, by a yardstick."""
        rates = self.rates(case)
        if not rates:
            return {}
        if self._by_cudnn and "cudnn" in rates and "cudnn" in row.rates:
            scale = row.rates["cudnn"] / rates["cudnn"]
        else:
            yardstick = "copy" if case.decoding else "matmul"
            scale = yardsticks[yardstick] / self._yardsticks[yardstick]
        return {peer: rate * scale for peer, rate in rates.items() if peer not in row.rates}
