"""The platform that cpu_platform.py names. vLLM cannot be imported while it looks for plugins."""

from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # selects the model runner that needs no Triton

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        executor = vllm_config.parallel_config.distributed_executor_backend
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        chunks = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        caches_prefixes = cache.enable_prefix_caching
        super().check_and_update_config(vllm_config)
        if vllm_config.model_config is not None and vllm_config.model_config.use_mla:
            # The stock class turns these off, for the sake of its own kernels.
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunks
            cache.enable_prefix_caching = caches_prefixes
        vllm_config.parallel_config.distributed_executor_backend = executor
        vllm_config.parallel_config.worker_cls = "cpu_worker.Worker"
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As on a GPU. The stock class ignores the choice."""
        from vllm.platforms.interface import DeviceCapability

        reasons = selected_backend.get_class().validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        """As on a GPU, too."""
        from vllm.config import get_current_vllm_config

        return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()
