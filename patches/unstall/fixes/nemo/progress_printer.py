"""NeMo 2's default bar prints a line for each step, and reads that step's metrics back to do so.

A line is a record, so it cannot show a stale value as a live bar can. We print the same line a batch later.
"""

from collections.abc import Callable
from typing import Any

from unstall.engine import Patch
from unstall.fixes.lightning import logger_queue, progress_bar
from unstall.fixes.nemo import NEMO, NEMO_2, SOURCE_2
from unstall.fixes.reviewed import reviewed
from unstall.late_writes.user_code import asked_by_user, is_users

_PRINTER = "nemo.lightning.pytorch.callbacks.progress_printer:ProgressPrinter"


class _Snapshot:
    """An object as it was, in the attributes given."""

    def __init__(self, live: Any, **frozen: Any) -> None:
        vars(self).update(frozen, _live=live)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._live, name)


def _on_train_batch_end(original: Callable[..., None], printer: Any, trainer: Any, pl_module: Any, *args: Any) -> None:
    # A subclass's methods may look at the job as they print.
    if printer.is_disabled or not logger_queue.is_active(trainer) or is_users(type(printer)) or asked_by_user():
        return original(printer, trainer, pl_module, *args)
    strategy = _Snapshot(trainer.strategy, current_epoch_step=trainer.strategy.current_epoch_step)
    position = {"strategy": strategy, "current_epoch": trainer.current_epoch}
    logger_queue.print_later(
        trainer,
        printer,
        progress_bar.unread_metrics(trainer),
        lambda numbers: original(printer, _Snapshot(trainer, progress_bar_metrics=numbers, **position), pl_module),
    )


PATCH = Patch(
    name="progress_printer",
    layer="never_block",
    why="NeMo 2's line for each step reads that step's metrics back.",
    does="Prints NeMo 2's line for each step a batch later.",
    library=NEMO,
    needed_in=NEMO_2,
    targets=(reviewed(f"{_PRINTER}.on_train_batch_end", _on_train_batch_end),),
    upstream=f"{SOURCE_2}/lightning/pytorch/callbacks/progress_printer.py#L134",
    drop_when="it prints without blocking",
    requires=(logger_queue.PATCH, progress_bar.PATCH),
)
