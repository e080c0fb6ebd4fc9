"""On a logging step, Lightning reads each metric back from the device before it calls the loggers.

We start the copies and make the same calls at the end of the next batch, under the original step and epoch. The lag
is fixed, so a logger that runs a collective does so at the same point on every rank.
"""

import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.lazy_torch import torch
from unstall.device.scalars import Readback, is_on_gpu
from unstall.engine import Patch, Target
from unstall.fixes.lightning import BATCH_END, CONNECTOR, LIGHTNING, RUN_STAGE, SOURCE
from unstall.fixes.lightning._write_queue import WriteQueue
from unstall.fixes.reviewed import reviewed

FLUSH_SECONDS_ON_EXCEPTION = 10.0
_log = logging.getLogger("unstall")


@dataclass
class _Backlog:
    queues: dict[int, WriteQueue] = field(default_factory=dict)
    """By `id(logger)`."""
    late_values: dict[str, Callable[[], float]] = field(default_factory=dict)
    prints: WriteQueue = field(default_factory=lambda: WriteQueue(SimpleNamespace()))
    prints_of_this_batch: list[tuple[Readback, Callable[[], None]]] = field(default_factory=list)

    def queue_prints(self) -> None:
        for readback, write in self.prints_of_this_batch:
            self.prints.add(readback, write)
        self.prints_of_this_batch.clear()

    def drain(self, deadline: float | None = None) -> int:
        return sum(queue.drain(deadline) for queue in (*self.queues.values(), self.prints))


_backlogs: WeakKeyDictionary[Any, _Backlog] = WeakKeyDictionary()


def is_active(trainer: Any) -> bool:
    return trainer in _backlogs


def supply_later(trainer: Any, name: str, value: Callable[[], float]) -> None:
    """Give the loggers `value()` in place of what was last logged as `name`. It is called once the step has run."""
    if is_active(trainer):
        _backlogs[trainer].late_values[name] = value


def print_later(trainer: Any, values: dict[str, Any], write: Callable[[dict[str, Any]], None]) -> None:
    """From a batch's hook: call `write` with `values` as numbers, when the loggers get this batch's metrics."""
    readback = Readback(values, trainer.strategy.root_device)
    _backlogs[trainer].prints_of_this_batch.append((readback, lambda: write(readback.read())))


def _log_metrics(original: Callable[..., None], connector: Any, metrics: Any, step: int | None = None) -> None:
    trainer = connector.trainer
    if not (trainer.loggers and is_active(trainer)):
        return original(connector, metrics, step)
    backlog = _backlogs[trainer]
    late = {key: value for key in metrics if (value := backlog.late_values.get(key.partition("/dataloader_idx_")[0]))}
    tensors = [value for value in metrics.values() if isinstance(value, torch.Tensor)]
    if not (late or any(map(is_on_gpu, tensors))) or any(tensor.numel() != 1 for tensor in tensors):
        return original(connector, metrics, step)  # nothing to wait for, or an error for Lightning to word

    connector._logged_metrics.update(metrics)
    readback = Readback(metrics, trainer.strategy.root_device)
    epoch_loop = SimpleNamespace(_batches_that_stepped=trainer.fit_loop.epoch_loop._batches_that_stepped)
    as_of_now = {"current_epoch": trainer.current_epoch, "fit_loop": SimpleNamespace(epoch_loop=epoch_loop)}

    def write(logger: Any) -> None:
        # Lightning's own code makes the call, on a snapshot of the trainer.
        snapshot = SimpleNamespace(trainer=SimpleNamespace(loggers=[logger], **as_of_now), _logged_metrics={})
        original(snapshot, readback.read() | {key: float(value()) for key, value in late.items()}, step)

    for logger in trainer.loggers:
        queue = backlog.queues.get(id(logger)) or backlog.queues.setdefault(id(logger), WriteQueue(logger))
        queue.add(readback, functools.partial(write, logger))


def _on_batch_end(original: Callable[..., None], connector: Any) -> None:
    if backlog := _backlogs.get(connector.trainer):
        backlog.drain()
        backlog.queue_prints()
    original(connector)


def _flush(trainer: Any, deadline: float | None = None) -> int:
    if not is_active(trainer):
        return 0
    _backlogs[trainer].queue_prints()
    return _backlogs[trainer].drain(deadline)


def _flush_before(original: Callable[..., Any], part: Any, *args: Any, **kwargs: Any) -> Any:
    _flush(part.trainer)
    return original(part, *args, **kwargs)


def _flush_after(original: Callable[..., Any], part: Any, *args: Any, **kwargs: Any) -> None:
    original(part, *args, **kwargs)
    _flush(part.trainer)


def _run_stage(original: Callable[..., Any], trainer: Any) -> Any:
    _backlogs[trainer] = _Backlog()
    try:
        result = original(trainer)
        _flush(trainer)
        return result
    except BaseException:
        _flush_what_finishes(trainer)
        raise
    finally:
        _backlogs.pop(trainer, None)


def _flush_what_finishes(trainer: Any) -> None:
    deadline = time.monotonic() + FLUSH_SECONDS_ON_EXCEPTION
    while True:
        try:
            if lost := _flush(trainer, deadline):
                _log.warning("unstall: %d logger writes are lost: the device did not finish their step", lost)
            return
        except Exception as error:  # a failed device or logger must not hide the first exception
            _log.warning("unstall: a logger write is lost: %r", error)


PATCH = Patch(
    name="logger_queue",
    layer="never_block",
    why="Every logged metric is read back on each logging step.",
    library=LIGHTNING,
    targets=(
        reviewed(f"{CONNECTOR}.log_metrics", _log_metrics),
        Target(BATCH_END, _on_batch_end),
        Target(f"{CONNECTOR}.log_eval_end_metrics", _flush_after),
        Target(".loops.fit_loop:_FitLoop.on_run_end", _flush_before),
        Target(
            ".trainer.connectors.checkpoint_connector:_CheckpointConnector.dump_checkpoint",
            _flush_before,
        ),
        Target(RUN_STAGE, _run_stage),
    ),
    upstream=f"{SOURCE}/pytorch/trainer/connectors/logger_connector/logger_connector.py#L97",
    drop_when="Lightning feeds its loggers without blocking",
)
