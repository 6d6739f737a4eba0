"""Rapt as an attention implementation of Hugging Face transformers.

rapt.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="rapt")
"""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attention_forward
from ._mask import make_mask
from ._models import NAME, watch_models

__all__ = ["attention_forward", "make_mask", "register"]


def register() -> None:
    """Makes `attn_implementation="rapt"` available. Calling it again does no harm."""
    AttentionInterface.register(NAME, attention_forward)
    # Without a mask function, transformers drops the padding mask in silence.
    AttentionMaskInterface.register(NAME, make_mask)
    watch_models()
