"""Save a `-last` checkpoint by the clock, between those that follow validation.

`exp_manager` cannot: its `train_time_interval` is a string, which Lightning fails on, and excludes the saves after
validation. Rank 0's clock decides, through the step's vote. The save comes before the next step and not at the end of
this one, where Lightning has yet to count the batch, and a resumed job would validate and log one step off.
"""

import time
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

from pytorch_lightning import Callback

from unstall import settings
from unstall.fixes.lightning import step_vote
from unstall.watch.inside import session
from unstall.watch.record import Phase

# A vote put off to the next step is read a step after that, and the save may then give way to a validation's.
_STEPS_AHEAD = 3


class PeriodicCheckpoint(Callback):
    """Keeps at most `seconds` of training steps between two checkpoints of `saver`."""

    def __init__(self, saver: Any, seconds: float) -> None:
        self._saver, self._seconds = saver, seconds
        self._saved_step = 0
        self._saved_at = self._step_began_at = self._step_seconds = 0.0
        self._is_due = self._is_saving = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._note_save()
        self._step_began_at = self._saved_at

    def on_train_batch_start(self, trainer: Any, *args: Any) -> None:
        if self._saver._last_global_step_saved != self._saved_step:
            self._note_save()
        else:
            self._step_seconds = time.monotonic() - self._step_began_at
            if self._is_due and not _validates_after_this_step(trainer):
                self._save(trainer)
        self._step_began_at = time.monotonic()

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        now = time.monotonic()
        step_seconds = max(self._step_seconds, now - self._step_began_at)
        wanted = trainer.is_global_zero and now + _STEPS_AHEAD * step_seconds >= self._saved_at + self._seconds
        if wanted:
            self._saved_at = now + step_seconds  # expected, so that the next vote does not ask for the same save
        self._is_due |= step_vote.any_rank_said_yes(trainer, self, wanted)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._is_saving and "loops" in checkpoint:  # the batch that is about to start is already counted as ready
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            progress["total"]["ready"] -= 1
            progress["current"]["ready"] -= 1

    def _save(self, trainer: Any) -> None:
        self._is_saving = True
        try:
            # Deleting the previous checkpoint can be slow too, and must not count against any rank's step limit.
            with session.recorder.during(Phase.CHECKPOINT) if session.recorder else nullcontext():
                self._saver._save_last_checkpoint(trainer, self._saver._monitor_candidates(trainer))
                trainer.strategy.barrier()
        finally:
            self._is_saving = False
        self._note_save()

    def _note_save(self) -> None:
        self._saved_step, self._saved_at, self._is_due = self._saver._last_global_step_saved, time.monotonic(), False


def _validates_after_this_step(trainer: Any) -> bool:
    """NeMo, resumed from here, would take that validation for done and skip it."""
    return bool(trainer.enable_validation and (trainer.global_step + 1) % trainer.val_check_batch == 0)


def attach(trainer: Any, interval: timedelta) -> None:
    """Call after `exp_manager`. A job that keeps no `-last` checkpoint is left alone, as is one under UNSTALL=off."""
    saver = trainer.checkpoint_callback
    if saver is not None and saver.save_last and not settings.is_off():
        # First, so that the save is not timed as part of the step.
        trainer.callbacks.insert(0, PeriodicCheckpoint(saver, interval.total_seconds()))
