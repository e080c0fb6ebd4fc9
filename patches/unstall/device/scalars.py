"""Move single numbers between the host and the device without a wait."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from unstall.device.lazy_torch import torch


def upload(value: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A one-element CPU tensor's twin on the device. The value travels as a kernel argument, so nothing is copied."""
    return torch.full(value.shape, value.item(), dtype=value.dtype, device=device)


def is_on_gpu(value: Any) -> bool:
    """Whether we can read it back ourselves. A subclass, such as DTensor, may offer nothing but `item()`."""
    return type(value) is torch.Tensor and value.is_cuda


class Download:
    """Starts copying GPU tensors to the host now, in stream order, to be read later.

    With `after`, it finishes no sooner than the work now queued on that device, even if it has nothing to copy.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], after: torch.device | None = None) -> None:
        # A non-blocking copy lands in pinned memory, and is valid only once the event behind it has passed.
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._lists: list[Any] = []
        devices = {tensor.device for tensor in tensors}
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

    def lists(self) -> list[Any]:
        """Each tensor's `tolist()`. Waits for the copies, but not for work queued after them."""
        for event in self._events:
            event.synchronize()
        self._events = []
        if not self._lists:
            self._lists = [copy.tolist() for copy in self._copies]
        return self._lists


class Readback(Download):
    """The download of a mapping whose tensors have one element each. Those of one dtype share a copy.

    A tensor that is not `is_on_gpu` is read at once.
    """

    def __init__(self, values: Mapping[Any, Any], after: torch.device | None = None) -> None:
        self._values = dict(values)
        groups: defaultdict[Any, dict[Any, torch.Tensor]] = defaultdict(dict)
        for key, value in values.items():
            if is_on_gpu(value):
                groups[value.device, value.dtype][key] = value.reshape(()) if value.dim() else value
                self._values[key] = None
            elif isinstance(value, torch.Tensor):
                self._values[key] = value.item()
        self._keys = [list(group) for group in groups.values()]
        with torch.no_grad():
            super().__init__([_together(list(group.values())) for group in groups.values()], after)

    def read(self) -> dict[Any, Any]:
        """Plain numbers."""
        values = dict(self._values)
        for keys, numbers in zip(self._keys, self.lists(), strict=True):
            values.update(zip(keys, numbers if len(keys) > 1 else [numbers], strict=True))
        return values


def _together(scalars: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(scalars) if len(scalars) > 1 else scalars[0]
