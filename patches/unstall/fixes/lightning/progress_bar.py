"""Each time Lightning gathers its metrics, it reads every `prog_bar` one back from the device, bar or no bar.

We leave them as tensors. When Lightning's or NeMo's bar draws itself, it starts a copy and shows the newest that has
finished. The user's code gets current numbers, from the trainer or from the bar, and waits for them.
"""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.scalars import Readback, is_on_gpu
from unstall.engine import Patch, Target
from unstall.fixes.lightning import CONNECTOR, LIGHTNING, SOURCE, at_epoch_end
from unstall.fixes.reviewed import reviewed
from unstall.late_writes.user_code import asked_by_user

_RESULT = ".trainer.connectors.logger_connector.result"
_drawing: ContextVar["_Display | None"] = ContextVar("the display of the bar that is drawing itself", default=None)


class _Display:
    def __init__(self) -> None:
        self.drawn: dict[str, Any] = {}
        """What the bar was last given, its own items included."""
        self._in_flight: deque[Readback] = deque()
        self._finished: dict[str, Any] = {}

    def update(self, metrics: dict[str, Any], wait: bool) -> dict[str, Any]:
        self._in_flight.append(Readback(metrics))
        while self._in_flight and (wait or self._in_flight[0].finished()):
            self._finished = self._in_flight.popleft().read()
        return {name: self._finished[name] for name in metrics if name in self._finished}

    def is_behind(self) -> bool:
        return bool(self._in_flight)

    def catch_up(self) -> dict[str, Any]:
        """What stock's bar would have been given last."""
        self._finished = self._in_flight[-1].read()
        self._in_flight.clear()
        return self.drawn | self._finished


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
    connector = _connector_of(bar)
    if connector is None or not _is_live_display(bar) or asked_by_user():
        return original(bar, *args, **kwargs)
    display = _displays.get(connector) or _displays.setdefault(connector, _Display())
    token = _drawing.set(display)
    try:
        display.drawn = original(bar, *args, **kwargs)
        return display.drawn
    finally:
        _drawing.reset(token)


def _connector_of(bar: Any) -> Any:
    """None before the bar's `setup` hook."""
    trainer = getattr(bar, "_trainer", None)
    return trainer._logger_connector if trainer else None


def _progress_bar_metrics(original: Callable[..., Any], connector: Any) -> Any:
    metrics, display = original(connector), _drawing.get()
    if display is None:
        return _read_in_place(metrics)
    return display.update(metrics, wait=at_epoch_end(connector))  # an epoch's last line must be final


def _train_progress_bar(original: Callable[..., Any], bar: Any) -> Any:
    """The tqdm object, whose `postfix` holds the metrics."""
    line, connector = original(bar), _connector_of(bar)
    display = _displays.get(connector) if connector else None
    if display and display.is_behind() and asked_by_user():
        line.set_postfix(display.catch_up(), refresh=False)
    return line


def _is_live_display(bar: Any) -> bool:
    """Another kind of bar may print or sum what it gets, as a record of that step."""
    return any(cls.__name__ in ("TQDMProgressBar", "RichProgressBar") for cls in type(bar).__mro__)


def _on_epoch_end(original: Callable[..., None], connector: Any) -> None:
    original(connector)
    _read_in_place(connector._progress_bar_metrics)  # the user's code may have kept this dictionary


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
    does="Shows the bar's newest finished values, with no wait.",
    library=LIGHTNING,
    targets=(
        reviewed(f"{_RESULT}:_ResultCollection.metrics"),
        Target(f"{_RESULT}:convert_tensors_to_scalars", _keep_on_device),
        reviewed(f"{CONNECTOR}.progress_bar_metrics", _progress_bar_metrics),
        reviewed(f"{CONNECTOR}.metrics"),
        Target(f"{CONNECTOR}.on_epoch_end", _on_epoch_end),
        Target(f"{CONNECTOR}.teardown", _teardown),
        Target(".callbacks.progress.progress_bar:ProgressBar.get_metrics", _get_metrics),
        Target(".callbacks.progress.tqdm_progress:TQDMProgressBar.train_progress_bar", _train_progress_bar),
    ),
    upstream=f"{SOURCE}/pytorch/trainer/connectors/logger_connector/result.py#L492",
    drop_when="Lightning reads bar metrics without blocking",
)
