"""PreemptionCallback broadcasts rank 0's flag every step and waits for it. It ignores a signal to any other rank.

Every rank now notes the signal and votes. When the vote is carried, NeMo's own code saves and exits.
"""

import signal
from collections.abc import Callable
from typing import Any

from unstall.engine import Patch
from unstall.fixes.lightning import step_vote
from unstall.fixes.nemo import NEMO, SOURCE
from unstall.fixes.reviewed import reviewed

_CALLBACK = "nemo.utils.callbacks.preemption:PreemptionCallback"


def _on_train_start(original: Callable[..., Any], callback: Any, trainer: Any, pl_module: Any) -> Any:
    result = original(callback, trainer, pl_module)
    if callback.preemption_enabled and step_vote.can_vote(trainer):
        # Ours stays installed. NeMo's hands a second signal (Slurm and torchrun each send one) to Lightning, which
        # ends that rank alone, before the checkpoint.
        signal.signal(callback.sig, lambda *_: setattr(callback, "_interrupted", True))
    return result


def _on_train_batch_end(original: Callable[..., None], callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if callback.preemption_enabled and step_vote.can_vote(trainer):
        if not step_vote.any_rank_said_yes(trainer, callback, callback._interrupted):
            return
        callback._interrupted = True
    original(callback, trainer, *args, **kwargs)


PATCH = Patch(
    name="preemption",
    why="The SIGTERM check waits for a broadcast every step, and hears only rank 0.",
    library=NEMO,
    targets=(
        reviewed(f"{_CALLBACK}.on_train_start", _on_train_start),
        reviewed(f"{_CALLBACK}.on_train_batch_end", _on_train_batch_end),
        reviewed(f"{_CALLBACK}.interrupted"),
    ),
    upstream=f"{SOURCE}/utils/callbacks/preemption.py#L43",
    drop_when="NeMo checks for preemption without blocking",
    requires=(step_vote.PATCH,),
)
