"""Prints how each step of `make test` went and the count of tests, and fails if a step did."""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def outcomes(report):
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            yield "failed"
        else:
            yield "skipped" if "skipped" in tags else "passed"


def tally(counts):
    return ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped"))


def main(folder):
    total, failed = Counter(), []
    print()
    for line in (folder / "steps").read_text().splitlines():
        step, status, seconds = line.split()
        counts = Counter(outcomes(folder / f"{step}.xml"))
        total += counts
        verdict, note = "ok", tally(counts) if counts else ""
        for extent in ("partial", "skipped"):
            if (excuse := folder / f"{step}.{extent}").exists():
                reason = excuse.read_text().partition(": ")[2].strip()
                verdict, note = extent, f"{note}; {reason}" if note else reason
        if status != "0":
            verdict = "FAILED"
            failed.append(step)
        print(f"{step:14} {verdict:8}{seconds:>4} s  {note}")
    print(f"{total.total()} tests: {tally(total)}")
    return f"Failed steps: {' '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
