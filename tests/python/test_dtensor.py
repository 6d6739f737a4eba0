"""DTensors over local ranks give one device's results, and move no rows between the ranks."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import rapt
from api_inputs import Operators, assert_near
from ranks import Ranks

WHOLE = Replicate()
# The batch, the KV heads, the placements of q, of k and v and of the bias, and whether rows move.
CASES = {
    "batch": (3, 2, Shard(0), Shard(0), WHOLE, False),
    "heads": (2, 2, Shard(2), Shard(2), Shard(0), False),
    "one KV head": (2, 1, Shard(2), WHOLE, WHOLE, False),
    "KV heads that do not divide": (2, 3, Shard(2), WHOLE, WHOLE, True),
    "tokens": (2, 2, Shard(1), Shard(1), WHOLE, True),
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = Ranks(2, "gloo", tmp_path_factory.mktemp("gloo"))
    yield pool
    pool.stop()


def check_case(group, case, backend):
    batch, kv_heads, of_q, of_kv, of_bias, moves = CASES[case]
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    q, d_out = torch.randn(2, batch, 6, 6, 8)
    tensors = [q, *torch.randn(2, batch, 6, kv_heads, 8), torch.randn(6, 6, 6)]
    lengths = torch.tensor([6, 2, 5][:batch])  # a plain tensor counts as replicated

    def attend(q, k, v, bias):
        return rapt.attention(q, k, v, bias=bias, k_lengths=lengths, dropout=0.2, seed=4)

    leaves = [x.clone().requires_grad_() for x in tensors]
    wanted = attend(*leaves)
    placed = [
        distribute_tensor(x, mesh, [placement]).requires_grad_()
        for x, placement in zip(tensors, (of_q, of_kv, of_kv, of_bias), strict=True)
    ]
    seed = distribute_tensor(d_out, mesh, [of_q])
    run = torch.compile(attend, backend=backend, fullgraph=True) if backend else attend
    with CommDebugMode() as messages:
        out = attend(*placed)
        torch.autograd.grad(out, placed, seed)
    assert bool(messages.get_total_counts()) == moves
    assert out.placements == (WHOLE if moves else of_q,)
    out = run(*placed)
    got = out, *torch.autograd.grad(out, placed, seed)
    for a, b in zip(got, (wanted, *torch.autograd.grad(wanted, leaves, d_out)), strict=True):
        assert_near(a.full_tensor(), b)


@pytest.mark.parametrize("case", CASES)
def test_sharded_calls_equal_whole_ones(ranks, case):
    ranks.run(check_case, 2, case, None)


def test_a_sharded_call_compiles(ranks):
    ranks.run(check_case, 2, "one KV head", "aot_eager")


def replicas_output(group):
    torch.manual_seed(torch.distributed.get_rank())
    x = distribute_tensor(torch.randn(1, 6, 2, 8), init_device_mesh("cpu", (2,)), [WHOLE])
    return rapt.attention(x, x, x, dropout=0.5).to_local().tolist()


def test_replicas_draw_the_same_dropout(ranks):
    first, second = ranks.run(replicas_output, 2)
    assert first == second


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o(out.transpose(1, 2).flatten(2))


def check_training(group, shape):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "model"))
    whole, x = Layer(), torch.randn(4, 6, 32)
    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
    sharded = parallelize_module(
        copy.deepcopy(whole), mesh["model"], plan | {"o": RowwiseParallel()}
    )
    fully_shard(sharded, mesh=mesh["data"])
    own = x.chunk(shape[0])[mesh.get_local_rank("data")]
    whole(x).square().mean().backward()
    with rapt.torch.enable(), Operators() as seen:
        sharded(own).square().mean().backward()
    assert {"rapt::attention", "rapt::attention_backward"} <= set(seen.names)
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert_near(ours.grad.full_tensor(), theirs.grad)


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)])
def test_tensor_parallelism_with_fsdp2(ranks, shape):
    ranks.run(check_training, 2, shape)
