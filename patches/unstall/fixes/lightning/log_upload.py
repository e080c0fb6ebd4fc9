"""`self.log` copies a number (in 2.0, a CPU tensor too) to the device, and that copy waits for all the work before it.

We have a kernel fill in the value on the device instead.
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
_EXACT_IN_A_DOUBLE = 2**53
_dtypes: dict[tuple[Any, ...], Any] = {}


@functools.cache
def _moves_cpu_tensors(module_name: str) -> bool:
    return is_in(loaded_version(module_name.removesuffix(".core.module")), "<2.1")


def _to_tensor(original: Callable[..., Any], module: Any, value: Any, name: str) -> Any:
    device = module.device
    if device.type != "cuda":
        return original(module, value, name)
    if not isinstance(value, torch.Tensor):
        if dtype := _plain_dtype(original, value, name):
            return torch.full((), value, dtype=dtype, device=device)
    elif not (value.is_cpu and _moves_cpu_tensors(original.__module__)):
        if value.dim() == 0 and value.device == device:  # nothing to move, check or squeeze
            return (value.detach() if value.requires_grad else value).clone()
        return original(module, value, name)
    return upload(original(_ON_HOST, value, name), device)


def _plain_dtype(original: Callable[..., Any], number: Any, name: str) -> Any:
    """The dtype that Lightning picks, which varies by release. None unless a kernel would round the number alike."""
    if not (isinstance(number, int | float) and abs(number) < _EXACT_IN_A_DOUBLE):
        return None
    kind = original, type(number), torch.get_default_dtype()
    if kind not in _dtypes:
        dtype = original(_ON_HOST, number, name).dtype
        _dtypes[kind] = dtype if dtype in (torch.float32, torch.float64, torch.int64) else None
    return _dtypes[kind]


PATCH = Patch(
    name="log_upload",
    layer="never_block",
    why="`self.log` of a number or CPU tensor waits for the stream.",
    does="Makes a number that `self.log` gets on the device, with no wait.",
    library=LIGHTNING,
    targets=(reviewed(".core.module:LightningModule._LightningModule__to_tensor", _to_tensor),),
    upstream=f"{SOURCE}/pytorch/core/module.py#L615",
    drop_when="Lightning keeps logged numbers on the host",
)
