"""Fails unless an emulator's log shows that every kernel source has run to its end."""

import sys
from collections import Counter
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "src"


def main(log):
    runs = [line.split() for line in log.read_text().splitlines()]
    sources = {path.relative_to(SOURCES).as_posix() for path in SOURCES.rglob("*.cu")}
    for arch, count in sorted(Counter(arch for arch, _ in runs).items()):
        ran = {source for own, source in runs if own == arch} & sources
        print(f"{arch}: {count} kernels were loaded and run, from {len(ran)} sources")
    missed = sources - {source for _, source in runs}
    return f"The emulator never ran {', '.join(sorted(missed))}" if missed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
