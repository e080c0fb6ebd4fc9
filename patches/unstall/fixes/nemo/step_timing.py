"""TimingCallback reads its timer the moment it stops, which would wait for the step.

We log the newest finished timing, which the bar and `callback_metrics` then show. The loggers get each step's own.
Steps are timed on the stream even without `sync_cuda`: once the host no longer waits, its clock sees only the enqueue.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.stream_timer import StreamInterval
from unstall.engine import Patch
from unstall.fixes.lightning import logger_queue
from unstall.fixes.nemo import NEMO, SOURCE, stream_timers
from unstall.fixes.reviewed import reviewed

_STEP = "train_step_timing"
_CALLBACK = "nemo.utils.exp_manager:TimingCallback"


@dataclass
class _Timings:
    in_flight: deque[list[Any]] = field(default_factory=deque)
    """For each step not yet seen to finish, the durations in the timer's window."""
    newest_finished: list[Any] | None = None
    shown: float = 0.0
    """What was logged for the last step."""
    measured: Callable[[], float] = float
    """That step's own timing, once it has run."""

    def add(self, window: list[Any]) -> None:
        self.in_flight.append(window)
        while self.in_flight and all(d.finished() for d in self.in_flight[0] if isinstance(d, StreamInterval)):
            self.newest_finished = self.in_flight.popleft()


_timings: WeakKeyDictionary[Any, defaultdict[str, _Timings]] = WeakKeyDictionary()


def _on_batch_start(original: Callable[..., None], callback: Any, name: str) -> None:
    original(callback, name)
    if not callback.timer._sync_cuda:
        stream_timers.begin_interval(callback.timer, name)


class _LateTimer:
    """What the callback sees of its timer while it stops and logs it."""

    def __init__(self, timer: Any, timings: _Timings, trainer: Any) -> None:
        self._timer, self._timings, self._trainer = timer, timings, trainer
        self._host_seconds = 0.0

    def stop(self, name: str) -> None:
        self._host_seconds = time.time() - self._timer.timers[name]["start"]
        self._timer.stop(name)

    def __getitem__(self, name: str) -> Any:
        window, reduce = list(self._timer.timers[name]["dt"]), self._timer._reduction_fn
        timings = self._timings
        timings.add(window)
        timings.shown = reduce(timings.newest_finished or [self._host_seconds])  # as in stock, it exists from step one
        timings.measured = lambda: reduce(window)
        logger_queue.supply_later(self._trainer, f"{name} in s", timings.measured)
        return timings.shown


def _on_batch_end(original: Callable[..., None], callback: Any, name: str, pl_module: Any) -> None:
    timer = callback.timer
    if "interval" in timer.timers.get(name, {}):
        timings = _timings.setdefault(callback, defaultdict(_Timings))[name]
        callback = SimpleNamespace(timer=_LateTimer(timer, timings, pl_module.trainer))
    original(callback, name, pl_module)


def _on_train_batch_end(
    original: Callable[..., None], callback: Any, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any
) -> None:
    """From NeMo 2.3, this reads the timer a second time to log a rate. The rate lags, and is corrected, alike."""
    if not getattr(callback, "log_tokens_per_sec", False) or "interval" not in callback.timer.timers.get(_STEP, {}):
        return original(callback, trainer, pl_module, *args, **kwargs)
    callback._on_batch_end(_STEP, pl_module)
    timings = _timings[callback][_STEP]
    shown, measured = timings.shown, timings.measured

    def log_rate(name: str, rate: Any, **options: Any) -> None:
        tokens = float(rate) * shown
        logger_queue.supply_later(trainer, name, lambda: tokens / measured())
        pl_module.log(name, rate, **options)

    already_stopped = SimpleNamespace(_on_batch_end=lambda *_: None, log_tokens_per_sec=True, timer={_STEP: shown})
    original(already_stopped, trainer, SimpleNamespace(log=log_rate), *args, **kwargs)


PATCH = Patch(
    name="step_timing",
    layer="never_block",
    why="Logging a step's timing waits for that step.",
    does="Logs each step's timing once that step has finished.",
    library=NEMO,
    targets=(
        reviewed(f"{_CALLBACK}._on_batch_start", _on_batch_start),
        reviewed(f"{_CALLBACK}._on_batch_end", _on_batch_end),
        reviewed(f"{_CALLBACK}.on_train_batch_end", _on_train_batch_end),
    ),
    upstream=f"{SOURCE}/utils/exp_manager.py#L195",
    drop_when="TimingCallback reads its timer late",
    requires=(stream_timers.PATCH,),
)
