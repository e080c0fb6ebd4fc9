"""Emulated GPUs for PyTorch's real CUDA build. Start a program with `nullgpu -- COMMAND`; control it from here."""

from nullgpu.control import finish_queued_work, set_grace, set_kernel_time, set_values, wedge_next_collective
from nullgpu.errors import NullGpuError, UnsupportedOperator
from nullgpu.waits import Wait, next_step, record_waits

__all__ = [
    "NullGpuError",
    "UnsupportedOperator",
    "Wait",
    "finish_queued_work",
    "next_step",
    "record_waits",
    "set_grace",
    "set_kernel_time",
    "set_values",
    "wedge_next_collective",
]
