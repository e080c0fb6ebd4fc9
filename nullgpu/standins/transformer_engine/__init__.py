"""nullgpu's plain-torch stand-in for the Transformer Engine layers in megatron-core's GPT. It has no fp8."""

from transformer_engine import pytorch

__all__ = ["pytorch"]
