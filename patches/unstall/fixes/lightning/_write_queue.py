"""The writes that one logger has yet to receive, in order."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.device.scalars import Readback


class WriteQueue:
    """While a write waits here, the logger's `log_metrics` joins the queue and its `finalize` drains it first.

    Otherwise a direct write, such as LearningRateMonitor's, would overtake, and W&B drops a step that goes backwards.
    """

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self._writes: deque[tuple[Readback | None, Callable[[], None]]] = deque()
        self._own_methods: dict[str, Any] | None = None  # the logger's instance attributes that ours are hiding
        self._lock = threading.RLock()  # re-entrant: Slurm's signal handler finalizes loggers wherever it lands

    def add(self, readback: Readback, write: Callable[[], None]) -> None:
        with self._lock:
            self._writes.append((readback, write))
            self._intercept()

    def drain(self, deadline: float | None = None) -> int:
        """Make every write, giving up on values that the device has not produced by `deadline`. Returns how many."""
        lost = 0
        with self._lock:
            self._stop_intercepting()
            try:
                while self._writes:
                    readback, write = self._writes.popleft()
                    if deadline is None or readback is None or readback.finishes_by(deadline):
                        write()
                    else:
                        lost += 1
            finally:
                if self._writes:
                    self._intercept()
        return lost

    def _intercept(self) -> None:
        if self._own_methods is None:
            ours = {"log_metrics": self._log_metrics, "finalize": self._finalize}
            self._own_methods = {name: vars(self.logger).get(name) for name in ours}
            vars(self.logger).update(ours)

    def _stop_intercepting(self) -> None:
        own_methods, self._own_methods = self._own_methods, None
        for name, method in (own_methods or {}).items():
            if method is None:
                del vars(self.logger)[name]
            else:
                vars(self.logger)[name] = method

    def _log_metrics(self, metrics: Any, *args: Any, **kwargs: Any) -> None:
        with self._lock:
            if self._own_methods is None:  # the caller kept this method from an earlier step
                self.logger.log_metrics(metrics, *args, **kwargs)
                return
            # The caller may reuse its dictionary and tensors before the write is made.
            frozen = {key: v.detach().clone() if isinstance(v, torch.Tensor) else v for key, v in metrics.items()}
            self._writes.append((None, lambda: self.logger.log_metrics(frozen, *args, **kwargs)))

    def _finalize(self, *args: Any, **kwargs: Any) -> None:
        self.drain()
        self.logger.finalize(*args, **kwargs)
