"""Move single numbers between the host and the device without a wait."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from unstall.device.lazy_torch import torch


def upload(value: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A one-element CPU tensor's twin on the device. The value travels as a kernel argument, so nothing is copied."""
    return torch.full(value.shape, value.item(), dtype=value.dtype, device=device)


def is_on_gpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda


class Readback:
    """Starts copying a mapping's tensors to the host now, in stream order, to be read later.

    With `after`, it finishes no sooner than the work now queued on that device, even if it has nothing to copy.
    """

    def __init__(self, values: Mapping[Any, Any], after: torch.device | None = None) -> None:
        # A non-blocking copy lands in pinned memory, and is valid only once the event behind it has passed.
        self._copies = {
            key: value.detach().to("cpu", non_blocking=True, copy=True) if isinstance(value, torch.Tensor) else value
            for key, value in values.items()
        }
        devices = {value.device for value in values.values() if is_on_gpu(value)}
        if after is not None and after.type == "cuda":
            devices.add(after)
        self._events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def finished(self) -> bool:
        """The answer differs between ranks. Never let it decide whether a collective runs."""
        self._events = [event for event in self._events if not event.query()]
        return not self._events

    def finishes_by(self, deadline: float) -> bool:
        """Wait, but no later than this `time.monotonic()`. An event wait has no time limit, so this polls."""
        while not self.finished():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        return True

    def read(self) -> dict[Any, Any]:
        """Plain numbers. Waits for the copies, but not for work queued after them."""
        for event in self._events:
            event.synchronize()
        self._events = []
        return {key: value.item() if isinstance(value, torch.Tensor) else value for key, value in self._copies.items()}
