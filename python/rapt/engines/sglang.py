"""Rapt as an attention back end of SGLang 1.0: `--attention-backend rapt`.

It has run on SGLang's own cache pools and layers on a CPU, and never in a server or on a GPU.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NoReturn

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

import rapt

from ._layer import Cache, Layer, Step

_MODES = {"EXTEND", "DECODE", "MIXED", "IDLE", "SPLIT_PREFILL"}
_CACHE_TYPES = {"auto", "bf16", "bfloat16", "fp8_e4m3"}
# A graph's batch is rounded up, and may have more rows than there are requests.
_SPARE_ROWS = 1024


def _refuse_any(features: dict[str, object]) -> None:
    for feature, is_used in features.items():
        if is_used:
            _refuse(feature)


def _refuse(feature: str) -> NoReturn:
    raise rapt.UnsupportedError(f"Rapt's SGLang back end does not support {feature}")


class RaptBackend(AttentionBackend):
    """SGLang's table lists each request's slots, which Rapt reads in place as pages of one."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self.chunk = runner.attention_chunk_size
        parallel, cache_type = get_parallel(), runner.kv_cache_dtype_str
        _refuse_any(
            {
                "MLA": runner.use_mla_backend,
                "cross-attention": runner.model_config.is_encoder_decoder,
                "speculative decoding": not runner.spec_algorithm.is_none(),
                "context parallelism": parallel.attn_cp_size > 1 or parallel.dcp_size > 1,
                f"a {cache_type} cache": cache_type not in _CACHE_TYPES,
                "a unified memory pool": self.runner_ids.is_translating,
                "a separate pool for windows; pass --disable-hybrid-swa-memory": (
                    self.kv_layers.routes_to(IdSpaceKind.SLIDING_WINDOW)
                ),
            }
        )
        # Every graph reads these, so they never move.
        table = self.req_to_token_pool.req_to_token
        self.offsets, self.lengths, self.rows = table.new_zeros(3, len(table) + _SPARE_ROWS)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Graphs use the same buffers as other steps."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        batch, mode = forward_batch.batch_size, forward_batch.forward_mode
        if mode.name not in _MODES:
            _refuse(f"the forward mode {mode.name}")
        offsets, longest = self.offsets[: batch + 1], 1
        if mode.is_decode_or_idle():
            torch.arange(batch + 1, out=offsets)
        else:
            offsets[1:] = forward_batch.extend_seq_lens[:batch].cumsum(0)
            longest = max(forward_batch.extend_seq_lens_cpu, default=1)
        table = self.req_to_token_pool.req_to_token
        self.forward_metadata = Step(
            query_start_loc=offsets,
            seq_lens=self.lengths[:batch].copy_(forward_batch.seq_lens[:batch]),
            block_table=table,
            table_rows=self.rows[:batch].copy_(forward_batch.req_pool_indices[:batch]),
            max_query_len=longest,
            max_seq_len=table.shape[1],
        )

    def _layer(self, layer: Any, sinks: Tensor | None) -> Layer:
        _refuse_any(
            {
                "a temperature by position": layer.xai_temperature_len > 0,
                "a window anchored at the start": layer.window_anchor_at_start,
                f"the position encoding {layer.pos_encoding_mode}": layer.pos_encoding_mode
                != "NONE",
                f"capping by {layer.logit_capping_method}": layer.logit_capping_method != "tanh",
            }
        )
        return Layer(
            layer.scaling,
            reach=layer.sliding_window_size if layer.sliding_window_size >= 0 else None,
            chunk=self.chunk if layer.use_irope else None,
            softcap=layer.logit_cap,
            sinks=sinks,
        )

    def _cache(self, layer: Any) -> Cache:
        k, v = self.kv_layers.read(layer.layer_id).kv()
        if k.ndim != 3:
            _refuse("a cache that is not (slots, heads, dim)")
        factors = (layer.k_scale, layer.v_scale) if k.element_size() == 1 else ()
        return Cache(k[:, None], v[:, None], *factors)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        _refuse_any({f"the argument {name}": value is not None for name, value in others.items()})
        attention, cache = self._layer(layer, sinks), self._cache(layer)
        if save_kv_cache and k is not None:
            slots = KVWriteLoc.for_layer(forward_batch, layer)
            store = self.kv_layers.layer(layer.layer_id).store
            store(layer, slots, k, v, cache.k_descale, cache.v_descale)
        step = replace(self.forward_metadata, causal=layer.attn_type == AttentionType.DECODER)
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        out = q.new_empty(*q.shape[:2], layer.v_head_dim, dtype=layer.out_dtype)
        attention.attend(q, cache, step, out)
        return out.flatten(1)

    forward_decode = forward_extend
