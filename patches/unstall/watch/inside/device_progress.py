"""How far the device has got, found by asking and never by waiting."""

from collections import deque
from typing import Any

from unstall.device import runtime
from unstall.device.capture import hold_back_captures, is_capturing
from unstall.device.lazy_torch import torch
from unstall.watch.inside.collective_marks import CollectiveMarks

_MOST_EVENTS = 4


class DeviceProgress:
    """Counts the batches that the GPU has finished, by an event after each."""

    def __init__(self, device: Any, batches_done: int) -> None:
        self._device = device
        self._stream: Any = None
        self._queued: deque[tuple[tuple[int, int], Any]] = deque()
        self._spare: list[Any] = []
        self._done = (batches_done, -1)  # with the trainer's step after that batch

    def end_batch(self, number: int, step: int) -> int:
        """Marks the batch's end on the stream. Returns the last batch that the device has finished."""
        if is_capturing():
            return self._done[0]
        queued = self._queued
        while queued and queued[0][1].query():
            self._done, event = queued.popleft()
            self._spare.append(event)
        # With no run-ahead limit the queue can be longer. The newest mark then moves along.
        event = queued.pop()[1] if len(queued) == _MOST_EVENTS else self._spare.pop() if self._spare else None
        self._stream = torch.cuda.current_stream(self._device)
        queued.append(((number, step), self._stream.record_event(event)))
        return self._done[0]

    def look(self, marks: CollectiveMarks | None) -> dict[str, Any]:
        """For a thread of our own, once the rank has gone quiet."""
        if not (torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(self._device.index or 0)):
            return {}  # we must not make the first context
        runtime.use_device(self._device.index or 0)
        with hold_back_captures():
            if is_capturing():
                return {}
            done, step = max([self._done, *(batch for batch, event in list(self._queued) if runtime.has_passed(event))])
            is_busy = not runtime.is_idle(self._stream or torch.cuda.default_stream(self._device))
            position = marks.look(done, is_busy) if marks else None
            if position:  # the marks see side streams too, and the host may be waiting for one
                is_busy |= position["next"] is not None or any(mark["blocks"] for mark in position["entered"])
            return {"done": done, "step": step, "busy": is_busy, "marks": position}
