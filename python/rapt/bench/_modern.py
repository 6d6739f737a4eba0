"""The set `modern`: what serving engines and recent models call. No case file can state these."""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import random
from dataclasses import dataclass
from typing import Any

from ._cases import BenchError, Case

NAME = "modern"
PREFIX, GRID, NEIGHBOURS, BLOCKS_KEPT, SOFTCAP = 150, 128, 33, 8, 50.0


@dataclass(frozen=True)
class Step:
    """One step of an engine: each sequence's new tokens, over a cache of shuffled pages."""

    name: str
    queries: tuple[int, ...]
    keys: tuple[int, ...]  # counting the new tokens
    group: str = "serving"
    heads_q: int = 32
    heads_kv: int = 8
    dim_qk: int = 128
    dim_v: int = 128  # if it is smaller, V is the front of K
    page: int = 16
    fp8: bool = False  # the cache
    window: int | None = None  # keys to the left
    shared: int = 0  # leading keys that are the same pages in every sequence
    tree: bool = False  # the new tokens are a binary tree of drafts, in level order
    pool: int = 0  # each sequence draws its keys at random from this many, in pages of one
    decoding: bool = False  # rated by the bytes that it must read, and not by its arithmetic
    kernels: str | None = None
    pass_name = "fwd"

    @property
    def is_latent(self) -> bool:
        return self.dim_v < self.dim_qk

    def _seen(self, keys: int) -> int:
        return keys if self.window is None else min(keys, self.window + 1)

    @property
    def flops(self) -> float:
        pairs = sum(
            self._seen(keys - queries + (row.bit_length() if self.tree else row))
            for queries, keys in zip(self.queries, self.keys, strict=True)
            for row in range(1, queries + 1)
        )
        return 2.0 * pairs * self.heads_q * (self.dim_qk + self.dim_v)

    @property
    def cache_bytes(self) -> float:
        """The distinct bytes that one new token in each sequence must read."""
        tokens = sum(map(self._seen, self.keys)) - self.shared * (len(self.keys) - 1)
        width = self.dim_qk + (0 if self.is_latent else self.dim_v)
        return float(tokens * self.heads_kv * width * (1 if self.fp8 else 2))


def _drawn(count: int, least: int, most: int) -> tuple[int, ...]:
    draw = random.Random(count + least + most)
    return tuple(least + int(draw.random() * (most - least + 1)) for _ in range(count))


def _even(name: str, batch: int, queries: int, keys: int, **others: Any) -> Step:
    return Step(name, (queries,) * batch, (keys,) * batch, **others)


def _steps() -> list[Step]:
    latent: dict[str, Any] = {"group": "latent", "heads_kv": 1, "dim_qk": 576, "dim_v": 512}
    narrow: dict[str, Any] = {"heads_q": 64, "dim_qk": 64, "dim_v": 64}
    return [
        Step("decode-ragged", (1,) * 128, _drawn(128, 100, 4096), decoding=True),
        _even("decode-page-1", 64, 1, 4096, page=1, decoding=True),
        _even("decode-fp8-cache", 64, 1, 8192, fp8=True, decoding=True),
        _even("decode-one-kv-head", 8, 1, 2048, heads_q=8, heads_kv=1, decoding=True),
        _even("decode-window-128", 256, 1, 1024, window=127, decoding=True, **narrow),
        _even("decode-shared-prefix", 64, 1, 8448, shared=8192, decoding=True),
        _even("draft-tree-32", 16, 32, 4096, tree=True),
        _even("prefill-page-16", 4, 2048, 8192),
        _even("prefill-page-1", 4, 2048, 8192, page=1),
        _even("prefill-fp8-cache", 4, 2048, 8192, fp8=True),
        Step("prefill-short-turns", _drawn(32, 20, 200), _drawn(32, 1000, 8192)),
        Step("mixed-step", (1024, *(1,) * 128), (8192, *_drawn(128, 1000, 4096))),
        _even("latent-16-heads", 64, 1, 8192, heads_q=16, page=64, decoding=True, **latent),
        _even("latent-128-heads", 128, 1, 4096, heads_q=128, page=64, **latent),
        _even("latent-draft-2", 64, 2, 8192, heads_q=128, page=64, **latent),
        _even("latent-top-2048", 2048, 1, 2048, heads_q=128, page=1, pool=32768, **latent),
    ]


def _visible_pairs(case: Case) -> int:
    """For one head, over the whole batch."""
    tokens = case.len_q
    if case.pattern == "prefix":
        return sum(n * (n + 1) // 2 + min(n, PREFIX) * (min(n, PREFIX) - 1) // 2 for n in case.lens)
    if case.pattern == "neighbours":
        each = min(NEIGHBOURS, tokens // GRID) * NEIGHBOURS
    elif case.pattern.startswith("blocks"):
        each = tokens // BLOCKS_KEPT
    elif case.causal:
        widest = tokens if case.window is None else case.window + 1
        return case.batch * sum(min(row + 1, widest) for row in range(tokens))
    else:
        each = tokens
    return case.batch * tokens * each


def both_passes(
    name: str, group: str, shape: tuple[int, ...], others: dict[str, Any]
) -> list[Case]:
    """`shape` is the batch, the tokens, the heads, the KV heads and the head dim."""
    batch, tokens, heads, kv_heads, dim = shape
    plain = Case(name, group, "bf16", batch, heads, kv_heads, tokens, tokens, dim, dim, trains=True)
    case = dataclasses.replace(plain, **others)
    product = 2.0 * _visible_pairs(case) * heads * dim
    return [
        dataclasses.replace(case, flops=2 * product),
        dataclasses.replace(case, flops=5 * product, backward=True),
    ]


def _documents(tokens: int) -> tuple[int, ...]:
    lens: list[int] = []
    for length in _drawn(tokens // 200, 200, 3000):
        if tokens - sum(lens) <= 3000:
            break
        lens.append(min(length, tokens - sum(lens) - 200))
    return (*lens, tokens - sum(lens))


def _cases() -> list[Case]:
    lens = _documents(16384)
    documents = (len(lens), 16384, 32, 8, 128)
    rows: list[tuple[str, str, tuple[int, ...], dict[str, Any]]] = [
        ("window-128", "options", (2, 8192, 64, 8, 64), {"causal": True, "window": 127}),
        ("softcap", "options", (2, 8192, 32, 16, 128), {"causal": True, "pattern": "softcap"}),
        ("alibi", "options", (2, 8192, 16, 16, 128), {"causal": True, "pattern": "alibi"}),
        ("prefix-documents", "patterns", documents, {"lens": lens, "pattern": "prefix"}),
        ("blocks-128", "patterns", (1, 32768, 12, 12, 128), {"pattern": "blocks-128"}),
        ("relative-table", "patterns", (4, 2048, 16, 16, 64), {"bias": True, "pattern": "table"}),
        ("neighbours-2d", "patterns", (1, GRID**2, 24, 24, 128), {"pattern": "neighbours"}),
        ("blocks-64", "patterns", (1, 32768, 12, 12, 128), {"pattern": "blocks-64"}),
        ("triangle-d32", "small", (384, 384, 4, 4, 32), {"bias": True}),
        ("swin-49", "small", (4096, 49, 4, 4, 32), {"bias": True}),
        ("frames-16", "small", (4096, 16, 16, 16, 64), {}),
    ]
    return [case for row in rows for case in both_passes(*row)]


def _matches(case: Case | Step, pattern: str) -> bool:
    names, colon, pass_name = pattern.strip().partition(":")
    named = any(fnmatch.fnmatchcase(text, names) for text in (case.name, case.group))
    return named and (not colon or pass_name == case.pass_name)


def read_modern(words: list[str]) -> list[Case | Step]:
    """`words` are the set's name, with `--only` and `--kernels` as `rapt bench` reads them."""
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    for flag in ("--only", "--kernels"):
        parser.add_argument(flag, action="append")
    options, rest = parser.parse_known_args(words)
    if beyond := [word for word in rest if word != NAME]:
        raise BenchError(f"the set {NAME} takes only --only and --kernels, not {beyond[0]}")
    cases: list[Case | Step] = [*_steps(), *_cases()]
    patterns = ",".join(options.only or ["*"]).split(",")
    for pattern in patterns:
        if not any(_matches(case, pattern) for case in cases):
            raise BenchError(f"--only has {pattern!r}, which matches no case")
    return [
        dataclasses.replace(case, kernels=kernels or None)
        for case in cases
        if any(_matches(case, pattern) for pattern in patterns)
        for kernels in options.kernels or [None]
    ]
