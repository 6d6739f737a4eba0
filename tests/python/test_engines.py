"""The calls that the engines' back ends make, without an engine. tests/engines has those."""

import importlib
import itertools
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import oracle
import rapt
from flash_calls import int32, normal
from rapt.engines._layer import Cache, Layer, Step
from targets import EMULATING, TARGETS
from thread_groups import Threads

HEADS, KV_HEADS, DIM, PAGE, PAGES = 8, 2, 64, 16, 6
ROWS, SEQUENCES = 48, 4  # of a padded batch
FP8 = torch.float8_e4m3fn
# Each step's new tokens, by sequence: prefills, a mixed step, drafts, and decoding.
STEPS = [(40, 8), (5, 1, 37), (3, 3, 3, 3), (1, 1, 1), (1,)]


@pytest.fixture(autouse=True)
def default_choice_of_kernels():
    with TARGETS["emulated" if EMULATING else "cpu"].active():
        yield


def randoms(device, *shapes):
    return [x.detach() for x in normal(device, *shapes)]


def make_layer(name, device):
    """A layer, and its meaning in the oracle's terms."""
    sinks, slopes = randoms(device, (HEADS,))[0], torch.linspace(0.01, 0.3, HEADS, device=device)
    return {
        "plain": (Layer(0.1), {}),
        "prefix": (Layer(0.1), {}),
        "window": (Layer(0.1, reach=7, sinks=sinks), {"window": (7, 0), "sinks": sinks}),
        "alibi": (
            Layer(0.1, softcap=3.0, alibi_slopes=slopes),
            {"softcap": 3.0, "alibi_slopes": slopes},
        ),
        "invariant": (Layer(0.1, invariant=True), {}),
    }[name]


class Engine:
    """Buffers that never move, filled for each step as vLLM fills them for a graph."""

    def __init__(self, device, cache_type=torch.bfloat16):
        shape = (1 + SEQUENCES * PAGES, KV_HEADS, PAGE, 2 * DIM)
        rows = torch.full(shape, torch.nan, device=device).to(cache_type)
        scales = torch.tensor([0.5, 0.25], device=device)
        self.cache = Cache.side_by_side(rows, DIM, scales[0], scales)
        self.q, self.out = torch.zeros(2, ROWS, HEADS, DIM, dtype=torch.bfloat16, device=device)
        self.k, self.v = self.q.new_zeros(2, ROWS, KV_HEADS, DIM)
        self.table = 1 + torch.randperm(SEQUENCES * PAGES).view(SEQUENCES, PAGES)
        self.slots = torch.full((ROWS,), -1, device=device)
        offsets, lengths = int32(device, [0] * (SEQUENCES + 1)), int32(device, [0] * SEQUENCES)
        self.step = Step(offsets, lengths, self.table.to(device, torch.int32), 1, 1)
        self.totals = [0] * SEQUENCES

    def share(self, pages):
        """Every sequence finds its first pages in the prefix cache."""
        self.table[:, :pages] = self.table[0, :pages].clone()
        self.step.block_table.copy_(self.table)
        for held in (self.cache.k, self.cache.v):
            held[self.table[0, :pages]] = torch.randn_like(held[:pages])
        self.step.shared_prefix = pages * PAGE
        self.totals = [pages * PAGE] * SEQUENCES

    def schedule(self, counts):
        slots, spare = [], SEQUENCES - len(counts)
        for i, count in enumerate(counts):
            places = torch.arange(self.totals[i], self.totals[i] + count)
            slots += (self.table[i, places // PAGE] * PAGE + places % PAGE).tolist()
            self.totals[i] += count
        offsets = list(itertools.accumulate([0, *counts] + [0] * spare))
        self.slots.copy_(torch.tensor(slots + [-1] * (ROWS - len(slots))))
        self.step.query_start_loc.copy_(torch.tensor(offsets))
        self.step.seq_lens.copy_(torch.tensor(self.totals[: len(counts)] + [0] * spare))
        for x in (self.q, self.k, self.v):
            x.normal_()[len(slots) :] = torch.nan
        return len(slots)

    def run(self, layer):
        self.cache.store(self.k, self.v, self.slots)
        layer.attend(self.q, self.cache, self.step, self.out)

    def check(self, tokens, **meaning):
        cache, step, slots = self.cache, self.step, self.slots[:tokens]
        for new, held, factor in (
            (self.k, cache.k, cache.k_descale),
            (self.v, cache.v, cache.v_descale),
        ):
            stored = held.float()[slots // PAGE, slots % PAGE]
            stored = stored if factor is None else stored * factor[..., None]
            torch.testing.assert_close(stored, new[:tokens].float(), atol=2**-10, rtol=2**-4)
        meaning = {"scale": 0.1, "causal": True, "page_table": step.block_table} | meaning
        meaning |= {"q_offsets": step.query_start_loc, "k_lengths": step.seq_lens}
        meaning |= {"k_descale": cache.k_descale, "v_descale": cache.v_descale}
        oracle.Reference(self.q[:tokens], cache.k, cache.v, **meaning).check(out=self.out[:tokens])
        assert not self.out[tokens:].any()


def captured(device, run):
    """What replays `run`. Without a GPU that is the same calls, whose hints are as stale."""
    if device == "cpu":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


# Each case has kernels of its own, so the features are spread over few.
@pytest.mark.parametrize(
    ("name", "cache_type", "longest"),
    [
        pytest.param("plain", torch.bfloat16, 1, id="captured decoding"),
        pytest.param("plain", torch.bfloat16, ROWS, id="captured prefill"),
        pytest.param("window", FP8, ROWS, id="window, sinks and fp8"),
        pytest.param("alibi", torch.bfloat16, 1, id="alibi and softcap"),
        pytest.param("invariant", torch.bfloat16, 1, id="invariant"),
        pytest.param("prefix", torch.bfloat16, 1, id="shared prefix"),
    ],
)
def test_one_graph_replays_every_padded_step(device, name, cache_type, longest):
    engine, (layer, meaning) = Engine(device, cache_type), make_layer(name, device)
    if name == "prefix":
        engine.share(2)
    engine.run(layer)  # vLLM warms up only some sizes, so a capture may have to plan and compile
    engine.step.max_query_len, engine.step.max_seq_len = longest, PAGES * PAGE
    replay = captured(device, lambda: engine.run(layer))
    for counts in STEPS:
        tokens = engine.schedule(counts)
        replay()
        engine.check(tokens, **meaning)


def test_an_invariant_token_has_the_same_bits_in_any_step(device):
    engine, layer = Engine(device), Layer(0.1, invariant=True)
    engine.schedule((40, 8))
    engine.step.max_query_len = engine.step.max_seq_len = 40
    engine.run(layer)
    step = Step(int32(device, [0, 1]), int32(device, [40]), engine.step.block_table[:1], 1, 40)
    alone = torch.empty_like(engine.out[:1])
    layer.attend(engine.q[39:40], engine.cache, step, alone)
    assert torch.equal(alone, engine.out[39:40])


def test_a_causal_flag_for_each_sequence(device):
    engine = Engine(device)
    engine.schedule((20, 9))
    outs = []
    for causal in (True, False, int32(device, [1, 0, 1, 1])):
        engine.step.causal = causal
        engine.run(Layer(0.1))
        outs.append(engine.out.clone())
    torch.testing.assert_close(
        outs[2], torch.cat([outs[0][:20], outs[1][20:]]), atol=1e-2, rtol=1e-2
    )
    with pytest.raises(rapt.UnsupportedError, match="causal flag for each sequence"):
        engine.run(Layer(0.1, reach=3))


def test_an_encoders_window_has_two_sides(device):
    engine = Engine(device)
    tokens = engine.schedule((20, 9))
    step = engine.step
    q, k, v, out = (x[:tokens] for x in (engine.q, engine.k, engine.v, engine.out))
    Layer(0.1, reach=3).encode(q, k, v, step, out)
    offsets = dict.fromkeys(["q_offsets", "k_offsets"], step.query_start_loc)
    oracle.Reference(q, k, v, scale=0.1, window=(3, 3), **offsets).check(out=out)


def test_context_parallelism(device):
    """Two ranks hold alternate tokens. The sequences have 0, 1 and 21 earlier ones."""
    earlier, offsets = int32(device, [0, 1, 21]), int32(device, [0, 4, 5, 8])
    q, k, v, sinks = randoms(device, (8, HEADS, DIM), *[(3, 32, 1, DIM)] * 2, (HEADS,))
    lengths, table = earlier + offsets.diff(), int32(device, [[0], [1], [2]])
    steps = torch.arange(32, device=device)
    is_new = (steps >= earlier[:, None]) & (steps < lengths[:, None])
    groups, out = Threads.of(2), torch.empty_like(q)

    def run(rank, invariant=False):
        step = Step(offsets, lengths, table, 4, 24, context_lens=(earlier + 1 - rank) // 2)
        own, cache = slice(4 * rank, 4 * rank + 4), Cache(k[:, rank::2], v[:, rank::2])
        group, layer = groups[rank], Layer(0.1, sinks=sinks[own], invariant=invariant)
        layer.attend_across(group, q[:, own], k[is_new], v[is_new], cache, step, out[:, own])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
    meaning = {"q_offsets": offsets, "k_lengths": lengths, "causal": True, "sinks": sinks}
    oracle.Reference(q, k, v, scale=0.1, **meaning).check(out=out)
    with pytest.raises(rapt.UnsupportedError, match="not batch-invariant"):
        run(0, invariant=True)


def test_the_plugin_imports_no_engine_and_spares_another_version(tmp_path):
    (tmp_path / "vllm.py").touch()
    program = (
        "import sys, rapt.engines; assert not {'vllm', 'sglang', 'torch'} & set(sys.modules); "
        "sys.path.insert(0, sys.argv[1]); rapt.engines.register_vllm()"
    )
    run = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=False
    )
    assert run.returncode == 0 and "not available in this version of vLLM" in run.stderr


def test_choosing_rapt_in_another_version_names_the_right_one(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    monkeypatch.delitem(sys.modules, "rapt.engines.vllm", raising=False)
    with pytest.raises(ImportError, match=r"needs vLLM 0\.36: cannot import"):
        importlib.import_module("rapt.engines.vllm")
