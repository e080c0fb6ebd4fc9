"""Calls into the CUDA runtime that release the GIL.

torch holds the GIL while it queries an event or a stream, and a query can block while another thread holds the driver's
lock. Made from a thread of ours, it would then freeze the whole rank's Python.
"""

import ctypes
import functools
from typing import Any

from unstall.device.lazy_torch import torch

_SUCCESS, _NOT_READY = 0, 600


class DeviceError(RuntimeError):
    """The device reports a fault, such as an uncorrectable ECC error."""


@functools.cache
def _runtime() -> ctypes.CDLL | None:
    """The runtime that torch has loaded. None for a build that links it statically, where torch's own calls must do."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "cudaEventQuery"):
        return None
    process.cudaGetErrorString.restype = ctypes.c_char_p
    return process


def use_device(index: int) -> None:
    """For a new thread, which would otherwise make a context on GPU 0."""
    runtime = _runtime()
    if runtime is None:
        torch.cuda.set_device(index)
    else:
        _is_ready(runtime, runtime.cudaSetDevice(index))


def has_passed(event: Any) -> bool:
    runtime = _runtime()
    if runtime is None:
        return bool(event.query())
    return _is_ready(runtime, runtime.cudaEventQuery(ctypes.c_void_p(event.cuda_event)))


def is_idle(stream: Any) -> bool:
    runtime = _runtime()
    if runtime is None:
        return bool(stream.query())
    return _is_ready(runtime, runtime.cudaStreamQuery(ctypes.c_void_p(stream.cuda_stream)))


def wait_for_device() -> None:
    """Wait for all the current device's streams. An error is left for torch's next call to raise, in its own words."""
    runtime = _runtime()
    if runtime is not None:
        runtime.cudaDeviceSynchronize()


def _is_ready(runtime: ctypes.CDLL, status: int) -> bool:
    if status not in (_SUCCESS, _NOT_READY):
        raise DeviceError(f"CUDA error: {runtime.cudaGetErrorString(status).decode()}")
    return status == _SUCCESS
