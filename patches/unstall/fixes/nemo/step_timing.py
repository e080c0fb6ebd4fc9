"""TimingCallback reads its timer the moment it stops, which would wait for the step.

We log the newest finished timing, which the bar and `callback_metrics` then show. The loggers get each step's own.
Steps are timed on the stream even without `sync_cuda`: once the host no longer waits, its clock sees only the enqueue.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.stream_timer import StreamInterval
from unstall.engine import Patch, Target
from unstall.fixes.lightning import logger_queue
from unstall.fixes.nemo import NEMO, SOURCE, stream_timers

_CALLBACK = "nemo.utils.exp_manager:TimingCallback"


@dataclass
class _Timings:
    in_flight: deque[list[Any]] = field(default_factory=deque)
    """For each step not yet seen to finish, the durations in the timer's window."""
    newest_finished: list[Any] | None = None

    def add(self, window: list[Any]) -> None:
        self.in_flight.append(window)
        while self.in_flight and all(d.finished() for d in self.in_flight[0] if isinstance(d, StreamInterval)):
            self.newest_finished = self.in_flight.popleft()


_timings: WeakKeyDictionary[Any, defaultdict[str, _Timings]] = WeakKeyDictionary()


def _on_batch_start(original: Callable[..., None], callback: Any, name: str) -> None:
    original(callback, name)
    if not callback.timer._sync_cuda:
        stream_timers.begin_interval(callback.timer, name)


def _on_batch_end(original: Callable[..., None], callback: Any, name: str, pl_module: Any) -> None:
    timer = callback.timer
    if "interval" not in timer.timers.get(name, {}):
        return original(callback, name, pl_module)
    host_seconds = time.time() - timer.timers[name]["start"]
    timer.stop(name)
    window, reduce = list(timer.timers[name]["dt"]), timer._reduction_fn
    timings = _timings.setdefault(callback, defaultdict(_Timings))[name]
    timings.add(window)

    metric = f"{name} in s"
    logger_queue.supply_later(pl_module.trainer, metric, lambda: reduce(window))
    shown = reduce(timings.newest_finished or [host_seconds])  # the key must exist from the first step, as in stock
    pl_module.log(metric, shown, batch_size=1, on_step=True, on_epoch=False, prog_bar=name == "train_step_timing")


PATCH = Patch(
    name="step_timing",
    why="Logging a step's timing waits for that step.",
    library=NEMO,
    targets=(
        Target(f"{_CALLBACK}._on_batch_start", _on_batch_start, "024c45133b4c"),
        Target(f"{_CALLBACK}._on_batch_end", _on_batch_end, "c95127fed1cc"),
    ),
    upstream=f"{SOURCE}/utils/exp_manager.py#L195",
    drop_when="TimingCallback reads its timer late",
    requires=(stream_timers.PATCH,),
)
