"""Xid events, ECC errors and lost GPUs, from the driver's own library. Any call here may block for ever."""

import ctypes
from collections.abc import Iterable
from typing import Any

SONAME = "libnvidia-ml.so.1"
# From nvml.h.
_SUCCESS, _GPU_IS_LOST = 0, 15
_XID_EVENTS = 0x8
_ECC_KINDS = {"corrected": 0, "uncorrected": 1}
_SINCE_THE_DRIVER_LOADED = 0

_FELL_OFF_THE_BUS = 79
_MOST_EVENTS_A_LOOK = 1000


class _Event(ctypes.Structure):
    """nvmlEventData_t"""

    _fields_ = (
        ("device", ctypes.c_void_p),
        ("type", ctypes.c_ulonglong),
        ("xid", ctypes.c_ulonglong),
        ("instances", ctypes.c_uint * 2),
    )


class Gpus:
    """A GPU is watched from the first `look` that names it. The driver queues its events, so nothing polls."""

    def __init__(self, library: str = SONAME) -> None:
        self._library = library
        self._nvml: ctypes.CDLL | None = None
        self._watched: dict[str, _Gpu] = {}

    def look(self, bus_ids: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Return what has gone wrong, for those GPUs on which something has. Nothing if NVML is not there."""
        try:
            self._nvml = self._nvml or _open(self._library)
            for bus_id in set(bus_ids) - self._watched.keys():
                self._watched[bus_id] = _Gpu(self._nvml, bus_id)
            found = {bus_id: gpu.look() for bus_id, gpu in self._watched.items()}
        except (OSError, AttributeError):  # or it lacks a function, as before driver 450
            return {}
        return {bus_id: faults for bus_id, faults in found.items() if any(faults.values())}


def _open(library: str) -> ctypes.CDLL:
    nvml = ctypes.CDLL(library)
    if nvml.nvmlInit_v2() != _SUCCESS:
        raise OSError("NVML cannot reach the driver")
    return nvml


class _Gpu:
    def __init__(self, nvml: ctypes.CDLL, bus_id: str) -> None:
        self._nvml = nvml
        self._is_lost = False
        self._xids: list[int] = []
        self._handle, self._events = ctypes.c_void_p(), ctypes.c_void_p()
        self._is_found = self._call("nvmlDeviceGetHandleByPciBusId_v2", bus_id.encode(), ctypes.byref(self._handle))
        self._has_events = (
            self._is_found
            and self._call("nvmlEventSetCreate", ctypes.byref(self._events))
            and self._call("nvmlDeviceRegisterEvents", self._handle, ctypes.c_ulonglong(_XID_EVENTS), self._events)
        )
        self._ecc_at_first = self._ecc_errors()

    def look(self) -> dict[str, Any]:
        event = _Event()
        for _ in range(_MOST_EVENTS_A_LOOK if self._has_events else 0):
            # Here the status for a lost GPU does not say which GPU.
            if self._nvml.nvmlEventSetWait_v2(self._events, ctypes.byref(event), 0) != _SUCCESS:
                break
            if event.xid not in self._xids:
                self._xids.append(event.xid)
        rises = {kind: count - self._ecc_at_first.get(kind, count) for kind, count in self._ecc_errors().items()}
        return {
            "is_lost": self._is_lost or _FELL_OFF_THE_BUS in self._xids,
            "xids": list(self._xids),
            "ecc_errors": {kind: rise for kind, rise in rises.items() if rise > 0},
        }

    def _ecc_errors(self) -> dict[str, int]:
        counts, count = {}, ctypes.c_ulonglong()
        for kind, code in _ECC_KINDS.items() if self._is_found else ():
            arguments = (self._handle, code, _SINCE_THE_DRIVER_LOADED, ctypes.byref(count))
            if self._call("nvmlDeviceGetTotalEccErrors", *arguments):
                counts[kind] = count.value
        return counts

    def _call(self, function: str, *arguments: Any) -> bool:
        status = getattr(self._nvml, function)(*arguments)
        self._is_lost |= status == _GPU_IS_LOST
        return bool(status == _SUCCESS)
