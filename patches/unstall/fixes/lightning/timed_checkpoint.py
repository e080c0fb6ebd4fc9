"""With `train_time_interval`, ModelCheckpoint broadcasts rank 0's verdict every step, and waits for it.

Rank 0 now votes, and Lightning's own code runs only when the vote says that a checkpoint was due. That code decides
again, so the vote cast just before a save does not cause a second one.
"""

import time
from collections.abc import Callable
from typing import Any

from unstall.engine import Patch
from unstall.fixes.lightning import LIGHTNING, SOURCE, step_vote
from unstall.fixes.reviewed import reviewed


def _on_train_batch_end(original: Callable[..., None], saver: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    interval, last_saved = saver._train_time_interval, saver._last_time_checked
    if interval and saver._every_n_train_steps < 1 and step_vote.can_vote(trainer):
        due = last_saved is not None and time.monotonic() - last_saved >= interval.total_seconds()
        if not step_vote.any_rank_said_yes(trainer, saver, due and trainer.is_global_zero):
            return
    original(saver, trainer, *args, **kwargs)


PATCH = Patch(
    name="timed_checkpoint",
    layer="never_block",
    why="`train_time_interval` waits for two broadcasts every step.",
    does="Decides `train_time_interval` through the step's vote.",
    library=LIGHTNING,
    targets=(reviewed(".callbacks.model_checkpoint:ModelCheckpoint.on_train_batch_end", _on_train_batch_end),),
    upstream=f"{SOURCE}/pytorch/callbacks/model_checkpoint.py#L287",
    drop_when="ModelCheckpoint stops waiting for its broadcast",
    requires=(step_vote.PATCH,),
)
