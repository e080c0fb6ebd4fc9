"""A logger that remembers its calls."""

from collections.abc import Callable
from typing import Any

from lightning_api import Logger

REFUSED_KEY = "refused"


class History(Logger):
    name, version = "history", 0

    def __init__(self, current_epoch: Callable[[], int] | None = None) -> None:
        super().__init__()
        self.rows: list[Any] = []
        self.current_epoch = current_epoch

    @property
    def experiment(self) -> list[Any]:
        return self.rows

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self.rows.append(("hyperparameters", dict(params)))

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if REFUSED_KEY in metrics:
            raise ConnectionError("the tracking server is busy")
        self.rows.append((step, dict(metrics), self.current_epoch and self.current_epoch()))

    def finalize(self, status: str) -> None:
        self.rows.append(("finalize", status))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"current_epoch": None}
