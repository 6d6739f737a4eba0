"""Times rapt.jax beside JAX's cuDNN attention on the core rows: python bench/jax_attention.py

Each contender is one jitted call of the function, or of its pullback. They take turns in bursts of
about 20 ms with a pause between, and each figure is the median over the rounds. Backward includes
whatever XLA does around the kernel. A row that cuDNN refuses is left out of the means.
"""

import argparse
import csv
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import rapt.jax

BURST, PAUSE = 0.02, 0.02  # seconds
ELEMENTS = 16384 * 2048  # of q, in every core row
CONTENDERS = {
    "cudnn": partial(jax.nn.dot_product_attention, implementation="cudnn"),
    "rapt": rapt.jax.dot_product_attention,
}
Work = Callable[[], Any]


def burst(work: Work, calls: int) -> float:
    time.sleep(PAUSE)
    start = time.perf_counter()
    for _ in range(calls):
        last = work()
    jax.block_until_ready(last)
    return (time.perf_counter() - start) / calls


def passes_of(attend: Callable[..., Any], arrays: list[Any]) -> dict[str, Work]:
    forward = jax.jit(attend)
    out, pull_back = jax.vjp(forward, *arrays)
    backward = jax.jit(lambda function, d_out: function(d_out))
    works = {"fwd": partial(forward, *arrays), "bwd": partial(backward, pull_back, out)}
    jax.block_until_ready([work() for work in works.values()])
    return works


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    arguments = parser.parse_args()
    with Path(__file__).with_name("scorecard.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["group"] == "core"]
    print(jax.devices()[0].device_kind, "jax", jax.__version__)
    print(f"{'milliseconds':22}{'cuDNN':>9}{'Rapt':>9}{'ratio':>9}")
    ratios = defaultdict(list)
    noise = jax.random.normal(jax.random.key(0), (3, ELEMENTS), jnp.bfloat16)
    for row in (row for row in rows if arguments.only in row["name"]):
        shape = tuple(int(row[name]) for name in ("batch", "len_q", "heads_q", "dim_qk"))
        arrays = [x.reshape(shape) for x in noise]
        causal = row["mask"] == "causal"
        try:
            works = [passes_of(partial(f, is_causal=causal), arrays) for f in CONTENDERS.values()]
        except (NotImplementedError, ValueError, jax.errors.JaxRuntimeError) as error:
            print(f"{row['name']:22}refused: {str(error).splitlines()[0]}")
            continue
        for name in ("fwd", "bwd"):
            calls = max(round(BURST / burst(works[0][name], 2)), 2)
            rounds = [[burst(x[name], calls) for x in works] for _ in range(arguments.rounds)]
            theirs, ours = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
            ratios[name].append(theirs / ours)
            print(
                f"{row['name']:18}{name:4}{theirs:9.3f}{ours:9.3f}{theirs / ours:9.2f}", flush=True
            )
    for name, values in {**ratios, "all": ratios["fwd"] + ratios["bwd"]}.items():
        mean = statistics.geometric_mean(values)
        print(f"{name}: geometric mean {mean:.3f}, least {min(values):.2f}")


if __name__ == "__main__":
    main()
