"""`self.log` copies a number (in 2.0, a CPU tensor too) to the device, and that copy waits for all the work before it.

We let Lightning make its tensor on the host, and have a kernel fill a twin on the device.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.device.scalars import upload
from unstall.engine import Patch
from unstall.engine.fit import is_in, loaded_version
from unstall.fixes.lightning import LIGHTNING, SOURCE
from unstall.fixes.reviewed import reviewed

_ON_HOST = SimpleNamespace(device="cpu")


@functools.cache
def _moves_cpu_tensors(module_name: str) -> bool:
    return is_in(loaded_version(module_name.removesuffix(".core.module")), "<2.1")


def _to_tensor(original: Callable[..., Any], module: Any, value: Any, name: str) -> Any:
    is_number = not isinstance(value, torch.Tensor)
    if module.device.type == "cuda" and (is_number or (value.is_cpu and _moves_cpu_tensors(original.__module__))):
        return upload(original(_ON_HOST, value, name), module.device)  # Lightning picks the dtype, which varies
    return original(module, value, name)


PATCH = Patch(
    name="log_upload",
    why="`self.log` of a number or CPU tensor waits for the stream.",
    library=LIGHTNING,
    targets=(reviewed(".core.module:LightningModule._LightningModule__to_tensor", _to_tensor),),
    upstream=f"{SOURCE}/pytorch/core/module.py#L615",
    drop_when="Lightning keeps logged numbers on the host",
)
