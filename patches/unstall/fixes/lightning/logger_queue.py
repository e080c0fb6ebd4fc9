"""On a logging step, Lightning reads each metric back from the device before it calls the loggers.

We start the copies and make the same calls at the end of the next batch, under the original step and epoch. Whatever
else is asked of a logger first brings it up to date, and no write waits past the end of an epoch.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from unstall import messages
from unstall.device.lazy_torch import torch
from unstall.device.scalars import Download, Readback, is_on_gpu
from unstall.engine import Patch, Target, engine
from unstall.fixes.lightning import (
    BATCH_END_HOOKS,
    CALLBACK_HOOKS,
    CONNECTOR,
    LIGHTNING,
    RUN_STAGE,
    SOURCE,
    at_epoch_end,
)
from unstall.fixes.reviewed import reviewed
from unstall.late_writes import access
from unstall.late_writes.user_code import is_users, takes_part_in_job
from unstall.late_writes.write_queue import WriteQueue

FLUSH_SECONDS_ON_EXCEPTION = 10.0
_EPOCH_LOOP = ".loops.training_epoch_loop:_TrainingEpochLoop"
# What Lightning's bar and monitors read from a logger in every step. No write changes these.
_CONSTANTS = frozenset(("name", "version", "group_separator"))
# By thread and epoch loop. Not a ContextVar, which would break the graph of compiled code that reads the step.
_steps_being_written: dict[tuple[int, Any], int] = {}


class _Backlog:
    """What one run of a trainer has yet to write."""

    def __init__(self, trainer: Any) -> None:
        self.writes = WriteQueue(self._library_access)
        self.prints: dict[int, WriteQueue] = {}  # by the printer's id
        self.late_values: dict[str, Callable[[], float]] = {}
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._can_wait: dict[int, tuple[Any, bool]] = {}  # by id, with the logger so that its id stays in use

    def queues(self) -> list[WriteQueue]:
        return [self.writes, *self.prints.values()]

    def can_wait(self, logger: Any) -> bool:
        if id(logger) not in self._can_wait:
            self._can_wait[id(logger)] = logger, not takes_part_in_job(logger)
        return self._can_wait[id(logger)][1] and not self.writes.used_by_another_thread

    def add(self, values: Download, write: Callable[[], None], loggers: list[Any]) -> None:
        step = self._epoch_loop.global_step

        def write_at_its_step() -> None:
            key = threading.get_ident(), self._epoch_loop
            _steps_being_written[key] = step
            try:
                write()
            finally:
                _steps_being_written.pop(key, None)

        self.writes.add(values, write_at_its_step, loggers)

    def _library_access(self, logger: Any, name: str, proceed: Callable[[], Any]) -> Any:
        if name == "log_metrics":
            return partial(self._write_in_turn, logger, proceed())
        if name not in _CONSTANTS:
            self.writes.catch_up()
        return proceed()

    def _write_in_turn(self, logger: Any, write: Callable[..., None], metrics: Any, *args: Any, **kwargs: Any) -> None:
        """A direct write, such as LearningRateMonitor's, must neither wait nor overtake."""
        if not self.writes:
            return write(metrics, *args, **kwargs)
        # The caller may reuse its dictionary and tensors before the write is made.
        frozen = {key: v.detach().clone() if isinstance(v, torch.Tensor) else v for key, v in metrics.items()}
        device = next((value.device for value in frozen.values() if is_on_gpu(value)), None)
        self.add(Download([], device), partial(write, frozen, *args, **kwargs), [logger])


_backlogs: WeakKeyDictionary[Any, _Backlog] = WeakKeyDictionary()


def is_active(trainer: Any) -> bool:
    return trainer in _backlogs


def supply_later(trainer: Any, name: str, value: Callable[[], float]) -> None:
    """Give the loggers `value()` in place of what was last logged as `name`. It is called once the step has run."""
    if is_active(trainer):
        _backlogs[trainer].late_values[name] = value


def print_later(trainer: Any, printer: Any, values: dict[str, Any], write: Callable[[dict[str, Any]], None]) -> None:
    """From a callback's hook for each batch: print its last line, and keep `write` for the next. That gets numbers."""
    readback = Readback(values, trainer.strategy.root_device)
    prints = _backlogs[trainer].prints
    if id(printer) not in prints:
        prints[id(printer)] = WriteQueue()
    prints[id(printer)].drain()
    prints[id(printer)].add(readback, lambda: write(readback.read()), [printer])


def _log_metrics(original: Callable[..., None], connector: Any, metrics: Any, step: int | None = None) -> None:
    trainer = connector.trainer
    backlog, loggers = _backlogs.get(trainer), list(trainer.loggers)
    if not (backlog and loggers and metrics):
        return original(connector, metrics, step)
    late = {key: value for key in metrics if (value := backlog.late_values.get(key.partition("/dataloader_idx_")[0]))}
    tensors = [value for value in metrics.values() if isinstance(value, torch.Tensor)]
    worth_waiting = late or backlog.writes or any(map(is_on_gpu, tensors))
    is_an_error = any(tensor.numel() != 1 for tensor in tensors)  # for Lightning to word
    if is_an_error or not worth_waiting or not all(map(access.can_listen, loggers)):
        return original(connector, metrics, step)

    connector._logged_metrics.update(metrics)
    readback = Readback(metrics, trainer.strategy.root_device)
    epoch_loop = SimpleNamespace(_batches_that_stepped=trainer.fit_loop.epoch_loop._batches_that_stepped)
    as_of_now = SimpleNamespace(
        loggers=loggers, current_epoch=trainer.current_epoch, fit_loop=SimpleNamespace(epoch_loop=epoch_loop)
    )

    def write() -> None:
        # Lightning's own code makes the calls, on a snapshot of the trainer.
        numbers = readback.read() | {key: float(value()) for key, value in late.items()}
        original(SimpleNamespace(trainer=as_of_now, _logged_metrics={}), numbers, step)

    may_wait = engine.settings.run_ahead and not at_epoch_end(connector) and all(map(backlog.can_wait, loggers))
    backlog.add(readback, write, loggers)
    if not may_wait:
        backlog.writes.drain()


def _global_step(original: Callable[..., int], epoch_loop: Any) -> int:
    """A logger that asks the trainer for the step gets that of the write."""
    if not _steps_being_written:
        return original(epoch_loop)
    return _steps_being_written.get((threading.get_ident(), epoch_loop), original(epoch_loop))


def _call_callback_hooks(original: Callable[..., None], trainer: Any, hook_name: str, *args: Any, **named: Any) -> None:
    """The writes are made once the next batch is queued, and before any of the user's hooks for its end.

    Those hooks then find files, and anything else that a logger shares, as in stock. We do not write before all the
    callbacks, because the first may be NeMo's, which stops the step's timer.
    """
    backlog = _backlogs.get(trainer) if hook_name in BATCH_END_HOOKS else None
    if backlog is None:
        return original(trainer, hook_name, *args, **named)
    users = (callback for callback in trainer.callbacks if is_users(getattr(callback, hook_name, len)))
    with access.before_first_use(next(users, None) if backlog.writes else None, backlog.writes.drain):
        original(trainer, hook_name, *args, **named)
    backlog.writes.drain()


def _flush(trainer: Any) -> None:
    if is_active(trainer):
        for queue in _backlogs[trainer].queues():
            queue.drain()


def _flush_before(original: Callable[..., Any], part: Any, *args: Any, **kwargs: Any) -> Any:
    _flush(part.trainer)
    return original(part, *args, **kwargs)


def _should_validate(original: Callable[..., bool], epoch_loop: Any, *args: Any, **kwargs: Any) -> bool:
    """Training's writes are made while the trainer still says that it is training."""
    should_validate = original(epoch_loop, *args, **kwargs)
    if should_validate:
        _flush(epoch_loop.trainer)
    return should_validate


def _run_stage(original: Callable[..., Any], trainer: Any) -> Any:
    _flush(trainer)  # a hook may start another run of the same trainer
    outer, backlog = _backlogs.get(trainer), _Backlog(trainer)
    _backlogs[trainer] = backlog
    try:
        result = original(trainer)
        _flush(trainer)
        return result
    except BaseException:
        _flush_what_finishes(backlog)
        raise
    finally:
        if outer:
            _backlogs[trainer] = outer
        else:
            del _backlogs[trainer]


def _flush_what_finishes(backlog: _Backlog) -> None:
    """If a logger fails, its exception takes the place of the run's: in stock it would have come first."""
    deadline = time.monotonic() + FLUSH_SECONDS_ON_EXCEPTION
    for queue in backlog.queues():
        try:
            if lost := queue.drain(deadline):
                messages.warn(f"{lost} logger writes are lost: the device did not finish their step")
        except Exception as error:  # a failed device must not hide the first exception
            if error is not queue.failure:
                messages.warn(f"logger writes are lost: {error!r}")
    if backlog.writes.failure:
        raise backlog.writes.failure


PATCH = Patch(
    name="logger_queue",
    layer="never_block",
    why="Every logged metric is read back on each logging step.",
    does="Hands the loggers their values a batch later, with no wait.",
    library=LIGHTNING,
    targets=(
        reviewed(f"{CONNECTOR}.log_metrics", _log_metrics),
        Target(CALLBACK_HOOKS, _call_callback_hooks),
        Target(f"{_EPOCH_LOOP}.global_step", _global_step),
        Target(f"{_EPOCH_LOOP}._should_check_val_fx", _should_validate),
        Target(f"{CONNECTOR}.epoch_end_reached", _flush_before),
        Target(".trainer.connectors.checkpoint_connector:_CheckpointConnector.dump_checkpoint", _flush_before),
        Target(RUN_STAGE, _run_stage),
    ),
    upstream=f"{SOURCE}/pytorch/trainer/connectors/logger_connector/logger_connector.py#L97",
    drop_when="Lightning feeds its loggers without blocking",
)
