"""torch, imported on first use: patches are declared in processes that have not loaded it, or do not have it."""

import importlib
import sys
from typing import TYPE_CHECKING, Any


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        found = getattr(sys.modules.get("torch") or importlib.import_module("torch"), name)
        if isinstance(found, type) or not callable(found):  # not a function, which a tool may yet replace
            setattr(self, name, found)
        return found


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyTorch()

__all__ = ["torch"]
