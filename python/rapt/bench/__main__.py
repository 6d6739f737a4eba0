"""The command line of `python -m rapt.bench`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ._cases import SETS, BenchError, Case, read_cases
from ._modern import NAME, Step, read_modern
from ._results import Row, Run, as_json, is_rapt, load
from ._table import Table

_DESCRIPTION = """Checks, then times, Rapt and every installed peer side by side.

Cases are files, or the sets scorecard (a GPU's default), modern, models and cpu (the CPU's
default). Other flags are those of `rapt bench`: --only 'core,llama-8k:bwd', --kernels SETTINGS, and
keys such as --batch 4 --len 4k --causal, which alone make one case."""


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _count(text: str) -> int:
    return int(_positive(str(int(text))))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m rapt.bench",
        usage="%(prog)s [CASES ...] [options]",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--device", help="cpu, cuda or cuda:N (default: the first GPU, or the CPU)")
    add("--peers", metavar="NAMES", help="time only these, as in cudnn,fa2")
    add("--threads", type=_count, metavar="N", help="on the CPU (default: PyTorch's)")
    add("--rounds", type=_count, metavar="N", help="bursts to take the median of (default 7)")
    add("--burst", type=_positive, metavar="MS", help="the length of a burst (default 10)")
    add("--pause", type=_positive, metavar="MS", help="a GPU's spin before a burst (default 25)")
    preset = parser.add_mutually_exclusive_group().add_argument
    preset("--quick", action="store_true", help="defaults of 3 rounds, 4 ms and 8 ms")
    preset("--sustained", action="store_true", help="3 rounds of 1000 ms with no pause")
    add("--details", action="store_true", help="show kernels, workspaces and peers' refusals")
    add("--markdown", action="store_true", help="print the table as Markdown")
    add("--json", type=Path, metavar="FILE", help="also write the results as JSON lines")
    add("--chart", type=Path, metavar="FILE", help="also draw them, as PNG, SVG or PDF")
    add("--load", type=Path, metavar="FILE", help="show the results in a --json file; run nothing")
    return parser


def _case_arguments(words: list[str], default_set: str) -> list[str]:
    """Adds the default set, unless the words name cases or make one."""
    rest = iter(words)
    for word in rest:
        if word in ("--only", "--kernels"):
            next(rest, None)
        elif not word.startswith(("--only=", "--kernels=")):
            return words
    return [default_set, *words]


def _start(options: argparse.Namespace, words: list[str]) -> tuple[Run, list[str], Iterator[Row]]:
    if importlib.util.find_spec("torch") is None:
        raise BenchError("the peers need PyTorch: pip install 'rapt-attention[bench]'")
    import torch

    import rapt

    from . import _implementations, _measure, _recorded, _steps, _timing

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = {None: [*gpus, "cpu"][0], "cuda": "cuda:0"}.get(options.device, options.device)
    if name not in ("cpu", *gpus):
        raise BenchError(
            f"--device is {options.device}, but PyTorch has: {', '.join(['cpu', *gpus])}"
        )
    device, on_gpu = torch.device(name), name != "cpu"
    is_modern = any(
        word == NAME and before not in ("--only", "--name", "--group")
        for before, word in zip(["", *words], words, strict=False)
    )
    cases: Sequence[Case | Step] = (
        read_modern(words)
        if is_modern
        else read_cases(_case_arguments(words, SETS[0] if on_gpu else "cpu"))
    )
    plain = [case for case in cases if isinstance(case, Case)]
    for_cases = _implementations.installed(device) if plain else {}
    for_steps = _steps.installed(device) if len(plain) < len(cases) else {}
    timed = list(for_steps | for_cases)
    if options.peers is not None:
        wanted = list(filter(None, options.peers.split(",")))
        if unknown := set(wanted) - set(timed):
            raise BenchError(f"--peers has {min(unknown)}; installed: {', '.join(timed)}")
        timed = list(dict.fromkeys([*filter(is_rapt, timed), *wanted]))
        for_cases = {name: for_cases[name] for name in timed if name in for_cases}
        for_steps = {name: for_steps[name] for name in timed if name in for_steps}

    method = _timing.Method() if on_gpu else _timing.Method(burst=0.1)
    if options.quick or options.sustained:
        method = _timing.Method(3, 0.004, 0.008) if options.quick else _timing.Method(3, 1.0, 0.0)
    method = dataclasses.replace(
        method,
        rounds=options.rounds or method.rounds,
        burst=options.burst / 1e3 if options.burst else method.burst,
        pause=options.pause / 1e3 if options.pause else method.pause,
    )
    software = f"Rapt {rapt.__version__}, PyTorch {torch.__version__}"
    if options.threads:
        torch.set_num_threads(options.threads)
    if on_gpu:
        torch.cuda.set_device(device)
        card = torch.cuda.get_device_name()
        software += f", cuDNN {torch.backends.cudnn.version()}"
        print(f"Planning {len(cases)} rows on {card}", file=sys.stderr, flush=True)
        _measure.compile_ahead(plain, device)
    else:
        card = f"{rapt.devices()[0].name}, {torch.get_num_threads()} threads"
    # The records are of bursts, which say little about a run that power limits.
    recorded = _recorded.Recorded("" if options.sustained else card, NAME if is_modern else SETS[0])
    peers = dict.fromkeys(peer for case in cases for peer in recorded.rates(case))
    run = Run(
        device=card,
        software=software,
        method=f"median of {method.rounds} bursts of {method.burst * 1e3:g} ms",
        timed=timed,
        estimated=[peer for peer in peers if peer not in timed],
        yardsticks=_timing.yardsticks(method, device) if on_gpu else {},
    )

    def rows() -> Iterator[Row]:
        for case in cases:
            if isinstance(case, Step):
                row = _measure.measure_step(case, for_steps, method, device)
            else:
                row = _measure.measure(case, for_cases, method, device)
            estimates = recorded.estimates(case, row, run.yardsticks)
            row.estimates = {peer: estimates[peer] for peer in run.estimated if peer in estimates}
            yield row

    return run, [case.name for case in cases], rows()


def _check_destinations(options: argparse.Namespace, words: list[str]) -> None:
    """Fails now, not after a long run."""
    for path in filter(None, (options.json, options.chart)):
        if not path.parent.is_dir() or path.is_dir():
            raise BenchError(f"{path} cannot be written: it must be a file in a folder that exists")
        if path.resolve() in [
            Path(word).resolve() for word in filter(None, [*words, options.load])
        ]:
            raise BenchError(f"{path} is an input, and would be overwritten")
    if options.chart and options.chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BenchError(f"--chart is {options.chart}, but must end in .png, .svg or .pdf")
    if options.chart and importlib.util.find_spec("matplotlib") is None:
        raise BenchError("--chart needs matplotlib: pip install matplotlib")
    measuring = ("device", "peers", "threads", "rounds", "burst", "pause", "quick", "sustained")
    given = [*words, *(f"--{name}" for name in measuring if getattr(options, name))]
    if options.load and given:
        raise BenchError(f"--load runs nothing, so it does not take {given[0]}")


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)


def _bench(options: argparse.Namespace, words: list[str]) -> int:
    _check_destinations(options, words)
    source: Iterable[Row]
    if options.load:
        run, source = load(options.load)
        names = [row.name for row in source]
    else:
        run, names, source = _start(options, words)
    table = Table(run, names, markdown=options.markdown, details=options.details)
    rows = []
    with options.json.open("w") if options.json else contextlib.nullcontext() as saved:
        _show(table.head())
        for row in source:
            rows.append(row)
            _show(table.row(row))
            for record in (run, row)[len(rows) > 1 :] if saved else ():
                print(as_json(record), file=saved, flush=True)
    _show(table.foot(rows))
    if options.chart:
        from ._chart import draw

        draw(run, rows, options.chart)
    return 0 if all("rapt" in row.rates for row in rows) else 1


def main(arguments: Sequence[str] | None = None) -> int:
    options, words = _parser().parse_known_args(arguments)
    try:
        return _bench(options, words)
    except (BenchError, OSError) as error:
        print(f"rapt.bench: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
