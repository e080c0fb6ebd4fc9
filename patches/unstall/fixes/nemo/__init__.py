"""Patches for NVIDIA NeMo."""

from unstall.engine import Library

NEMO = Library(("nemo",), ">=1.21,<3.1")
NEMO_2 = ">=2,<3"  # the releases that have nemo.lightning
WITH_NLP_GPT = "<2.6"  # those that have the Megatron models of nemo.collections.nlp
SOURCE = "https://github.com/NVIDIA/NeMo/blob/v1.21.0/nemo"
SOURCE_2 = SOURCE.replace("1.21.0", "2.7.3")
MODELS = "nemo.collections.nlp.models.language_modeling"
SAVER = "nemo.utils.callbacks.nemo_model_checkpoint:NeMoModelCheckpoint"
