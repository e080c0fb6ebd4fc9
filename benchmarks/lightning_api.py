"""Lightning's classes, from the tree that this stack's NeMo uses: `lightning.pytorch` wherever it is installed."""

import importlib
import importlib.util
from typing import Any

pl = importlib.import_module("lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning")


def __getattr__(name: str) -> Any:
    for module in (pl, pl.callbacks, pl.loggers):
        if not name.startswith("_") and hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(name)
