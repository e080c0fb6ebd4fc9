"""Switch emulation on in a process that `nullgpu` started, at the moment it imports torch."""

import importlib.util
import math
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

from nullgpu import control, library
from nullgpu.errors import NullGpuError


def environment(devices: int, values: bool = True, kernel_time: float = 0, grace: float = math.inf) -> dict[str, str]:
    """The variables that put child processes on emulated GPUs. The job lasts as long as the calling process."""
    search_path = [os.path.join(os.path.dirname(__file__), "boot"), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "NULLGPU_DEVICES": str(devices),
        "NULLGPU_VALUES": str(int(values)),
        "NULLGPU_KERNEL_TIME": str(kernel_time),
        "NULLGPU_GRACE": str(grace),
        "NULLGPU_JOB_PID": str(os.getpid()),
        "PYTORCH_JIT": "0",  # TorchScript's fused kernels bypass the dispatcher, where values are computed
        "USE_PYTORCH_KERNEL_CACHE": "0",  # keep kernels built for our fake device out of the user's cache
    }


def install() -> None:
    sys.meta_path.insert(0, _TorchFinder())
    sys.path.append(os.path.join(os.path.dirname(__file__), "standins"))  # last, so a real package wins


class _TorchFinder:
    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.origin is not None:
            spec.loader = _TorchLoader(name, spec.origin)
        return spec


class _TorchLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        try:
            library.load()
        except NullGpuError as error:
            raise SystemExit(f"nullgpu: {error}") from None
        _apply_settings()
        super().exec_module(module)

        from nullgpu import torch_setup

        torch_setup.emulate()


def _apply_settings() -> None:
    devices = int(os.environ["NULLGPU_DEVICES"])
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        devices = len({name for name in visible.split(",") if name.strip().isdigit() and int(name) < devices})
    library.native().nullgpu_set_devices(devices)
    control.set_values(os.environ["NULLGPU_VALUES"] == "1")
    control.set_kernel_time(float(os.environ["NULLGPU_KERNEL_TIME"]))
    control.set_grace(float(os.environ["NULLGPU_GRACE"]))
