"""Runs the two tangent passes, and checks them against autograd through the float64 oracle."""

import torch

import oracle
import rapt
import rapt.torch
from guarded import POISON, Memory, poisoned
from samples import F32

FORWARD_TANGENT, BACKWARD_TANGENT = 2, 3
GRADIENTS = ("d_q", "d_k", "d_v")


def unfused(x, options, dtype, storage=None):
    """One double backward gives the tangents of the results and of the gradients."""
    problem = oracle.Problem(x["q"], x["k"], x["v"], options)
    inputs = [x[name].to(dtype, copy=True).requires_grad_() for name in "qkv"]
    constants = [options[n].to(dtype) if n in options else None for n in ("bias", "sinks")]
    t = problem.attend(*inputs, *constants, storage)
    out, lse = problem.by_token(t.out), problem.by_token(t.lse, -oracle.INF)[..., 0]
    d_lse = x.get("d_lse", torch.zeros(lse.shape))
    seeds = [seed.to(dtype, copy=True).requires_grad_() for seed in (x["d_out"], d_lse)]
    gradients = torch.autograd.grad((out, lse), inputs, seeds, create_graph=True)
    tangents = [x[f"t_{name}"].to(dtype) for name in "qkv"]
    results = torch.autograd.grad(gradients, inputs + seeds, tangents)
    return dict(zip((*GRADIENTS, "t_out", "t_lse"), results, strict=True))


def run(target, x, options, gradients=GRADIENTS, layout="dense", settings=("", "")):
    """Both passes, in guarded memory. Hopper has only the first."""
    memory = Memory(target.device)
    held, given = memory.hold_all(x), memory.hold_all(options)
    given = rapt._functions.expanded(held["q"], given)
    inputs = [held.pop(name) for name in "qkv"]
    of_backward = {name: held.pop(name) for name in ("d_out", "d_lse") if name in held}
    rows, out = x["q"].shape[:-1], (x["d_out"].shape, options.get("out_dtype", x["q"].dtype))
    first = {"out": out, "t_out": out, "t_lse": (rows, F32), "stats": ((*rows, 2), F32)}
    second = {name: (x[name[2:]].shape, x["q"].dtype) for name in gradients}
    family = "" if target.family is None else f"family={target.family}"
    steps = (
        (FORWARD_TANGENT, first, family),
        (BACKWARD_TANGENT, second, "" if target.family == "hopper" else family),
    )
    kernels = []
    for (which, outputs, chosen), own in zip(steps, settings, strict=True):
        if not outputs:
            continue
        held |= {n: memory.hold(n, poisoned(*kind, layout)) for n, kind in outputs.items()}
        arguments = (which, *inputs, held, given | {"kernels": f"{chosen} {own}".strip() or None})
        held.pop("workspace", None)
        size = rapt._native.plan(*arguments)[1]
        scratch = torch.full((size,), POISON, dtype=torch.uint8)
        held["workspace"] = memory.hold(f"workspace {which}", scratch)
        kernels += rapt._native.run(*arguments)
        held |= of_backward
    results = memory.read({*first, *second, "workspace 2", "workspace 3"})
    return {n: results[n] for n in (*first, *second)}, " ".join(kernels)


def largest(x):
    return float(x.abs().max()) if x.numel() else 0.0


def check(target, x, options=None, **how):
    """An error may be twice unfused attention's largest in the same type, plus two roundings of the
    largest result. The primal results have the bounds of the plain forward pass."""
    options, dtype = options or {}, x["q"].dtype
    got, kernels = run(target, x, options, **how)
    oracle.Reference(x["q"], x["k"], x["v"], **options).check(
        out=got["out"], lse=got["stats"].sum(-1)
    )
    exact, rough = unfused(x, options, torch.float64), unfused(x, options, F32, dtype)
    for name in got.keys() & exact.keys():
        bound = 2 * largest(rough[name] - exact[name])
        bound += 2 * oracle.rounding(dtype) * largest(exact[name])
        error = (got[name] - exact[name]).abs()
        assert (error <= bound).all(), (
            f"{name} is off by {error.max():.3g} > {bound:.3g}: {kernels}"
        )
    return got, kernels


def check_call(target, call, seed):
    """Checks the tangents of a mix's call, in random directions. Returns the kernels' names."""
    generator = torch.Generator().manual_seed(seed)
    x = {**call.inputs, "d_out": call.d_out} | ({} if call.d_lse is None else {"d_lse": call.d_lse})
    for name, primal in call.inputs.items():
        direction = torch.randn(primal.shape, generator=generator).to(primal.dtype)
        x[f"t_{name}"] = torch.where(primal.isnan(), primal, direction)
    return check(target, x, call.options)[1].split()
