"""Patches for NVIDIA NeMo."""

from unstall.engine import Library

NEMO = Library("nemo", ">=1.21,<1.22")
SOURCE = "https://github.com/NVIDIA/NeMo/blob/v1.21.0/nemo"
MODELS = "nemo.collections.nlp.models.language_modeling"
