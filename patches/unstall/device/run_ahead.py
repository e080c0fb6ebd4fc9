"""Bound how far the host may get ahead of the device."""

from __future__ import annotations

from typing import Any

from unstall.device.capture import is_capturing
from unstall.device.lazy_torch import torch


class RunAheadLimit:
    """At most two steps are ever queued. The wait is for the earlier one, so the device still has work."""

    def __init__(self) -> None:
        self._previous_step: Any = None

    def end_step(self, device: torch.device) -> None:
        if is_capturing():
            return
        previous, self._previous_step = self._previous_step, torch.cuda.current_stream(device).record_event()
        if previous is not None:
            previous.synchronize()


def wait_for_device(device: torch.device) -> None:
    """For all its streams. Before torch 2.2 that wait holds the GIL, so most of it is spent on the current stream."""
    if not is_capturing():
        torch.cuda.current_stream(device).record_event().synchronize()
        torch.cuda.synchronize(device)
