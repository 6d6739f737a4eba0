"""Context parallelism gives one device's results, over gloo on loopback and over NCCL."""

import ctypes
import itertools
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import oracle
import rapt.distributed as parallel
from ranks import Ranks
from rapt.distributed._layout import Geometry
from samples import BF16, F16, F32, assert_close, constant, int32, normal, problem

TOKENS, HEADS = 264, 12
STRATEGIES, LAYOUTS = ("ring", "all_to_all"), ("contiguous", "zigzag")
DOCUMENTS = [3, 4, 4, 66, 200, 259]
DROPOUT = {"dropout": 0.3, "seed": 5, "offset": 2**40}
PER_HEAD = torch.linspace(0.01, 0.3, HEADS)
CASES = {
    "plain": {},
    "causal": {"causal": True, "dtype": F16},
    "fp32": {"causal": True, "dtype": F32},
    "grouped": {"causal": True, "kv_heads": 1, "dim_v": 32},
    "window": {"causal": True, "window": (40, None)},
    "two-sided window": {"window": (7, 90)},
    "window that skips the diagonal": {"window": (100, -70), "sinks": 9 * PER_HEAD},
    "window that leaves rows empty": {"window": (-150, 170)},
    "chunk": {"chunk": 50},
    "scores": {"softcap": 2.0, "scale": 0.3, "alibi_slopes": PER_HEAD, "sinks": 9 * PER_HEAD},
    "dropout": DROPOUT | {"causal": True, "first_batch": 3, "first_head": 1},
    "documents": {"documents": DOCUMENTS, "out_dtype": F32},
    "everything": DROPOUT
    | {"documents": DOCUMENTS, "causal": True, "window": (70, 0), "chunk": 100, "kv_heads": 1}
    | {"softcap": 5.0, "alibi_slopes": PER_HEAD, "sinks": PER_HEAD, "reserved_sms": 8},
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = Ranks(4, "gloo", tmp_path_factory.mktemp("gloo"))
    yield pool
    pool.stop()


def attend(group, tensors, options, device="cpu", **how):
    """The whole sequence's results, from each rank's own."""
    place = {"group": group, "layout": how.get("layout", "contiguous")}
    q, k, v, d_out = (parallel.shard(x.to(device), **place) for x in tensors[:4])
    d_lse = parallel.shard(tensors[4].to(device), dim=-2, **place)
    options = {n: x.to(device).clone() if torch.is_tensor(x) else x for n, x in options.items()}
    leaves = {"d_q": q, "d_k": k, "d_v": v}
    for x in (*leaves.values(), options.get("sinks", q)):
        x.requires_grad_()
    out, lse = parallel.attention(q, k, v, return_lse=True, **how | place, **options)
    torch.autograd.backward((out, lse), (d_out, d_lse))
    results = {name: parallel.gather(x.grad, **place) for name, x in leaves.items()}
    results["out"] = parallel.gather(out.detach(), **place)
    results["lse"] = parallel.gather(lse.detach(), dim=-2, **place)
    if "sinks" in options:
        results["d_sinks"] = options["sinks"].grad
        dist.all_reduce(results["d_sinks"], group=group)
    return results


def check_case(group, name, device):
    torch.manual_seed(0)
    options = dict(CASES[name])
    shape = {key: options.pop(key) for key in ("dtype", "kv_heads", "dim_v") if key in options}
    batch = None if "documents" in options else 2
    tensors = problem(TOKENS, TOKENS, batch=batch, heads=HEADS, **shape)
    tensors.append(torch.randn(tensors[0].shape[:-1]))
    ways = [{"strategy": s, "layout": x} for s, x in itertools.product(STRATEGIES, LAYOUTS)]
    results = [attend(group, tensors, options, device, **way) for way in ways]
    if dist.get_rank(group) == 0:
        if "documents" in options:
            options["q_offsets"] = options["k_offsets"] = int32(*options.pop("documents"))
        reference = oracle.Reference(*tensors, **options)
        for way, result in zip(ways, results, strict=True):
            faults = [reference.fault(*item) for item in result.items()]
            assert not any(faults), (way, faults)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("name", CASES)
def test_results_are_those_of_one_device(ranks, name, size):
    ranks.run(check_case, size, name, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal", "window", "everything"])
def test_two_gloo_ranks_share_a_gpu(ranks, name):
    ranks.run(check_case, 2, name, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_one_nccl_rank(tmp_path, backend):
    pool = Ranks(1, backend, tmp_path)
    for name in ("causal", "everything"):
        pool.run(check_case, 1, name, "cuda")
    pool.stop()


def errors_on_the_ring(group):
    torch.manual_seed(0)
    tensors = [*problem(480, 480, heads=2), torch.zeros(1, 480, 2)]
    reference = oracle.Reference(*tensors)
    results = attend(group, tensors, {}, strategy="ring", layout="zigzag")
    return [oracle.relative_rms(x, getattr(reference, name)) for name, x in results.items()][:4]


def test_error_does_not_grow_with_the_ranks(ranks):
    one, four = (ranks.run(errors_on_the_ring, size)[0] for size in (1, 4))
    assert all(many < 1.03 * single for single, many in zip(one, four, strict=True))


def huge_scores(group):
    torch.manual_seed(0)
    x, v = constant(4096, 8, dtype=F32), normal(8, dtype=F32)
    results = attend(group, [x, x, v, x / 4096, torch.zeros(1, 8, 1)], {}, strategy="ring")
    assert_close(results["out"], v.mean(1, keepdim=True))
    assert_close(results["d_v"], 1)


def test_huge_scores_survive_the_merges(ranks):
    ranks.run(huge_scores, 4)


def drawn_dropout(group, strategy):
    torch.manual_seed(dist.get_rank(group))
    zeros, identity = constant(0, 64, heads=2), torch.eye(64, dtype=BF16)[None, :, None]
    tensors = [zeros, zeros, *[identity.repeat(1, 1, 2, 1)] * 2, torch.zeros(1, 64, 2)]
    first, second = (attend(group, tensors, {"dropout": 0.5}, strategy=strategy) for _ in "12")
    assert torch.equal(first["d_v"].transpose(1, 3), first["out"])
    assert not torch.equal(first["out"], second["out"])
    return first["out"].tolist()


def test_the_first_rank_draws_the_dropout_seed(ranks):
    assert ranks.run(drawn_dropout, 2, "ring") == ranks.run(drawn_dropout, 2, "all_to_all")


def traffic(group, options, heads=1, kv_heads=1):
    """The tokens of K that this rank receives on the ring, or None for the other strategy."""
    q, k = normal(100, heads=heads), normal(100, heads=kv_heads)
    with (
        mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as ring,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
    ):
        inputs = [x[0] if "documents" in options else x for x in (q, k, k)]
        parallel.attention(*inputs, group=group, **options)
    operations = [operation for call in ring.call_args_list for operation in call.args[0]]
    received = sum(x.tensor.shape[-3] for x in operations if x.op is dist.irecv)
    return None if exchange.called else received // 2


@pytest.mark.parametrize(
    ("options", "received"),
    [
        ({}, [300, 300, 300, 300]),
        ({"causal": True}, [0, 100, 200, 300]),
        ({"causal": True, "layout": "zigzag"}, [300, 250, 200, 150]),
        ({"causal": True, "window": (130, 0)}, [0, 100, 130, 130]),
        ({"window": (10, 5)}, [5, 15, 15, 10]),
        ({"chunk": 100}, [0, 0, 0, 0]),
        ({"documents": [0, 100, 230, 400], "causal": True}, [0, 0, 100, 70]),
    ],
)
def test_keys_that_nobody_sees_are_not_sent(ranks, options, received):
    assert ranks.run(traffic, 4, options) == received


@pytest.mark.parametrize(
    ("options", "heads", "kv_heads", "ring"),
    [
        ({}, 8, 8, False),
        ({}, 6, 6, True),
        ({}, 16, 1, True),
        ({"causal": True}, 16, 1, False),
        ({"causal": True, "layout": "zigzag"}, 16, 1, True),
        ({"causal": True, "window": (20, 0)}, 8, 8, True),
    ],
)
def test_the_strategy_follows_the_shapes(ranks, options, heads, kv_heads, ring):
    assert (ranks.run(traffic, 4, options, heads, kv_heads)[0] is not None) == ring


def test_the_schedule_covers_each_visible_score_once():
    rng = random.Random(0)
    for _ in range(300):
        size, tokens = rng.randint(1, 5), 2 * rng.randint(1, 6)
        whole = size * tokens
        window = tuple(rng.choice((whole, rng.randint(-8, 20))) for _ in "lr")
        chunk = rng.choice((None, rng.randint(1, 20)))
        ends = tuple(sorted(rng.randint(0, whole) for _ in range(rng.randint(2, 5))))
        geometry = Geometry(rng.choice(LAYOUTS), size, tokens, *window, chunk, ends)
        covered = torch.zeros(whole, whole)
        for reader, owner in itertools.product(range(size), repeat=2):
            pieces = [piece for block in geometry.blocks(reader, owner) for piece in block.pieces]
            pieces += [(part, part) for part in geometry.parts(reader) if reader == owner]
            for rows, columns in pieces:
                covered[rows.start : rows.stop, columns.start : columns.stop] += 1
        x, offsets = torch.zeros(whole, 1, 1), int32(*ends)
        options = {"q_offsets": offsets, "k_offsets": offsets, "window": window, "chunk": chunk}
        seen = oracle.Reference(x, x, x, **options).probs[0] > 0
        assert (covered[seen] == 1).all() and covered.max() == 1, geometry


def disagree(group, change):
    x = normal(8, heads=6)
    arguments = {"q": x, "k": x, "v": x, "causal": True, "sinks": torch.zeros(6)}
    with pytest.raises((TypeError, ValueError)) as caught:
        parallel.attention(group=group, **arguments | (change if dist.get_rank(group) == 1 else {}))
    parallel.attention(group=group, **arguments)  # the group still works
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict.fromkeys("qkv", normal(6, heads=6)), "disagree about q"),
        (dict.fromkeys("qkv", normal(8, heads=6, dtype=F16)), "disagree about q"),
        ({"v": normal(8, heads=6).requires_grad_()}, "disagree about v"),
        ({"causal": False}, "disagree about causal"),
        ({"window": (3, 0)}, "disagree about window"),
        ({"sinks": torch.ones(6)}, "disagree about sinks"),
        ({"dropout": 0.1}, "disagree about dropout"),
        ({"layout": "zigzag"}, "disagree about layout"),
        ({"strategy": "ring"}, "disagree about strategy"),
        ({"strategy": "tree"}, "strategy is 'tree'"),
        ({"layout": "striped"}, "layout is 'striped'"),
        ({"softcap": -1.0}, "softcap"),
        ({"bias": torch.zeros(8, 8)}, "does not take 'bias'"),
        ({"documents": [0, 24]}, "needs a packed q"),
        (dict.fromkeys("qkv", normal(8, heads=6)[0]) | {"documents": [0, 25]}, "from 0 to 24"),
        ({"k": None}, "must be a PyTorch tensor"),
        (dict.fromkeys("kv", normal(9, heads=6)), "same tokens"),
        (dict.fromkeys("kv", normal(8, heads=2)) | {"strategy": "all_to_all"}, "cannot share"),
    ],
)
def test_ranks_that_disagree_all_raise(ranks, change, message):
    assert all(message in text for text in ranks.run(disagree, 3, change))


def keep_arguments(group, strategy):
    torch.manual_seed(dist.get_rank(group))
    q = torch.randn(1, 4, 2, 8, requires_grad=True)

    def gradient(x, afterwards=lambda: None, **options):
        out = parallel.attention(x, x, x, group=group, strategy=strategy, **options)
        afterwards()
        return torch.autograd.grad(out, q, x.detach())[0]

    for name, shape in (("scale", ()), ("softcap", ()), ("alibi_slopes", (2,))):
        with pytest.raises(NotImplementedError, match=f"{name} requires a gradient"):
            gradient(q, **{name: torch.ones(shape, requires_grad=True)})
    wanted, scale = gradient(q, scale=0.5), torch.tensor(0.5)
    torch.testing.assert_close(gradient(q, scale.zero_, scale=scale), wanted)
    torch.testing.assert_close(gradient(torch._neg_view(-q), scale=0.5), wanted)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_learned_changed_and_negated_arguments(ranks, strategy):
    ranks.run(keep_arguments, 2, strategy)


def round_trip(group, layout):
    whole = torch.arange(24.0).view(2, 12).requires_grad_()
    mine = parallel.shard(whole, layout=layout, group=group, dim=1)
    again = parallel.gather(mine, layout=layout, group=group, dim=1)
    assert torch.equal(again, whole)
    assert torch.equal(torch.autograd.grad(again, mine, whole)[0], 3 * mine)
    with pytest.raises(ValueError, match="needs a multiple of"):
        parallel.shard(whole, layout=layout, group=group, dim=0)
    with pytest.raises(ValueError, match="disagree about x"):
        parallel.gather(whole[:, dist.get_rank(group) :], group=group, dim=1)
    return mine[0].tolist()


def test_shard_and_gather(ranks):
    assert ranks.run(round_trip, 3, "contiguous") == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert ranks.run(round_trip, 3, "zigzag") == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]


def check_destroyed_group(_, strategy):
    group = dist.new_group()
    q = torch.randn(1, 8, dist.get_world_size(), 16, requires_grad=True)
    out = parallel.attention(q, q, q, group=group, strategy=strategy)
    alive = weakref.ref(group)
    dist.destroy_process_group(group)
    del group
    assert alive() is None
    with pytest.raises(RuntimeError, match="has been destroyed"):
        out.sum().backward()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_output_does_not_keep_its_group_alive(ranks, strategy):
    ranks.run(check_destroyed_group, ranks.count, strategy)


def test_there_must_be_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        parallel.attention(*problem(4, 4)[:3])


class PeakMemory(TorchDispatchMode):
    """The most bytes that malloc has lent after any PyTorch operation."""

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    def __init__(self):
        super().__init__()
        self.mallinfo = ctypes.CDLL(None).mallinfo2
        self.mallinfo.restype = self.Info
        self.start = self.peak = self.lent()

    def lent(self):
        mapped, in_heaps = 4, 7
        counts = self.mallinfo().counts
        return counts[mapped] + counts[in_heaps]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.peak = max(self.peak, self.lent())
        return result


def peak_memory(group, strategy):
    """Over both passes, in units of this rank's q."""
    for batch in (1, 32):  # the first round loads what is loaded once
        shape = (batch, 48 // dist.get_world_size(group), HEADS, 64)
        with PeakMemory() as memory:
            q, k, v = (torch.ones(shape, requires_grad=True) for _ in "qkv")
            parallel.attention(q, k, v, group=group, strategy=strategy).backward(torch.ones(shape))
    return (memory.peak - memory.start) / q.nbytes


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_peak_memory_falls_in_proportion(ranks, strategy):
    # Inputs, output and gradients are 8 shards. The ring has all its transfers in flight from
    # four ranks on, which makes 19; all-to-all takes 17.
    shards = {size: max(ranks.run(peak_memory, size, strategy)) for size in (2, 3, 4)}
    assert all(8 <= count <= 19.5 for count in shards.values()), shards
