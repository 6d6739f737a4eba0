"""Rapt's back ends for vLLM's models with latent attention, dense and sparse.

The cache holds one row for each token. vLLM folds the keys' projection into the queries, so that
all heads attend to those rows. Only a dense model's prompts attend to expanded keys.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

import rapt

from ._layer import Cache, Layer, Step
from .vllm import RaptBackend, step_of

# isort: split
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    MLAAttentionImpl,
)
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)

_DEEPSEEK_ROWS = "fp8_ds_mla"
_WIDEST_ROW = 576
# What vLLM tells a sparse layer that does not bear on its result. Anything else is refused.
_IDLE_ARGUMENTS = {"num_kv_heads", "attn_type", "kv_sharing_target_layer_name", "kv_b_proj"}
_IDLE_ARGUMENTS |= {"q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim"}
_IDLE_ARGUMENTS |= {"v_head_dim", "index_group_builder"}


class RaptLatentBackend(AttentionBackend):
    """vLLM refuses the rest by name: windows, sinks, context parallelism and batch invariance."""

    supported_dtypes: ClassVar = RaptBackend.supported_dtypes
    supported_kv_cache_dtypes: ClassVar = [*RaptBackend.supported_kv_cache_dtypes, _DEEPSEEK_ROWS]
    get_name = staticmethod(RaptBackend.get_name)
    supports_compute_capability = staticmethod(RaptBackend.supports_compute_capability)

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def get_impl_cls(cls) -> type[MLAAttentionImpl]:
        return SparseImpl if cls.is_sparse() else DenseImpl

    @classmethod
    def get_builder_cls(cls) -> type[AttentionMetadataBuilder]:
        return SparseBuilder if cls.is_sparse() else DenseBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [320, 512, _WIDEST_ROW]

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *rest: Any, **more: Any
    ) -> str | None:
        if kv_cache_dtype == _DEEPSEEK_ROWS and (head_size, dtype) != (_WIDEST_ROW, torch.bfloat16):
            return f"Rapt takes {_DEEPSEEK_ROWS} only in a bfloat16 model with rows of 576"
        return RaptBackend.supports_combination(head_size, dtype, kv_cache_dtype)


class RaptSparseBackend(RaptLatentBackend):
    @classmethod
    def is_sparse(cls) -> bool:
        return True


class _OverLatents:
    """What both kinds of layer do with the cache."""

    supports_dcp = supports_pcp = False
    scale: float
    kv_lora_rank: int
    kv_cache_dtype: str

    def _cache(self, kv_cache: Tensor, scale: Tensor) -> Cache:
        rows = kv_cache.unsqueeze(2)
        if self.kv_cache_dtype == _DEEPSEEK_ROWS:
            return Cache(rows.view(torch.uint8), rows.view(torch.uint8))
        if rows.element_size() > 1:
            return Cache(rows, rows[..., : self.kv_lora_rank])
        rows = rows.view(current_platform.fp8_dtype())
        return Cache(rows, rows[..., : self.kv_lora_rank], scale, scale)

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():  # empty while profiling
            slots, cache = slot_mapping.flatten(), self._cache(kv_cache, k_scale)
            rows = torch.cat((kv_c_normed, k_pe.flatten(1)), -1)[: len(slots), None]
            rapt.store(rows, None, cache.k, None, slots, k_descale=cache.k_descale)

    def _attend(
        self, q: Any, kv_cache: Tensor, step: Step, layer: Any, chosen: Tensor | None = None
    ) -> tuple[Tensor, None]:
        """`q` may come as its latent part and its rotary part."""
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        out = q.new_empty(*q.shape[:2], self.kv_lora_rank)
        lists = None if chosen is None else chosen[: len(q), None]
        Layer(self.scale).attend(q, self._cache(kv_cache, layer._k_scale), step, out, lists)
        return out, None


class DenseBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = 16  # so few queries would not repay expanding the keys


class DenseImpl(_OverLatents, MLACommonImpl):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.scale, self.supports_quant_query_input = float(self.scale), False
        # The layer reads this next. A choice of the user's, or another plugin's, stands.
        config, custom = get_current_vllm_config().attention_config, MLAPrefillBackendEnum.CUSTOM
        if not custom.is_overridden():
            register_mla_prefill_backend(custom, f"{__name__}.Prefill")
        if config.mla_prefill_backend is None and custom.get_class() is Prefill:
            config.mla_prefill_backend = custom

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        decode = attn_metadata.decode
        step = Step(
            query_start_loc=attn_metadata.query_start_loc[: attn_metadata.num_decodes + 1],
            seq_lens=decode.seq_lens,
            block_table=decode.block_table,
            max_query_len=min(attn_metadata.max_query_len, DenseBuilder.reorder_batch_threshold),
            max_seq_len=attn_metadata.max_seq_len,
        )
        return self._attend(q, kv_c_and_k_pe_cache, step, layer)


class Prefill(MLAPrefillBackend):
    """Prompts over their expanded keys: first the new ones, then the cached ones in chunks."""

    supported_dtypes: ClassVar = RaptBackend.supported_dtypes
    get_name = staticmethod(RaptBackend.get_name)

    def _attend(self, inputs: tuple[Tensor, ...], out: Tensor | None, **options: Any) -> Any:
        """vLLM's LSE is (heads, tokens)."""
        made = rapt.forward(*inputs, out=True if out is None else out, scale=self.scale, **options)
        return made.out if made.lse is None else (made.out, made.lse.T)

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise rapt.UnsupportedError("Rapt does not quantise its output")
        prompts = self._prefill_metadata
        packing = dict.fromkeys(("q_offsets", "k_offsets"), prompts.query_start_loc)
        packing |= dict.fromkeys(("max_q_length", "max_k_length"), prompts.max_query_len)
        return self._attend((q, k, v), out, causal=True, lse=return_softmax_lse, **packing)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        packing = {"q_offsets": chunk.query_start_loc, "max_q_length": chunk.max_query_len}
        packing |= {"k_offsets": chunk.cu_seq_lens, "max_k_length": chunk.max_seq_len}
        return self._attend((q, k, v), out, lse=True, **packing)


@dataclass
class SparseStep(Step):
    """To vLLM's layer, every token is one that decodes: a prompt's tokens have lists too."""

    num_decodes: int = 0
    num_decode_tokens: int = 0
    num_prefills: int = 0
    prefill: None = None
    shardq: None = None


class SparseBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> SparseStep:
        common = common_attn_metadata
        return SparseStep(
            **vars(step_of(common)),
            num_decodes=common.num_reqs,
            num_decode_tokens=common.num_actual_tokens,
        )


class SparseImpl(_OverLatents, MLAAttentionImpl):
    """The indexer's lists number each request's own tokens, as Rapt's do."""

    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        *,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        indexer: Any = None,
        topk_indices_buffer: Tensor | None = None,
        **others: Any,
    ) -> None:
        for name in others.keys() - _IDLE_ARGUMENTS:
            if others[name] is not None:
                raise rapt.UnsupportedError(f"Rapt's sparse latent attention does not take {name}")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype, self.kv_lora_rank = kv_cache_dtype, kv_lora_rank
        # A layer with no indexer of its own reads an earlier layer's lists.
        own = topk_indices_buffer
        self.topk_indices_buffer = indexer.topk_indices_buffer if own is None else own

    def record_logical_topk_ready(self) -> None:
        """From here on, other back ends turn the lists into slots."""

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: SparseStep, layer: Any
    ) -> tuple[Tensor, None]:
        return self._attend(q, kv_c_and_k_pe_cache, attn_metadata, layer, self.topk_indices_buffer)
