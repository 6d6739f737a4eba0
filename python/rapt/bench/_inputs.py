"""A case's tensors, and the check that every implementation passes before it is timed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ._cases import Case
from ._patterns import Pattern, bias_at, make_pattern

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
}
# Relative RMS errors: about three times a good kernel's. `rapt check` is the strict test.
TOLERANCES = {"fp32": 2e-5, "fp16": 1e-3, "bf16": 8e-3, "e4m3": 8e-2, "e4m3fnuz": 8e-2}
_SCORES_AT_ONCE = 1 << 27


@dataclass
class Inputs:
    """N(0, 1) values laid out (batch, tokens, heads, dim). Packed sequences are one batch entry."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    d_out: torch.Tensor
    bias: torch.Tensor | None
    offsets: torch.Tensor | None
    pattern: Pattern

    @property
    def leaves(self) -> list[torch.Tensor]:
        return [x for x in (self.q, self.k, self.v, self.bias) if x is not None and x.requires_grad]


def make_inputs(case: Case, device: torch.device, fill: Callable[..., torch.Tensor]) -> Inputs:
    dtype = DTYPES[case.dtype]
    plain = torch.bfloat16 if dtype.itemsize == 1 else dtype
    batch = 1 if case.lens else case.batch

    def leaf(*shape: int, to: torch.dtype = dtype) -> torch.Tensor:
        return fill(shape, dtype=plain, device=device).to(to).requires_grad_(case.trains)

    out_shape = (batch, case.len_q, case.heads_q, case.dim_v)
    offsets = [0, *itertools.accumulate(case.lens)]
    bias = None
    if case.pattern == "table":  # fp32, as a learned table is, so that its gradient is summed so
        bias = leaf(1, case.heads_q, case.len_q + case.len_k - 1, to=torch.float32)
    elif case.bias:
        bias = leaf(1, case.heads_q, case.len_q, case.len_k, to=plain)
    return Inputs(
        q=leaf(batch, case.len_q, case.heads_q, case.dim_qk),
        k=leaf(batch, case.len_k, case.heads_kv, case.dim_qk),
        v=leaf(batch, case.len_k, case.heads_kv, case.dim_v),
        d_out=fill(out_shape if case.backward else (0,), dtype=plain, device=device),
        bias=bias,
        pattern=make_pattern(case, device),
        offsets=torch.tensor(offsets, dtype=torch.int32, device=device) if case.lens else None,
    )


def visibility(case: Case, device: torch.device) -> Callable[..., torch.Tensor]:
    """A function from broadcast rows and columns to whether one sees the other."""
    lens = torch.tensor(case.lens, dtype=torch.int64)
    sequences = torch.arange(len(lens)).repeat_interleave(lens).to(device)
    shift, causal, window, packed = (
        case.len_k - case.len_q,
        case.causal,
        case.window,
        bool(case.lens),
    )

    def sees(row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
        seen = column <= row + shift if causal else column + row >= 0
        if window is not None:
            seen = seen & (column >= row + shift - window)
        return seen & (sequences[row] == sequences[column]) if packed else seen

    return sees


class Reference:
    """Unfused attention on the last KV head of the last batch entry, with no dropout."""

    def __init__(self, case: Case, x: Inputs) -> None:
        self._case = case
        self._group = case.heads_q // case.heads_kv
        self._wide = torch.float64 if case.dtype == "fp32" else torch.float32
        self._bias = None
        if x.bias is not None:
            self._bias = x.bias.detach()[0, -self._group :].to(self._wide).requires_grad_()
        # The bias's gradient is a sum over the batch.
        for entry in range(len(x.q)) if case.bias and case.backward else [-1]:
            self._wanted = self._attend(x, entry)

    def _part(self, name: str, tensor: torch.Tensor, entry: int = -1) -> torch.Tensor:
        if name == "d_bias":
            return tensor.detach()[0, -self._group :].to(self._wide)
        heads = 1 if name in ("k", "v", "d_k", "d_v") else self._group
        return tensor.detach()[entry, :, -heads:].to(self._wide, copy=True).transpose(0, 1)

    def _attend(self, x: Inputs, entry: int) -> dict[str, torch.Tensor | None]:
        case, device = self._case, x.q.device
        q, k, v = (self._part(name, getattr(x, name), entry).requires_grad_() for name in "qkv")
        sees, columns = visibility(case, device), torch.arange(case.len_k, device=device)
        step = max(_SCORES_AT_ONCE // (self._group * case.len_k), 1)
        heads = torch.arange(case.heads_q, device=device)[-self._group :, None, None]
        outs = []
        for first in range(0, case.len_q, step):
            rows = slice(first, first + step)
            scores = q[:, rows] @ k[0].T * case.dim_qk**-0.5
            own = torch.arange(case.len_q, device=device)[rows, None]
            if x.pattern.score:
                scores = x.pattern.score(scores, heads, own, columns)
            if self._bias is not None:
                scores = scores + bias_at(case, self._bias, slice(None), own, columns)
            seen = sees(own, columns)
            if x.pattern.sees:
                seen = seen & x.pattern.sees(heads, own, columns)
            out = (scores.masked_fill(~seen, -1e30).softmax(-1) * seen) @ v[0]
            if case.backward:
                torch.autograd.backward(out, self._part("d_out", x.d_out, entry)[:, rows])
            outs.append(out.detach())
        if not case.backward:
            return {"out": torch.cat(outs, 1)}
        d_bias = {} if self._bias is None else {"d_bias": self._bias.grad}
        return {"d_q": q.grad, "d_k": k.grad, "d_v": v.grad, **d_bias}

    def fault(self, results: Sequence[torch.Tensor]) -> str | None:
        """What is wrong with the output or the gradients, if anything.

        Implementations draw different dropout masks, so with dropout a result must only be
        unbiased, with noise of the expected size.
        """
        p = self._case.dropout
        limit = TOLERANCES[self._case.dtype] + 2 * math.sqrt(p / max(1 - p, 1e-9))
        for (name, wanted), result in zip(self._wanted.items(), results, strict=True):
            assert wanted is not None
            if not result.isfinite().all():
                return f"{name} is not finite"
            got, size = self._part(name, result), max(float(wanted.norm()), 1e-3)
            error = float((got - wanted).norm()) / size
            if error > limit:
                return f"{name} has a relative RMS error of {error:.1e}, over {limit:.1e}"
            slope = float((got * wanted).sum()) / size**2
            if p and abs(slope - 1) > 0.05 + 8 * error / math.sqrt(wanted[..., 0].numel()):
                return f"{name} is {slope:.2f} times as large as it should be"
        return None
