"""Time a stretch of one stream's work with events."""

from __future__ import annotations

import time
from typing import Any

from unstall.device.capture import is_capturing
from unstall.device.lazy_torch import torch


class StreamInterval:
    """Starts when it is made. `float(interval)` is its length in seconds, and waits for its two events alone.

    Events are out of reach while a graph is being captured. The host's clock then stands in for them.
    """

    def __init__(self) -> None:
        self._device = torch.cuda.current_device()
        self._events = [] if is_capturing() else [self._mark()]
        self._host_start, self._seconds = time.perf_counter(), 0.0

    def stop(self) -> None:
        self._seconds = time.perf_counter() - self._host_start
        self._events = [*self._events, self._mark()] if self._events and not is_capturing() else []

    def finished(self) -> bool:
        if self._events and not is_capturing() and all(event.query() for event in self._events):
            self._measure()
        return not self._events

    def __float__(self) -> float:
        if self._events and not is_capturing():
            for event in self._events:
                event.synchronize()
            self._measure()
        return self._seconds

    def _measure(self) -> None:
        start, end = self._events
        self._seconds, self._events = start.elapsed_time(end) / 1000, []

    def _mark(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
