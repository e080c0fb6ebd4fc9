"""Patches for megatron-core. They act only under NeMo 2, whose use of the results is known."""

SOURCE = "https://github.com/NVIDIA/Megatron-LM/blob/core_v0.15.3/megatron/core"
