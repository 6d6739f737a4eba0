"""Checks seeded mixes of options against the oracle, in parallel, and reports those that fail.

python tests/python/soak.py gpu hopper portable --count 1000 --compete
python tests/python/soak.py cpu --suite serving --seed 17      # one mix, with its arguments
"""

import argparse
import collections
import contextlib
import faulthandler
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch

import guarded
import rapt
import tangents
from mixes import SUITES, Mix
from targets import TARGETS, PredictedRefusal, compare

# What each family takes, with its usual suite first. The default choice takes them all.
FEATURES = ("one-function", "lists", "latent", "blocks")
EVERY_FEATURE = ("training", "serving", "tangents")
EVERY_FEATURE += tuple(f"{use}-{name}" for name in FEATURES for use in ("training", "serving"))
FAMILY_SUITES = {
    None: (*EVERY_FEATURE, "aligned", "brief", "pieces"),
    "portable": EVERY_FEATURE,
    "blackwell": ("blackwell", "blackwell-serving"),
    "brief": ("brief",),
    "hopper": ("aligned",),
    "decode": ("aligned",),
}
HANG_SECONDS = 300
ROUND = 500


def make(target, suite, seed, longest=None):
    suite = suite or FAMILY_SUITES[target.family][0]
    usual = 400 if target.device == "cuda" else 140
    return Mix(SUITES[suite], seed, longest or usual)


def check(target, mix, seed):
    """Raises if the mix's results are wrong. Returns the names of the kernels that ran."""
    if mix.tangents:
        return tangents.check_call(target, mix.call, seed)
    if target.name == "cpu":  # each instruction set takes its turn
        families = rapt.devices()[0].families
        kernels = f"family={families[seed // 23 % len(families)]},workers={1 + seed % 3}"
        results = mix.call.run(target.device, kernels, kernels)
    else:
        results = target.results(mix.call)
    compare(target.reference(mix.call), results)
    return results["kernels"]


@contextlib.contextmanager
def competing_stream():
    """Keeps a second stream busy with matrix products of changing sizes."""
    done = threading.Event()

    def compete():
        x = torch.ones(2048, 2048, device="cuda", dtype=torch.bfloat16)
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.wait(0.001):
                for rows in (128, 2048, 512, 1024):
                    x[:rows] @ x
                torch.cuda.current_stream().synchronize()

    thread = threading.Thread(target=compete)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def work(name, suite, seeds, arguments, deadline):
    """Prints each failure at once, since a hang or a time limit may end the run."""
    target, counts, ran = TARGETS[name], collections.Counter(), set()
    if time.time() > deadline:
        return name, {"not reached": len(seeds)}, ran
    torch.set_num_threads(1)
    with target.active(), competing_stream() if arguments.compete else contextlib.nullcontext():
        for seed in seeds:
            if time.time() > deadline:
                counts["not reached"] += 1
                continue
            mix = make(target, suite, seed, arguments.longest)
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            try:
                ran.update(check(target, mix, seed))
                counts["right"] += 1
            except PredictedRefusal as refusal:
                counts[f"refused: {refusal}"] += 1
            except Exception as error:
                counts["WRONG"] += 1
                if counts["WRONG"] <= arguments.show:
                    replay = f"{name} --suite {suite} --seed {seed}"
                    print(f"{replay}: {mix}\n    {str(error)[:600]}", flush=True)
                if not isinstance(error, AssertionError | ValueError | rapt.UnsupportedError):
                    counts["not reached"] += len(seeds) - seeds.index(seed) - 1
                    break
    faulthandler.cancel_dump_traceback_later()
    return name, counts, ran


def tasks(arguments):
    """A task's seeds share kernels, so few are compiled twice. The suites advance together."""
    runs = [
        (name, suite, len(SUITES[suite].configurations))
        for name in arguments.targets
        for suite in ([arguments.suite] if arguments.suite else FAMILY_SUITES[TARGETS[name].family])
    ]
    for first in range(0, arguments.count, ROUND):
        seeds = range(arguments.first, arguments.first + arguments.count)[first : first + ROUND]
        for start in range(len(seeds)):
            yield from ((*run, seeds[start::step]) for *run, step in runs if start < step)


def add_up(results, targets):
    """Reports its progress, so that a run that is cut short still tells how far it came."""
    totals = {name: (collections.Counter(), set()) for name in targets}
    for name, counts, ran in results:
        total, kernels = totals[name]
        rounds = total["right"] // ROUND
        total.update(counts)
        kernels.update(ran)
        if total["right"] // ROUND > rounds:
            print(f"{name}: {total['right']} right so far", file=sys.stderr, flush=True)
    return totals


def show(target, arguments):
    mix = make(target, arguments.suite, arguments.seed, arguments.longest)
    print(mix, mix.call.layouts, list(mix.call.gradients), sep="\n")
    for name, x in (mix.call.inputs | mix.call.options).items():
        large = torch.is_tensor(x) and x.numel() > 8
        print(f"  {name} =", f"{x.dtype} {list(x.shape)} strides {x.stride()}" if large else x)
    with target.active():
        print("right:", *check(target, mix, arguments.seed))


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--suite", choices=SUITES, help="by default, all that suit each target")
    parser.add_argument("--count", type=int, default=500, help="mixes of each suite")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="run only this mix, and print its arguments")
    parser.add_argument("--longest", type=int, help="the most tokens in a sequence")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    parser.add_argument("--seconds", type=float, default=1e9, help="start no mix after this")
    parser.add_argument("--show", type=int, default=2, help="failures to print per task")
    parser.add_argument("--compete", action="store_true", help="keep a second GPU stream busy")
    parser.add_argument("--no-guards", action="store_true", help="for compute-sanitizer")
    return parser.parse_args(argv)


def main(argv=None):
    arguments = parse(argv)
    if arguments.no_guards:
        guarded.guard_bytes = 0
    if arguments.seed is not None:
        return show(TARGETS[arguments.targets[0]], arguments)
    deadline = time.time() + arguments.seconds
    jobs = [(*task, arguments, deadline) for task in tasks(arguments)]
    if arguments.jobs == 1:
        totals = add_up((work(*job) for job in jobs), arguments.targets)
    else:
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
            ended = as_completed([pool.submit(work, *job) for job in jobs])
            totals = add_up((task.result() for task in ended), arguments.targets)
    for name, (counts, ran) in totals.items():
        print(f"{name}: {len(ran)} kernels;", "; ".join(f"{n} {x}" for x, n in counts.items() if n))
    return int(any(counts["right"] < counts.total() for counts, _ in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
