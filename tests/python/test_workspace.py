"""The workspace's size follows the work, and no kernel infers anything from what it held."""

import pytest
import torch

import rapt
from caches import device_or_emulator  # noqa: F401
from guarded import bits
from samples import BF16, E4M3, int32, normal

PACKED = {"q_offsets": int32(0, 3, 260, 300, 640), "k_offsets": int32(0, 3, 260, 300, 640)}

# Each has counters, turns or partial sums of its own kind. (queries, keys, dim, options)
CASES = {
    "window": (640, 640, 64, {"causal": True, "window": (200, None)}),
    "packed": (640, 640, 64, {"causal": True, **PACKED}),
    "masked": (384, 384, 64, {"mask": normal(384, dim=384)[0, :, 0] > 0}),
    "dv-alone": (384, 384, 256, {"causal": True}),
    "decoding": (1, 1500, 64, {"k_lengths": int32(1400)}),
}


def changes(left):
    """The workspace as a run left it, and with some of its bytes changed."""
    yield left
    for byte, step in ((0, 1), (0, 40), (1, 1)):
        nearly = left.clone()
        nearly[byte::4] += step
        yield nearly
    noise = torch.randint(256, left.shape, generator=torch.Generator().manual_seed(0))
    yield noise.to(left)


def results_in_used_workspaces(plan, run, tensors, options, names):
    """Yields what a run gives in a zeroed workspace, and then in each changed one."""

    def results(workspace):
        outputs = {name: torch.full_like(x, torch.nan) for name, x in names.items()}
        run(*tensors, workspace=workspace, **outputs, **options)
        return outputs

    size = plan(*tensors, **names, **options).workspace_size
    workspace = torch.zeros(size, dtype=torch.uint8, device=tensors[0].device)
    yield results(workspace)
    for changed in changes(workspace):
        yield results(changed.clone())


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_a_used_workspace_changes_no_result(target, case, deterministic):
    if target.emulated and target.family != "hopper":
        pytest.skip("is slow in the emulator, which runs it only for Hopper's counters and turns")
    queries, keys, dim, options = CASES[case]
    batch = None if "q_offsets" in options else 1
    q, d_out = (normal(queries, heads=4, dim=dim, batch=batch).to(target.device) for _ in "qo")
    k, v = (normal(keys, heads=2, dim=dim, batch=batch).to(target.device) for _ in "kv")
    options = {n: x.to(target.device) if torch.is_tensor(x) else x for n, x in options.items()}
    options["kernels"] = target.kernels
    if target.device == "cuda":  # so that each block takes several tiles
        options["reserved_sms"] = torch.cuda.get_device_properties().multi_processor_count - 3

    lse = torch.empty(q.shape[:-1], device=target.device)
    clean, *others = results_in_used_workspaces(
        rapt.plan_forward, rapt.forward, (q, k, v), options, {"out": q, "lse": lse}
    )
    for other in others:
        assert all(torch.equal(bits(other[name]), bits(x)) for name, x in clean.items())

    options |= {"lse": clean["lse"], "deterministic": deterministic}
    tensors, gradients = (d_out, q, k, v, clean["out"]), {"d_q": q, "d_k": k, "d_v": v}
    clean, *others = results_in_used_workspaces(
        rapt.plan_backward, rapt.backward, tensors, options, gradients
    )
    # Sums in another order may round to the next value.
    slack = {"rtol": 0, "atol": 0} if deterministic else {"rtol": 2**-7, "atol": 1e-5}
    for other in others:
        torch.testing.assert_close(other, clean, **slack)


@pytest.mark.parametrize("options", [{}, {"splits": 32}, {"invariant": True}], ids=str)
@pytest.mark.parametrize("tokens", [256, 8192])
@pytest.mark.parametrize("types", [(BF16, BF16), (BF16, E4M3), (E4M3, E4M3)], ids=str)
def test_the_workspace_does_not_follow_the_table(device, types, tokens, options):
    q = torch.empty(tokens, 32, 128, dtype=types[0], device=device)
    pool = torch.empty(4, 16, 8, 128, dtype=types[1], device=device)
    words = torch.zeros(257, (128 << 10) // 16, dtype=torch.int32, device=device)
    step = {"page_table": words[1:], "k_lengths": words[0, :256], "q_offsets": words[0, :257]}
    plan = rapt.plan_forward(q, pool, pool, causal=True, threads=2, **step, **options)
    assert plan.workspace_size < 64 << 20
