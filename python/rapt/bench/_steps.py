"""An engine's step: its tensors, its check, and Rapt's and its peers' calls."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import rapt

from ._implementations import Call, real_package, refuse
from ._inputs import TOLERANCES
from ._modern import Step

_FP8 = torch.float8_e4m3fn
_FLASHINFER_WORKSPACE = 512 << 20


class Batch:
    """Packed queries and a paged cache. Offsets, lengths and the table are on the device."""

    def __init__(self, step: Step, device: torch.device) -> None:
        def normal(*shape: int) -> Tensor:
            values = torch.randn(shape, dtype=torch.bfloat16, device=device)
            return values.to(_FP8) if step.fp8 else values

        self.words = functools.partial(torch.tensor, dtype=torch.int32, device=device)
        self.starts = [0, *itertools.accumulate(step.queries)]
        self.offsets, self.lengths = self.words(self.starts), self.words(step.keys)
        self.pages = [math.ceil(keys / step.page) for keys in step.keys]
        self.table, count = self._table(step, device)
        # With an fp8 cache they are fp8 values, so that a cast changes nothing.
        self.q = normal(self.starts[-1], step.heads_q, step.dim_qk).bfloat16()
        self.k = normal(count, step.page, step.heads_kv, step.dim_qk)
        self.v = self.k[..., : step.dim_v] if step.is_latent else normal(*self.k.shape)

    def _table(self, step: Step, device: torch.device) -> tuple[Tensor, int]:
        batch, widest, shared = len(self.pages), max(self.pages), step.shared // step.page
        if step.pool:
            ranks = torch.rand(batch, step.pool, device=device).argsort(-1)
            return ranks[:, :widest].int().contiguous(), step.pool
        own = torch.arange(shared, widest, device=device) < self.words(self.pages)[:, None]
        order = torch.randperm(shared + int(own.sum()), device=device).int()
        table = order.new_zeros(batch, widest)
        table[:, :shared] = order[:shared]
        table[:, shared:][own] = order[shared:]
        return table, len(order)


def visible(step: Step, sequence: int, device: torch.device) -> Tensor:
    """Which of a sequence's keys each of its new tokens sees."""
    queries, keys = step.queries[sequence], step.keys[sequence]
    rows = torch.arange(queries, device=device)[:, None]
    columns = torch.arange(queries - keys, queries, device=device)  # from the first new token
    seen = columns <= rows
    if step.tree:  # numbered from 1, a node's parent is half of it
        levels = range(queries.bit_length())
        seen = (columns < 0) | torch.stack([(rows + 1) >> n == columns + 1 for n in levels]).any(0)
    return seen if step.window is None else seen & (columns >= rows - step.window)


class StepReference:
    """Unfused attention on the last KV head of the first, the middle and the last sequence."""

    def __init__(self, step: Step, x: Batch) -> None:
        self._heads = step.heads_q // step.heads_kv
        self._wanted = {}
        for sequence in sorted({0, len(step.keys) // 2, len(step.keys) - 1}):
            first, end = x.starts[sequence : sequence + 2]
            pages, keys = x.table[sequence].long(), step.keys[sequence]
            k, v = (t[:, :, -1].float()[pages].flatten(0, 1)[:keys] for t in (x.k, x.v))
            q = x.q[first:end, -self._heads :].float().transpose(0, 1)
            scores = (q @ k.T * step.dim_qk**-0.5).where(visible(step, sequence, q.device), -1e30)
            self._wanted[first, end] = (scores.softmax(-1) @ v).transpose(0, 1)
        self._limit = TOLERANCES["e4m3" if step.fp8 else "bf16"]

    def fault(self, results: Sequence[Tensor]) -> str | None:
        (out,) = results
        if not out.isfinite().all():
            return "out is not finite"
        for (first, end), wanted in self._wanted.items():
            error = float((out[first:end, -self._heads :] - wanted).norm() / wanted.norm())
            if error > self._limit:
                return f"out has a relative RMS error of {error:.1e}, over {self._limit:.1e}"
        return None


StepImplementation = Callable[[Step, Batch], Call]


def rapt_options(step: Step, x: Batch) -> dict[str, Any]:
    options: dict[str, Any] = {"page_table": x.table, "k_lengths": x.lengths, "causal": True}
    options |= {"q_offsets": x.offsets, "max_q_length": max(step.queries), "kernels": step.kernels}
    if step.window is not None:
        options["window"] = (step.window, None)
    if step.shared:
        options["shared_prefix"] = step.shared
    if step.tree:
        options["draft_mask"] = mask = x.q.new_zeros(len(x.q), max(step.queries), dtype=torch.bool)
        for sequence, (first, end) in enumerate(itertools.pairwise(x.starts)):
            mask[first:end, : end - first] = visible(step, sequence, mask.device)[:, first - end :]
    return options


def rapt_arguments(step: Step, x: Batch) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    if not step.pool:
        return (x.q, x.k, x.v), rapt_options(step, x)
    # The queries are one sequence, and each one's row of the table is its list.
    tensors = x.q, x.k[:, 0], x.v[:, 0]
    return tensors, {"key_indices": x.table[:, None], "kernels": step.kernels}


def _rapt(step: Step, x: Batch) -> Call:
    tensors, options = rapt_arguments(step, x)
    return functools.partial(rapt.attention, *tensors, **options)


def _rapt_fp8(step: Step, x: Batch) -> Call:
    if not step.fp8:
        raise NotImplementedError("is timed only with an fp8 cache")
    return functools.partial(rapt.attention, x.q.to(_FP8), x.k, x.v, **rapt_options(step, x))


def _rapt_cascade(step: Step, x: Batch) -> Call:
    """All the queries over the shared prefix, each over its own keys, and a merge."""
    if not step.shared:
        raise NotImplementedError("is timed only with a shared prefix")
    pages = step.shared // step.page
    outs = x.q.new_empty(2, *x.q.shape[:-1], step.dim_v, dtype=torch.float32)
    lses = outs.new_empty(outs.shape[:-1])
    prefix = {"page_table": x.table[:1, :pages], "k_lengths": x.words([step.shared])}
    own = rapt_options(step, x)
    del own["shared_prefix"]
    own |= {"page_table": x.table[:, pages:], "k_lengths": x.lengths - step.shared}

    def call() -> Tensor:
        rapt.forward(x.q, x.k, x.v, out=outs[0], lse=lses[0], kernels=step.kernels, **prefix)
        rapt.forward(x.q, x.k, x.v, out=outs[1], lse=lses[1], **own)
        out: Tensor = rapt.merge(outs, lses, out_dtype=x.q.dtype)[0]
        return out

    return call


def flash_attention(version: int, module: ModuleType, step: Step, x: Batch) -> Call:
    """A flash-attention package of major version 3 or 4."""
    refuse(tree=step.tree)
    q, k = x.q.to(x.k.dtype), x.k
    options: dict[str, Any] = {"causal": True, "page_table": x.table}
    options |= {"cu_seqlens_q": x.offsets, "max_seqlen_q": max(step.queries)}
    if step.window is not None:
        options["window_size"] = (step.window, 0)
    if step.is_latent:
        options["qv"], q, k = q[..., : step.dim_v], q[..., step.dim_v :], k[..., step.dim_v :]
    if version == 3:
        options["cache_seqlens"] = x.lengths
        return functools.partial(module.flash_attn_with_kvcache, q, k, x.v, **options)
    options |= {"seqused_k": x.lengths, "max_seqlen_k": max(x.pages) * step.page}
    return lambda: module.flash_attn_varlen_func(q, k, x.v, **options)[0]


def _page_lists(step: Step, x: Batch, first: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """FlashInfer's table: offsets into one list of pages, the list, and each last page's tokens."""
    counts = [count - first for count in x.pages]
    pages = torch.cat([row[first:count] for row, count in zip(x.table, x.pages, strict=True)])
    return x.words([0, *itertools.accumulate(counts)]), pages, (x.lengths - 1) % step.page + 1


def flashinfer(module: ModuleType, step: Step, x: Batch) -> Call:
    """Planning is not timed: an engine plans once for all its layers."""
    refuse(latent_cache=step.is_latent)
    workspace = x.table.new_zeros(_FLASHINFER_WORKSPACE, dtype=torch.uint8)
    sizes = step.heads_q, step.heads_kv, step.dim_qk, step.page
    options: dict[str, Any] = {"q_data_type": x.q.dtype, "kv_data_type": x.k.dtype}
    options["window_left"] = -1 if step.window is None else step.window
    if step.shared:
        pages = step.shared // step.page
        prefix = x.words([0, pages]), x.table[0, :pages], x.words([step.page])
        tables = map(list, zip(prefix, _page_lists(step, x, pages), strict=True))
        wrapper = module.MultiLevelCascadeAttentionWrapper(2, workspace)
        wrapper.plan([x.words([0, len(x.q)]), x.offsets], *tables, *sizes, causal=True, **options)
    elif max(step.queries) == 1:
        wrapper = module.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        wrapper.plan(*_page_lists(step, x), *sizes, **options)
    else:
        if step.tree:
            masks = [visible(step, n, x.q.device).flatten() for n in range(len(step.keys))]
            options["custom_mask"] = torch.cat(masks)
        wrapper = module.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(x.offsets, *_page_lists(step, x), *sizes, causal=not step.tree, **options)
    return functools.partial(wrapper.run, x.q, (x.k, x.v))


def flash_mla(module: ModuleType, step: Step, x: Batch) -> Call:
    if not step.is_latent:
        raise NotImplementedError("takes only a latent cache")
    if step.pool:
        sparse = x.q, x.k[:, 0], x.table[:, None], step.dim_qk**-0.5, step.dim_v
        return lambda: module.flash_mla_sparse_fwd(*sparse)[0]
    q = x.q.unflatten(0, (len(step.queries), -1))
    dense = q, x.k, x.table, x.lengths, step.dim_v, module.get_mla_metadata()[0]
    return lambda: module.flash_mla_with_kvcache(*dense, causal=True)[0].flatten(0, 1)


def installed(device: torch.device) -> dict[str, StepImplementation]:
    """Rapt's ways first, then its peers."""
    found: dict[str, StepImplementation]
    found = {"rapt": _rapt, "rapt-fp8": _rapt_fp8, "rapt-cascade": _rapt_cascade}
    peers: list[tuple[str, str, str, Callable[..., Call]]] = [
        ("fa3", "flash_attn_interface", "flash_attn_func", functools.partial(flash_attention, 3)),
        ("fa4", "flash_attn.cute", "flash_attn_func", functools.partial(flash_attention, 4)),
        ("flashinfer", "flashinfer", "BatchPrefillWithPagedKVCacheWrapper", flashinfer),
        ("flashmla", "flash_mla", "flash_mla_with_kvcache", flash_mla),
    ]
    for name, package, mark, call in peers if device.type != "cpu" else ():
        if module := real_package(package, mark):
            found[name] = functools.partial(call, module)
    return found
