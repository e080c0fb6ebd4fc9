"""Which stack the tests are running on."""

from importlib import metadata

try:
    NEMO = metadata.version("nemo_toolkit")
except metadata.PackageNotFoundError:
    NEMO = ""

GPT_MODULES = {
    "1": ["nemo.collections.nlp.models.language_modeling.megatron_gpt_model"],
    "2": ["nemo.collections.llm"],
}.get(NEMO[:1], [])
