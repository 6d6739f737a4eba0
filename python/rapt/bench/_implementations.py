"""Rapt and its peers. Each turns a case into a call that gives (batch, tokens, heads, dim_v)."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rapt

from ._cases import Case
from ._inputs import Inputs, visibility
from ._patterns import bias_at

Call = Callable[[], torch.Tensor]
Implementation = Callable[[Case, Inputs], Call]


def refuse(**features: object) -> None:
    if used := [name for name, value in features.items() if value]:
        raise NotImplementedError(f"takes no {' or '.join(used)}")


def _paged(case: Case, x: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The keys and values in shuffled pages, and the table."""
    table = torch.randperm(case.batch * case.len_k // case.page, device=x.k.device)
    k, v = (t.reshape(-1, case.page, *t.shape[2:])[table.argsort()] for t in (x.k, x.v))
    return k, v, table.view(case.batch, -1).int()


def _tensors(case: Case, x: Inputs) -> tuple[torch.Tensor, ...]:
    # The gradient of a view is free; that of an index is a copy.
    return tuple(t.squeeze(0) if case.lens else t for t in (x.q, x.k, x.v))


def _batched(case: Case, out: Any) -> torch.Tensor:
    result: torch.Tensor = out[0] if isinstance(out, tuple) else out
    return result.unsqueeze(0) if case.lens else result


def _dense_bias(case: Case, x: Inputs) -> Callable[[], torch.Tensor | None]:
    """For those that cannot read a table, each call spreads it out."""
    table = x.bias
    if table is None or case.pattern != "table":
        return lambda: table
    rows, columns = (torch.arange(n, device=table.device) for n in (case.len_q, case.len_k))
    return lambda: bias_at(case, table[0], slice(None), rows[:, None], columns).to(x.q.dtype)[None]


def _cached_lengths(case: Case, x: Inputs) -> torch.Tensor:
    return torch.full((case.batch,), case.len_k, dtype=torch.int32, device=x.k.device)


def _rapt_arguments(case: Case, x: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    q, k, v = _tensors(case, x)
    options: dict[str, Any] = {
        "causal": case.causal,
        "dropout": case.dropout,
        "deterministic": case.deterministic,
        "kernels": case.kernels,
        **x.pattern.options(),
    }
    if x.bias is not None and case.pattern == "table":
        options["score_mod"] = "score + table[0][h][q_idx - kv_idx + middle]"
        options["captured"] = {"table": x.bias, "middle": case.len_k - 1}
    else:
        options["bias"] = x.bias
    if case.window is not None:
        options["window"] = (case.window, None)
    if case.lens:
        options |= dict.fromkeys(("q_offsets", "k_offsets"), x.offsets)
        options |= dict.fromkeys(("max_q_length", "max_k_length"), max(case.lens))
    elif case.decoding:  # a cache is never known to be full
        options["k_lengths"] = _cached_lengths(case, x)
    if case.page:
        k, v, options["page_table"] = _paged(case, x)
    return (q, k, v), options


def _rapt(case: Case, x: Inputs) -> Call:
    tensors, options = _rapt_arguments(case, x)
    return lambda: _batched(case, rapt.attention(*tensors, **options))


def rapt_plan(case: Case, x: Inputs) -> rapt.Plan:
    """Compiles what the case needs."""
    with torch.no_grad():
        (q, k, v), options = _rapt_arguments(case, x)
        forward = rapt.plan_forward(q, k, v, stats=case.trains, **options)
        if not case.backward:
            return forward
        out = x.d_out.squeeze(0) if case.lens else x.d_out
        stats = out.new_empty((*out.shape[:-1], 2), dtype=torch.float32)
        if case.dropout:
            options["dropout_state"] = out.new_zeros(2, dtype=torch.int64)
        if x.bias is not None and case.pattern == "table":
            options["d_captured"] = {"table": torch.empty_like(x.bias)}
        else:
            options["d_bias"] = case.bias
        return rapt.plan_backward(out, q, k, v, out, stats=stats, **options)


def _sdpa(backend: SDPBackend, case: Case, x: Inputs) -> Call:
    causal = case.causal and case.len_q > 1
    refuse(
        window=case.window is not None,
        packing=case.lens,
        pages=case.page,
        pattern=case.pattern not in ("", "table"),
        bottom_right_mask=causal and case.len_q != case.len_k,
    )
    q, k, v = (t.transpose(1, 2) for t in (x.q, x.k, x.v))
    grouped, bias = case.heads_q != case.heads_kv, _dense_bias(case, x)

    def call() -> torch.Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, bias(), case.dropout, causal, enable_gqa=grouped
            ).transpose(1, 2)

    return call


def _fa2(case: Case, x: Inputs) -> Call:
    """PyTorch's copy, by the operator that also takes windows and packing."""
    refuse(bias=case.bias, pages=case.page, pattern=case.pattern)
    refuse(second_head_dim=case.dim_qk != case.dim_v)
    longest = (max(case.lens),) * 2 if case.lens else (case.len_q, case.len_k)
    window = {}
    if case.window is not None:
        window = {"window_size_left": case.window, "window_size_right": 0 if case.causal else -1}
    arguments = (
        *_tensors(case, x),
        x.offsets,
        x.offsets,
        *longest,
        case.dropout,
        case.causal,
        False,
    )
    return lambda: _batched(case, torch.ops.aten._flash_attention_forward(*arguments, **window))


def _block_mask(case: Case, x: Inputs) -> Any:
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    if case.pattern.startswith("blocks"):  # a function would be asked about every pair
        blocks = x.pattern.options()
        kept = blocks["block_mask"][None]
        counts, order = kept.sum(-1).int(), kept.int().argsort(dim=-1, descending=True, stable=True)
        lists = torch.zeros_like(counts), order.int(), counts, order.int()
        return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=blocks["block_size"])
    sees, also = visibility(case, x.q.device), x.pattern.sees

    def keeps(b: Any, h: Any, i: Any, j: Any) -> torch.Tensor:
        return sees(i, j) & also(h, i, j) if also else sees(i, j)

    return create_block_mask(keeps, None, None, case.len_q, case.len_k, device=x.q.device)


def flex_options(case: Case, x: Inputs) -> dict[str, Any]:
    options: dict[str, Any] = {"enable_gqa": case.heads_q != case.heads_kv}
    if case.window is not None or case.lens or case.causal or x.pattern.sees:
        options["block_mask"] = _block_mask(case, x)
    if x.bias is not None:
        heads = x.bias.squeeze(0)
        options["score_mod"] = lambda score, b, h, i, j: score + bias_at(case, heads, h, i, j)
    elif change := x.pattern.score:
        options["score_mod"] = lambda score, b, h, i, j: change(score, h, i, j)
    return options


def _flex(case: Case, x: Inputs, backend: str | None = None) -> Call:
    """Only where it is the natural tool, as each case takes it many seconds to compile."""
    from torch.nn.attention import flex_attention

    if case.window is None and not (case.lens or case.bias or case.pattern):
        raise NotImplementedError("is timed only with a window, packing, a bias or a pattern")
    refuse(dropout=case.dropout, pages=case.page)
    options = flex_options(case, x)
    if backend:
        options["kernel_options"] = {"BACKEND": backend}
    elif case.pattern == "blocks-64":  # its tiles may be no larger than the mask's blocks
        options["kernel_options"] = {"BLOCK_M": 64, "BLOCK_N": 64}
    torch.compiler.reset()
    # Backward runs many times on one forward, so it may not reuse that one's buffers.
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
    compiled: Any = torch.compile(flex_attention.flex_attention, dynamic=False)
    q, k, v = (t.transpose(1, 2) for t in (x.q, x.k, x.v))
    return lambda: compiled(q, k, v, **options).transpose(1, 2)


def rapt_flex(case: Case, x: Inputs) -> Call:
    """Rapt with the very functions that FlexAttention is given."""
    if not case.pattern:
        raise NotImplementedError("is timed only with a pattern")
    options = flex_options(case, x)
    q, k, v = (t.transpose(1, 2) for t in (x.q, x.k, x.v))
    return lambda: rapt.flex_attention(q, k, v, **options).transpose(1, 2)


def rapt_mod(case: Case, x: Inputs) -> Call:
    """Rapt with a score function in place of its built-in option."""
    if not (change := x.pattern.score):
        raise NotImplementedError("is timed only beside a built-in change of the scores")
    tensors, options = _rapt_arguments(case, x)
    options = {name: options[name] for name in options.keys() - x.pattern.options().keys()}
    options["score_mod"] = lambda score, b, h, i, j: change(score, h, i, j)
    return lambda: _batched(case, rapt.attention(*tensors, **options))


def flash_attention(version: int, module: ModuleType, case: Case, x: Inputs) -> Call:
    """A flash-attention package of major version 2, 3 or 4."""
    native = ("", "softcap", "alibi") if version == 2 else ("", "softcap")
    if version == 4 and case.pattern not in native and x.q.is_cuda:
        return _flex(case, x, "FLASH")  # which is FlashAttention-4
    refuse(bias=case.bias, dropout=case.dropout and version > 2, pages=case.page and version > 3)
    refuse(pattern=case.pattern not in native)
    options: dict[str, Any] = {"causal": case.causal, **x.pattern.options()}
    if case.window is not None:
        options["window_size"] = (case.window, None if version == 4 else -1)
    if case.page:
        k, v, table = _paged(case, x)
        options["block_table" if version == 2 else "page_table"] = table
        options["cache_seqlens"] = _cached_lengths(case, x)
        return lambda: _batched(case, module.flash_attn_with_kvcache(x.q, k, v, **options))
    if case.decoding and version < 4 and not (case.lens or case.dropout):
        options["cache_seqlens"] = _cached_lengths(case, x)
        return lambda: _batched(case, module.flash_attn_with_kvcache(x.q, x.k, x.v, **options))
    options["deterministic"] = case.deterministic
    if case.dropout:
        options["dropout_p"] = case.dropout
    if case.lens:
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), x.offsets)
        options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(case.lens))
    function = module.flash_attn_varlen_func if case.lens else module.flash_attn_func
    tensors = _tensors(case, x)
    return lambda: _batched(case, function(*tensors, **options))


def real_package(name: str, mark: str = "flash_attn_func") -> ModuleType | None:
    """The installed package if it has the attribute `mark`, unless it is Rapt's stand-in."""
    try:
        module = importlib.import_module(name)
    except ImportError:
        return None
    origin = Path(getattr(module.__spec__, "origin", None) or "")
    is_real = hasattr(module, mark) and Path(rapt.__file__).parent not in origin.parents
    return module if is_real else None


def installed(device: torch.device) -> dict[str, Implementation]:
    """Rapt first, then its peers."""
    found: dict[str, Implementation] = {"rapt": _rapt}
    if device.type == "cpu":
        return found | {"torch": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION)}
    found |= {"rapt-flex": rapt_flex, "rapt-mod": rapt_mod}
    found["cudnn"] = functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION)
    found["fa2"] = _fa2
    found["efficient"] = functools.partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION)
    found["flex"] = _flex
    packages = (
        ("flash-attn", "flash_attn"),
        ("fa3", "flash_attn_interface"),
        ("fa4", "flash_attn.cute"),
    )
    for version, (name, package) in enumerate(packages, 2):
        if module := real_package(package):
            found[name] = functools.partial(flash_attention, version, module)
    return found
