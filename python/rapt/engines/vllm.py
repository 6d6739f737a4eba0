"""Rapt as an attention back end of vLLM 0.36: `vllm serve MODEL --attention-backend CUSTOM`."""

from __future__ import annotations

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor

import rapt

from ._layer import Cache, Layer, Step

try:
    from vllm import envs
    from vllm.config import get_current_vllm_config_or_none
    from vllm.distributed.parallel_state import get_dcp_group, get_dcp_world_size_and_rank
    from vllm.platforms import current_platform
    from vllm.v1.attention.backend import (
        AttentionBackend,
        AttentionCGSupport,
        AttentionImpl,
        AttentionMetadataBuilder,
        AttentionType,
    )
    from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges, get_dcp_local_seq_lens
except ImportError as error:
    raise ImportError(f"Rapt's back end needs vLLM 0.36: {error}") from error

_LARGEST_HEAD = 512
_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


def _yes() -> bool:
    return True


class RaptBackend(AttentionBackend):
    """For models without latent attention. vLLM refuses the rest by name: sparse attention, a
    prefix beside a window, and prefill context parallelism."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False

    supports_sink = staticmethod(_yes)
    supports_sliding_window = staticmethod(_yes)
    supports_mm_prefix = staticmethod(_yes)
    supports_non_causal = staticmethod(_yes)
    supports_batch_invariance = staticmethod(_yes)
    supports_per_head_quant_scales = staticmethod(_yes)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[RaptImpl]:
        return RaptImpl

    @staticmethod
    def get_builder_cls() -> type[RaptBuilder]:
        return RaptBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_WITHOUT_CACHE)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _LARGEST_HEAD

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= _LARGEST_HEAD

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *rest: Any, **more: Any
    ) -> str | None:
        if kv_cache_dtype in (None, "auto", str(dtype).removeprefix("torch.")):
            return None
        if str(kv_cache_dtype).startswith("fp8") and dtype != torch.float32:
            return None
        return f"Rapt cannot run a {dtype} model over a {kv_cache_dtype} cache"


def __getattr__(name: str) -> type[AttentionBackend]:
    """`ModelsBackend` is the class for the model that vLLM is building. A plugin gets one name, and
    vLLM wants a class each for plain, latent and sparse attention."""
    if name != "ModelsBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    if model is None or not model.use_mla:
        return RaptBackend
    from .vllm_latent import RaptLatentBackend, RaptSparseBackend

    is_sparse = getattr(model.hf_text_config, "index_topk", None) is not None
    return RaptSparseBackend if is_sparse else RaptLatentBackend


def step_of(common: Any, **more: Any) -> Step:
    """From what vLLM tells every back end about a batch."""
    return Step(
        query_start_loc=common.query_start_loc,
        seq_lens=common.seq_lens,
        block_table=common.block_table_tensor,
        max_query_len=common.max_query_len,
        max_seq_len=common.max_seq_len,
        num_actual_tokens=common.num_actual_tokens,
        causal=common.causal,
        slot_mapping=common.slot_mapping,
        **more,
    )


def _shared_prefix(vllm_config: Any) -> int:
    """The user states it, since vLLM finds no common prefix, and a graph could not follow one."""
    settings = vllm_config.additional_config
    tokens = settings.get("rapt_shared_prefix", 0) if isinstance(settings, dict) else 0
    if type(tokens) is not int or tokens < 0:
        raise ValueError(f"rapt_shared_prefix is {tokens!r}; it must be a number of tokens")
    return tokens


class RaptBuilder(AttentionMetadataBuilder):
    # Rapt reads every length on the device, and the maximum lengths are only hints.
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_update_block_table = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.ranks, self.rank = get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded)
        self.supports_draft_decode_metadata_update = self.ranks == 1
        self.shared_prefix = _shared_prefix(vllm_config) // self.ranks
        if self.ranks > 1:  # a graph needs them at one address
            largest_graph = vllm_config.compilation_config.max_cudagraph_capture_size or 0
            rows = max(vllm_config.scheduler_config.max_num_seqs, largest_graph)
            self.context_lens = torch.zeros(rows, dtype=torch.int32, device=device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """Only a step with spans runs the kernel that knows them, and a graph could not switch."""
        if vllm_config.model_config.is_mm_prefix_lm:
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return cls._cudagraph_support

    def _spans(self, common: Any) -> dict[str, Any]:
        if not common.mm_req_doc_ranges:
            return {}
        spans = torch.empty(common.num_actual_tokens, 2, dtype=torch.int32, device="cpu")
        host = common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound
        rows = fill_mm_prefix_query_ranges(spans.numpy(), common.mm_req_doc_ranges, *host)
        if not rows:
            return {}
        firsts, ends = spans[:rows].unbind(1)
        has_later_keys = common.max_query_len > 1
        return {
            "span_ends": ends.to(self.device) if has_later_keys else None,
            "longest_span": int((ends - firsts).max()) + 1,
        }

    def _context_lens(self, common: Any) -> Tensor | None:
        if self.ranks == 1:
            return None
        earlier = (common.seq_lens - common.query_start_loc.diff()).clamp(min=0)
        run = self.vllm_config.parallel_config.cp_kv_cache_interleave_size
        share = get_dcp_local_seq_lens(earlier, self.ranks, self.rank, run)
        self.context_lens.zero_()
        return self.context_lens[: len(share)].copy_(share)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        return step_of(
            common,
            context_lens=self._context_lens(common),
            shared_prefix=self.shared_prefix,
            **self._spans(common),
        )

    def update_block_table(self, metadata: Step, blk_table: Tensor, slot_mapping: Tensor) -> Step:
        metadata = copy.copy(metadata)
        metadata.block_table, metadata.slot_mapping = blk_table, slot_mapping
        return metadata

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """Nothing is derived from the lengths, which vLLM advances in place."""


class RaptImpl(AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.sinks = head_size, float(scale), sinks
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.layer = Layer(
            self.scale,
            reach=None if sliding_window is None else sliding_window - 1,
            softcap=logits_soft_cap,
            alibi_slopes=slopes,
            sinks=sinks,
            invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )

    def _cache(self, layer: Any, kv_cache: Tensor) -> Cache:
        if kv_cache.dtype == torch.uint8:
            kv_cache = kv_cache.view(current_platform.fp8_dtype())
        return Cache.side_by_side(kv_cache, self.head_size, layer._k_scale, layer._v_scale)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type not in _WITHOUT_CACHE and kv_cache.numel():  # empty while profiling
            self._cache(layer, kv_cache).store(key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise rapt.UnsupportedError("Rapt does not quantise its output")
        step = attn_metadata
        if step is None:  # vLLM is measuring its memory
            return output.zero_()
        rows = slice(step.num_actual_tokens)
        q, out = query[rows], output[rows]
        if self.attn_type in _WITHOUT_CACHE:
            self.layer.encode(q, key[rows], value[rows], step, out)
        elif step.longest_span and self.attn_type == AttentionType.DECODER and layer.use_mm_prefix:
            cuts = getattr(layer, "mm_prefix_clamp_sliding_window", False)
            self.layer.attend_in_spans(q, self._cache(layer, kv_cache), step, out, cuts)
        elif step.context_lens is None:
            self.layer.attend(q, self._cache(layer, kv_cache), step, out)
        elif self.attn_type == AttentionType.DECODER and self.kv_sharing_target_layer_name is None:
            cache = self._cache(layer, kv_cache)
            self.layer.attend_across(get_dcp_group(), q, key[rows], value[rows], cache, step, out)
        else:
            raise rapt.UnsupportedError(
                "Rapt cannot combine context parallelism with cross-attention or a shared cache"
            )
        return output
