"""Bound how far the host may get ahead of the device."""

from __future__ import annotations

from typing import Any

from unstall.device.lazy_torch import torch


class RunAheadLimit:
    """At most two steps are ever queued. The wait is for the earlier one, so the device still has work."""

    def __init__(self) -> None:
        self._previous_step: Any = None

    def end_step(self, device: torch.device) -> None:
        previous, self._previous_step = self._previous_step, torch.cuda.current_stream(device).record_event()
        if previous is not None:
            previous.synchronize()
