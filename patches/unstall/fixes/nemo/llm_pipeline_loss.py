"""In NeMo 2, a pipeline stage that computes no loss copies a zero to the device each step, and that copy waits.

The line is deep inside a long method. We give its module a `torch` whose `tensor` makes a lone number with a kernel.
"""

from types import ModuleType
from typing import Any

from unstall.device.scalars import upload
from unstall.engine import Patch, Target
from unstall.fixes.nemo import NEMO, NEMO_2, SOURCE_2


class _TorchWithQuietScalars:
    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torch, name)

    def tensor(self, data: Any, **options: Any) -> Any:
        if type(data) is float and options.keys() == {"device"} and options["device"] is not None:
            return upload(self._torch.tensor(data, device="cpu"), options["device"])
        return self._torch.tensor(data, **options)


PATCH = Patch(
    name="llm_pipeline_loss",
    layer="never_block",
    why="In NeMo 2, every pipeline stage but the last uploads a zero loss.",
    does="Makes a `nemo.lightning` pipeline stage's zero loss on the device.",
    library=NEMO,
    needed_in=NEMO_2,
    targets=(Target("nemo.lightning.megatron_parallel:torch", substitute=_TorchWithQuietScalars),),
    upstream=f"{SOURCE_2}/lightning/megatron_parallel.py#L348",
    drop_when="NeMo makes the zero on the device",
)
