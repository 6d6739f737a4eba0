"""The set `modern` of `python -m rapt.bench`, at small sizes."""

import dataclasses
import functools
import importlib
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import rapt
from rapt.bench import _implementations, _modern, _steps
from rapt.bench.__main__ import main
from rapt.bench._cases import Case, read_cases
from rapt.bench._inputs import make_inputs, visibility
from rapt.bench._measure import measure, measure_step
from rapt.bench._modern import Step, both_passes, read_modern
from rapt.bench._recorded import Recorded
from rapt.bench._results import Row
from rapt.bench._timing import Method

CPU = torch.device("cpu")
ONCE = Method(rounds=1, burst=1e-6)
ROWS = read_modern([])


def shrunk(step):
    queries = tuple(min(n, 32) for n in step.queries[:3])
    keys = tuple(128 if step.pool else 128 + n % 37 for n in step.keys[:3])
    sizes = {"heads_q": 2 * min(step.heads_kv, 2), "heads_kv": min(step.heads_kv, 2)}
    sizes |= {"shared": min(step.shared, 96), "pool": min(step.pool, 300)}
    return dataclasses.replace(step, queries=queries, keys=keys, window=step.window and 20, **sizes)


STEPS = {row.name: shrunk(row) for row in ROWS if isinstance(row, Step)}
PATTERNS = {
    "softcap": both_passes("", "", (2, 96, 4, 2, 32), {"causal": True, "pattern": "softcap"}),
    "alibi": both_passes("", "", (2, 96, 4, 2, 32), {"causal": True, "pattern": "alibi"}),
    "window": both_passes("", "", (2, 96, 4, 2, 32), {"causal": True, "window": 9}),
    "table": both_passes("", "", (2, 96, 4, 2, 32), {"bias": True, "pattern": "table"}),
    "prefix": both_passes("", "", (2, 400, 2, 1, 32), {"lens": (230, 170), "pattern": "prefix"}),
    "neighbours": both_passes("", "", (1, 384, 2, 2, 32), {"pattern": "neighbours"}),
    "blocks": both_passes("", "", (1, 512, 2, 2, 32), {"pattern": "blocks-64"}),
}


def test_the_small_cases_cover_every_pattern():
    small = {cases[0].pattern for cases in PATTERNS.values()} | {"blocks-128"}
    assert {row.pattern for row in ROWS if isinstance(row, Case)} == small


@pytest.mark.parametrize("name", STEPS)
def test_each_way_of_calling_rapt_is_right_and_timed(device, name):
    step, ways = STEPS[name], _steps.installed(CPU)
    row = measure_step(step, ways, ONCE, torch.device(device))
    applies = {"rapt": True, "rapt-fp8": step.fp8, "rapt-cascade": step.shared}
    assert list(row.rates) == [way for way in ways if applies[way]], (row.wrong, row.refused)
    assert row.kernels


@pytest.mark.parametrize(
    ("name", "change"),
    [("draft-tree-32", {"tree": False}), ("decode-window-128", {"window": None})],
)
def test_a_step_that_ignores_its_mask_is_not_timed(name, change):
    def careless(step, x):
        return _steps.installed(CPU)["rapt"](dataclasses.replace(step, **change), x)

    assert list(measure_step(STEPS[name], {"careless": careless}, ONCE, CPU).wrong) == ["careless"]


@pytest.mark.parametrize("name", STEPS)
def test_a_steps_work_is_what_it_sees(name):
    step = STEPS[name]
    seen = [_steps.visible(step, n, CPU) for n in range(len(step.keys))]
    pairs = sum(int(x.sum()) for x in seen)
    assert step.flops == 2 * pairs * step.heads_q * (step.dim_qk + step.dim_v)
    if step.decoding:
        x = _steps.Batch(step, CPU)
        slots = (x.table[:, :, None] * step.page + torch.arange(step.page)).flatten(1)
        read = torch.cat(
            [row[: own.shape[1]][own[0]] for row, own in zip(slots, seen, strict=True)]
        )
        each = x.k[0, 0].nbytes + (0 if step.is_latent else x.v[0, 0].nbytes)
        assert step.cache_bytes == len(read.unique()) * each


class FlashInferWrapper:
    """FlashInfer's three wrappers as its manual gives their arguments, computed by Rapt."""

    def __init__(self, *arguments, **keywords):
        self.levels = arguments[0] if isinstance(arguments[0], int) else 0

    def plan(self, *given, custom_mask=None, causal=False, window_left, q_data_type, kv_data_type):
        *tables, _, _, _, self.page = given
        if len(tables) == 3:
            tables.insert(0, torch.arange(len(tables[2]) + 1))
        self.tables = list(zip(*tables, strict=True)) if self.levels else [tables]
        self.mask, self.causal, self.left = custom_mask, causal, window_left

    def run(self, q, cache):
        parts = []
        for level, (offsets, ends, pages, last) in enumerate(self.tables, 1):
            results, used = [], 0
            for n, tokens in enumerate((ends.diff() - 1) * self.page + last):
                own = q[offsets[n] : offsets[n + 1]]
                k, v = (x.bfloat16()[pages[ends[n] : ends[n + 1]]].flatten(0, 1) for x in cache)
                options = {"causal": self.causal and level == len(self.tables)}
                options["window"] = (None if self.left < 0 else self.left, None)
                if self.mask is not None:
                    options["mask"] = self.mask[used:][: len(own) * tokens].view(len(own), tokens)
                    used += len(own) * int(tokens)
                results.append(
                    rapt.attention(own, k[:tokens], v[:tokens], return_lse=True, **options)
                )
            parts.append([torch.cat(x) for x in zip(*results, strict=True)])
        return rapt.merge(*zip(*parts, strict=True))[0]


def dense_mla(q, k, table, lengths, dim_v, schedule, causal):
    return (
        rapt.attention(q, k, k[..., :dim_v], page_table=table, k_lengths=lengths, causal=causal),
    )


def sparse_mla(q, kv, indices, scale, dim_v):
    k = kv[indices[:, 0]]
    return (rapt.attention(q[:, None], k, k[..., :dim_v], scale=scale)[:, 0],)


@pytest.mark.parametrize("name", STEPS)
def test_calls_of_the_peers_mean_the_step(name):
    """Rapt's facades and two small models stand in for the packages."""
    wrappers = (
        "BatchDecodeWithPagedKVCache",
        "BatchPrefillWithPagedKVCache",
        "MultiLevelCascadeAttention",
    )
    flashinfer = SimpleNamespace(**{f"{kind}Wrapper": FlashInferWrapper for kind in wrappers})
    mla = SimpleNamespace(flash_mla_with_kvcache=dense_mla, flash_mla_sparse_fwd=sparse_mla)
    mla.get_mla_metadata = lambda: (None, None)
    peers = {
        f"fa{n}": functools.partial(
            _steps.flash_attention, n, importlib.import_module(f"rapt.compat.fa{n}")
        )
        for n in (3, 4)
    }
    peers["flashinfer"] = functools.partial(_steps.flashinfer, flashinfer)
    peers["flashmla"] = functools.partial(_steps.flash_mla, mla)
    step = STEPS[name]
    row = measure_step(step, peers, ONCE, CPU)
    wanted = [
        *([] if step.tree else ["fa3", "fa4"]),
        "flashmla" if step.is_latent else "flashinfer",
    ]
    assert list(row.rates) == wanted, (row.wrong, row.refused)


def uncompiled_flex(case, x):
    options = _implementations.flex_options(case, x)
    return lambda: flex_attention(
        *(t.transpose(1, 2) for t in (x.q, x.k, x.v)), **options
    ).transpose(1, 2)


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns_are_right_and_timed(device, name):
    for case in PATTERNS[name]:
        ways = {"rapt": _implementations.installed(CPU)["rapt"]}
        ways |= {"rapt-flex": _implementations.rapt_flex} if case.pattern else {}
        row = measure(case, ways, ONCE, torch.device(device))
        assert list(row.rates) == list(ways), (row.wrong, row.refused)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_patterns_work_is_what_it_sees_and_flex_sees_the_same(name):
    case = dataclasses.replace(PATTERNS[name][0], trains=False)
    x, tokens = make_inputs(case, CPU, torch.randn), torch.arange(case.len_q)
    seen = visibility(case, CPU)(tokens[:, None], tokens)
    seen = seen & x.pattern.sees(1, tokens[:, None], tokens) if x.pattern.sees else seen
    assert case.flops == 4 * len(x.q) * int(seen.sum()) * case.heads_q * case.dim_qk
    if name == "blocks":  # uncompiled, FlexAttention would not read the lists of blocks
        blocks = _implementations.flex_options(case, x)["block_mask"].to_dense()[0]
        assert torch.equal(blocks.bool(), x.pattern.options()["block_mask"])
    else:
        row = measure(case, {"flex": uncompiled_flex}, ONCE, CPU)
        assert list(row.rates) == ["flex"], (row.wrong, row.refused)


def test_every_row_has_its_record_in_its_own_unit():
    recorded = Recorded("NVIDIA H100 80GB HBM3", "modern")
    for case in ROWS:
        rates = recorded.rates(case)
        assert rates or (case.name, case.pass_name) == ("blocks-64", "bwd")
        assert (
            all((rate < 3) == case.decoding for rate in rates.values()) or case.name == "frames-16"
        )
    (ragged,) = read_modern(["--only", "decode-ragged", "--kernels", "family=portable"])
    estimates = recorded.estimates(ragged, Row("", "", "", ""), {"copy": 1.51})
    assert estimates == pytest.approx({"fa3": 2.87 / 2, "flashinfer": 2.88 / 2})


def test_the_score_is_rapts_best_way_over_the_best_peer():
    row = Row("", "", "", "", {"rapt": 1.0, "rapt-fp8": 6.0, "fa3": 3.0})
    assert row.best_peer(estimated=False) == ("fa3", 2.0)


def test_the_command_line(monkeypatch, capsys):
    monkeypatch.setattr(_modern, "_steps", lambda: list(STEPS.values()))
    monkeypatch.setattr(
        _modern, "_cases", lambda: both_passes("tiny", "small", (2, 8, 2, 2, 8), {})
    )
    words = ["modern", "--device", "cpu", "--rounds", "1", "--burst", "0.01"]
    assert main([*words, "--only", "*fp8*,small:bwd"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    names = [line[:2] for line in lines if "GFLOP/s" in line]
    assert names == [["decode-fp8-cache", "fwd"], ["prefill-fp8-cache", "fwd"], ["tiny", "bwd"]]
    for bad, message in (("--only nothing", "matches no case"), ("--causal", "not --causal")):
        assert main([*words, *bad.split()]) == 2
        assert message in capsys.readouterr().err


def test_the_scorecards_decoding_has_its_lengths_on_the_device():
    (case,) = read_cases(["--batch", "2", "--len-q", "1", "--len-k", "64", "--passes", "fwd"])
    _, options = _implementations._rapt_arguments(case, make_inputs(case, CPU, torch.randn))
    assert options["k_lengths"].tolist() == [64, 64]
