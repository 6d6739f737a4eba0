"""Attention back ends for inference engines. Each engine calls its function here as a plugin."""

import logging

__all__ = ["register_sglang", "register_vllm"]

_logger = logging.getLogger("rapt")


def register_vllm() -> None:
    """Makes Rapt the back end behind `--attention-backend CUSTOM`.

    vLLM calls this in every process, whatever back end is chosen. So it names the class without
    importing it, and leaves alone a vLLM that has no such registry.
    """
    path = f"{__name__}.vllm.ModelsBackend"
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        # A name of Rapt's own could not be unpickled in the engine's processes.
        custom = AttentionBackendEnum.CUSTOM
        taken_by = custom.get_path() if custom.is_overridden() else path
        if taken_by == path:
            register_backend(custom, path)
    except (ImportError, AttributeError, TypeError) as error:
        _logger.warning("Rapt's back end is not available in this version of vLLM: %s", error)
        return
    if taken_by != path:
        _logger.warning("vLLM's CUSTOM back end stays %s; VLLM_PLUGINS=rapt picks Rapt", taken_by)


def _make_sglang_backend(runner: object) -> object:
    from .sglang import RaptBackend

    return RaptBackend(runner)


def register_sglang() -> None:
    """Adds `--attention-backend rapt`. SGLang logs a plugin's error, and carries on."""
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    register_attention_backend("rapt")(_make_sglang_backend)
    add_attention_backend_choices(["rapt"])
