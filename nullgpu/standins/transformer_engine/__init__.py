"""nullgpu's stand-in for Transformer Engine: enough for megatron-core to import, and no working layer."""

from transformer_engine import pytorch

__all__ = ["pytorch"]
