"""Each time Lightning gathers its metrics, it reads every `prog_bar` one back from the device, bar or no bar.

We leave them as tensors. The bar starts a copy and shows the newest that has finished. A user who reads
`trainer.progress_bar_metrics` still gets current numbers, and waits for them.
"""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.scalars import Readback, is_on_gpu
from unstall.engine import Patch, Target
from unstall.fixes.lightning import CONNECTOR, LIGHTNING, SOURCE
from unstall.fixes.reviewed import reviewed

_RESULT = ".trainer.connectors.logger_connector.result"
_drawing: ContextVar[Any] = ContextVar("the bar that is asking for metrics", default=None)


class _Display:
    def __init__(self) -> None:
        self._in_flight: deque[Readback] = deque()
        self._shown: dict[str, Any] = {}

    def update(self, metrics: dict[str, Any], wait: bool) -> dict[str, Any]:
        self._in_flight.append(Readback(metrics))
        while self._in_flight and (wait or self._in_flight[0].finished()):
            self._shown = self._in_flight.popleft().read()
        return {name: self._shown[name] for name in metrics if name in self._shown}

    def lacks_any(self, metrics: dict[str, Any]) -> bool:
        return not metrics.keys() <= self._shown.keys()


_displays: WeakKeyDictionary[Any, _Display] = WeakKeyDictionary()


def unread_metrics(trainer: Any) -> dict[str, Any]:
    """What `trainer.progress_bar_metrics` would give, with the tensors still on the device."""
    connector = trainer._logger_connector
    return connector._progress_bar_metrics | (connector.metrics["pbar"] if trainer._results else {})


def _keep_on_device(original: Callable[..., Any], value: Any) -> Any:
    if not (is_on_gpu(value) and value.numel() == 1):
        return original(value)
    return value.detach() if value.requires_grad else value


def _get_metrics(original: Callable[..., Any], bar: Any, *args: Any, **kwargs: Any) -> Any:
    token = _drawing.set(bar)
    try:
        return original(bar, *args, **kwargs)
    finally:
        _drawing.reset(token)


def _progress_bar_metrics(original: Callable[..., Any], connector: Any) -> Any:
    metrics, bar = original(connector), _drawing.get()
    if bar is None or not _is_live_display(bar):
        return _read_in_place(metrics)
    display = _displays.setdefault(connector, _Display())
    # A subclass's get_metrics may look a new key up at once. At an epoch's end, the last line must be final.
    customised = sum("get_metrics" in vars(cls) for cls in type(bar).__mro__) > 1
    return display.update(metrics, wait=_at_epoch_end(connector) or (customised and display.lacks_any(metrics)))


def _is_live_display(bar: Any) -> bool:
    """Another kind of bar may print or sum what it gets, as a record of that step."""
    return any(cls.__name__ in ("TQDMProgressBar", "RichProgressBar") for cls in type(bar).__mro__)


def _at_epoch_end(connector: Any) -> bool:
    if hasattr(connector, "_epoch_end_reached"):  # until 2.1
        return connector._epoch_end_reached
    return connector._first_loop_iter is None


def _teardown(original: Callable[..., Any], connector: Any) -> None:
    _read_in_place(connector._progress_bar_metrics)
    _displays.pop(connector, None)
    original(connector)


def _read_in_place(metrics: dict[str, Any]) -> dict[str, Any]:
    metrics.update(Readback(metrics).read())
    return metrics


PATCH = Patch(
    name="progress_bar",
    layer="never_block",
    why="Every `prog_bar` metric is read back several times a step, on every rank.",
    library=LIGHTNING,
    targets=(
        reviewed(f"{_RESULT}:_ResultCollection.metrics"),
        Target(f"{_RESULT}:convert_tensors_to_scalars", _keep_on_device),
        reviewed(f"{CONNECTOR}.progress_bar_metrics", _progress_bar_metrics),
        reviewed(f"{CONNECTOR}.metrics"),
        Target(f"{CONNECTOR}.teardown", _teardown),
        Target(".callbacks.progress.progress_bar:ProgressBar.get_metrics", _get_metrics),
    ),
    upstream=f"{SOURCE}/pytorch/trainer/connectors/logger_connector/result.py#L492",
    drop_when="Lightning reads bar metrics without blocking",
)
