"""On a logging step, Lightning reads each metric back from the device before it calls the loggers.

We start the copies and make the same calls at the end of the next batch, under the original step and epoch. The lag
is fixed, so a logger that runs a collective does so at the same point on every rank.
"""

import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.lazy_torch import torch
from unstall.device.scalars import Readback, is_on_gpu
from unstall.engine import Patch, Target
from unstall.fixes.lightning import BATCH_END, CONNECTOR, LIGHTNING, SOURCE
from unstall.fixes.lightning._write_queue import WriteQueue

FLUSH_SECONDS_ON_EXCEPTION = 10.0
_log = logging.getLogger("unstall")


@dataclass
class _Backlog:
    queues: dict[int, WriteQueue] = field(default_factory=dict)
    """By `id(logger)`."""
    late_values: dict[str, Callable[[], float]] = field(default_factory=dict)


_backlogs: WeakKeyDictionary[Any, _Backlog] = WeakKeyDictionary()


def supply_later(trainer: Any, name: str, value: Callable[[], float]) -> None:
    """Give the loggers `value()` in place of what was last logged as `name`. It is called once the step has run."""
    _backlogs.setdefault(trainer, _Backlog()).late_values[name] = value


def _log_metrics(original: Callable[..., None], connector: Any, metrics: Any, step: int | None = None) -> None:
    trainer = connector.trainer
    tensors = [value for value in metrics.values() if isinstance(value, torch.Tensor)]
    if not trainer.loggers or not any(map(is_on_gpu, tensors)) or any(tensor.numel() != 1 for tensor in tensors):
        return original(connector, metrics, step)  # nothing to wait for, or an error for Lightning to word

    connector._logged_metrics.update(metrics)
    backlog = _backlogs.setdefault(trainer, _Backlog())
    late = {key: value for key in metrics if (value := backlog.late_values.get(key.partition("/dataloader_idx_")[0]))}
    epoch, steps_taken = trainer.current_epoch, trainer.fit_loop.epoch_loop._batches_that_stepped
    readback = Readback(metrics)

    def write(logger: Any) -> None:
        numbers = readback.read() | {key: float(value()) for key, value in late.items()}
        position = numbers.pop("step", None) if step is None else step
        if position is None:
            numbers.setdefault("epoch", epoch)
        logger.log_metrics(metrics=numbers, step=steps_taken if position is None else position)
        logger.save()

    for logger in trainer.loggers:
        backlog.queues.setdefault(id(logger), WriteQueue(logger)).add(readback, functools.partial(write, logger))


def _flush(trainer: Any, deadline: float | None = None) -> int:
    backlog = _backlogs.get(trainer)
    return sum(queue.drain(deadline) for queue in list(backlog.queues.values())) if backlog else 0


def _flush_before(original: Callable[..., Any], part: Any, *args: Any, **kwargs: Any) -> Any:
    _flush(part.trainer)
    return original(part, *args, **kwargs)


def _flush_after(original: Callable[..., Any], part: Any, *args: Any, **kwargs: Any) -> None:
    original(part, *args, **kwargs)
    _flush(part.trainer)


def _run_stage(original: Callable[..., Any], trainer: Any) -> Any:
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
    why="Every logged metric is read back on each logging step.",
    library=LIGHTNING,
    targets=(
        Target(f"{CONNECTOR}.log_metrics", _log_metrics, "0988b37e7ff9"),
        Target(BATCH_END, _flush_before),
        Target(f"{CONNECTOR}.log_eval_end_metrics", _flush_after),
        Target("pytorch_lightning.loops.fit_loop:_FitLoop.on_run_end", _flush_before),
        Target(
            "pytorch_lightning.trainer.connectors.checkpoint_connector:_CheckpointConnector.dump_checkpoint",
            _flush_before,
        ),
        Target("pytorch_lightning.trainer.trainer:Trainer._run_stage", _run_stage),
    ),
    upstream=f"{SOURCE}/pytorch/trainer/connectors/logger_connector/logger_connector.py#L97",
    drop_when="Lightning feeds its loggers without blocking",
)
