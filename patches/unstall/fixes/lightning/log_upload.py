"""`self.log` copies a number or CPU tensor to the device, and that copy waits for all the work queued before it.

We hand it a device tensor that a kernel fills. Its value, dtype and device are those that stock would make.
"""

from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.device.scalars import upload
from unstall.engine import Patch, Target
from unstall.fixes.lightning import LIGHTNING, SOURCE


def _to_tensor(original: Callable[..., Any], module: Any, value: Any, name: str) -> Any:
    if module.device.type == "cuda":
        tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value, device="cpu")
        if tensor.device.type == "cpu" and tensor.numel() == 1:
            value = upload(tensor, module.device)
    return original(module, value, name)


PATCH = Patch(
    name="log_upload",
    why="`self.log` of a number or CPU tensor waits for the stream.",
    library=LIGHTNING,
    targets=(
        Target("pytorch_lightning.core.module:LightningModule._LightningModule__to_tensor", _to_tensor, "c29865ae409d"),
    ),
    upstream=f"{SOURCE}/pytorch/core/module.py#L615",
    drop_when="Lightning keeps logged numbers on the host",
)
