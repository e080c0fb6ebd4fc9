"""The writes that one logger has yet to receive, in order."""

import functools
import operator
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.device.scalars import Readback, is_on_gpu


class _Interceptor:
    """Stands in for a logger's method. In a copy or pickle of the logger, it turns back into that method."""

    def __init__(self, call: Callable[..., None], logger: Any, name: str) -> None:
        self._call, self._logger, self._name, self.hidden = call, logger, name, vars(logger).get(name)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.hidden is not None:
            return operator.getitem, ([self.hidden], 0)
        return functools.partial, (getattr(type(self._logger), self._name), self._logger)


class WriteQueue:
    """While a write waits here, the logger's `log_metrics` joins the queue and its `finalize` drains it first.

    Otherwise a direct write, such as LearningRateMonitor's, would overtake, and W&B drops a step that goes backwards.
    """

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self._writes: deque[tuple[Readback, Callable[[], None]]] = deque()
        self._interceptors: dict[str, _Interceptor] = {}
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
                    if deadline is None or readback.finishes_by(deadline):
                        write()
                    else:
                        lost += 1
            finally:
                if self._writes:
                    self._intercept()
        return lost

    def _intercept(self) -> None:
        if not self._interceptors:
            ours = {"log_metrics": self._log_metrics, "finalize": self._finalize}
            self._interceptors = {name: _Interceptor(call, self.logger, name) for name, call in ours.items()}
            vars(self.logger).update(self._interceptors)

    def _stop_intercepting(self) -> None:
        interceptors, self._interceptors = self._interceptors, {}
        for name, interceptor in interceptors.items():
            if interceptor.hidden is None:
                del vars(self.logger)[name]
            else:
                vars(self.logger)[name] = interceptor.hidden

    def _log_metrics(self, metrics: Any, *args: Any, **kwargs: Any) -> None:
        with self._lock:
            if not self._interceptors:  # the caller kept this method from an earlier step
                self.logger.log_metrics(metrics, *args, **kwargs)
                return
            # The caller may reuse its dictionary and tensors before the write is made.
            frozen = {key: v.detach().clone() if isinstance(v, torch.Tensor) else v for key, v in metrics.items()}
            device = next((value.device for value in frozen.values() if is_on_gpu(value)), None)
            self._writes.append((Readback({}, device), lambda: self.logger.log_metrics(frozen, *args, **kwargs)))

    def _finalize(self, *args: Any, **kwargs: Any) -> None:
        self.drain()
        self.logger.finalize(*args, **kwargs)
