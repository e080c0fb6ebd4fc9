"""Count the host's waits for the current step by call site, with nothing but PyTorch."""

from __future__ import annotations

import linecache
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Target
from unstall.engine.binding import Binding, Slot
from unstall.frames.owner import is_below_frameworks

_SYNC_WARNING = "called a synchronizing CUDA operation"


@dataclass(frozen=True)
class Site:
    kind: str
    """`stream`, `device`, `event` or `barrier`."""
    file: str
    line: int

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class SyncRecorder:
    """PyTorch's sync debug mode reports stream waits. The other kinds are caught at their Python entry points."""

    def __init__(self) -> None:
        self.counts: Counter[Site] = Counter()
        self.steps = 0
        self._events_of_this_step: set[Any] = set()  # a weak reference to an event crashes torch 2.11
        self._inside_counted_call = False

    @contextmanager
    def step(self) -> Iterator[None]:
        targets = [
            Target("torch.cuda:synchronize", self._counted("device")),
            Target("torch.distributed:barrier", self._counted("barrier", _barrier_waits_for_gpu)),
            Target("torch.cuda:Event.synchronize", self._counted("event", self._events_of_this_step.__contains__)),
            Target("torch.cuda:Event.record", self._record_event),
        ]
        with ExitStack() as restore:
            restore.callback(self._events_of_this_step.clear)
            for target in targets:
                restore.callback(Binding(Slot.find(target.path), target).undo)
            restore.enter_context(self._sync_warnings_counted())
            yield
        self.steps += 1

    @contextmanager
    def _sync_warnings_counted(self) -> Iterator[None]:
        show_other_warning = warnings.showwarning

        def show(message: Any, *args: Any, **kwargs: Any) -> None:
            if _SYNC_WARNING not in str(message):
                show_other_warning(message, *args, **kwargs)
            elif not self._inside_counted_call:
                self._count("stream")

        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("always", f".*{_SYNC_WARNING}")
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            warnings.showwarning = show
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def _counted(self, kind: str, waits: Callable[..., bool] = lambda *args, **kwargs: True) -> Callable[..., Any]:
        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._inside_counted_call:
                return original(*args, **kwargs)
            if waits(*args, **kwargs):
                self._count(kind)
            self._inside_counted_call = True
            try:
                return original(*args, **kwargs)
            finally:
                self._inside_counted_call = False

        return call

    def _record_event(self, original: Callable[..., None], event: Any, *args: Any, **kwargs: Any) -> None:
        self._events_of_this_step.add(event)
        original(event, *args, **kwargs)

    def _count(self, kind: str) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        # What a dispatch mode does with an operator is not the place that asked for it.
        in_modes = [depth for depth, frame in enumerate(frames) if frame.f_code.co_name == "__torch_dispatch__"]
        outside_modes = frames[max(in_modes, default=-1) + 1 :]
        callers = (frame for frame in outside_modes if not is_below_frameworks(str(frame.f_globals.get("__name__"))))
        frame = next(callers, frames[-1])
        self.counts[Site(kind, frame.f_code.co_filename, frame.f_lineno)] += 1


def _barrier_waits_for_gpu(group: Any = None, async_op: bool = False, *args: Any, **kwargs: Any) -> bool:
    return not async_op and "nccl" in torch.distributed.get_backend(group)
