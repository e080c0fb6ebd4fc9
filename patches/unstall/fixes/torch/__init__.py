"""Patches for torch.distributed."""

from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Library

TORCH = Library(("torch",), ">=2.0,<3")
SOURCE = "https://github.com/pytorch/pytorch/blob/v2.1.2/torch"
# Makes every process group. torch looks it up at each call, so a wrapper also catches early aliases of `new_group`.
NEW_GROUP = ".distributed.distributed_c10d:_new_process_group_helper"


def is_nccl(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """For the arguments of NEW_GROUP. With no backend named, torch uses NCCL for CUDA tensors."""
    backend = str(arguments[3] if len(arguments) > 3 else keywords.get("backend"))
    return "nccl" in backend or (backend == "undefined" and torch.cuda.is_available())
