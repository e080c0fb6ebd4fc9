"""exp_manager's PreemptionCallback broadcasts rank 0's flag every step and waits for it. It ignores other ranks.

Every rank now notes the signal and votes. When the vote is carried, NeMo's own code saves and exits.
"""

from collections.abc import Callable
from typing import Any

from unstall.engine import Patch
from unstall.fixes.lightning import step_vote, stop_signal
from unstall.fixes.nemo import NEMO, SOURCE
from unstall.fixes.reviewed import reviewed

_MODULE = "nemo.utils.callbacks.preemption"


def _on_train_start(original: Callable[..., Any], callback: Any, trainer: Any, pl_module: Any) -> Any:
    result = original(callback, trainer, pl_module)
    if callback.preemption_enabled and step_vote.can_vote(trainer):
        stop_signal.listen(callback)
    return result


def on_train_batch_end(original: Callable[..., None], callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if getattr(callback, "preemption_enabled", True) and step_vote.can_vote(trainer):
        if not stop_signal.any_rank_was_signalled(trainer, callback):
            return
        callback._interrupted = True
    original(callback, trainer, *args, **kwargs)


PATCH = Patch(
    name="preemption",
    layer="never_block",
    why="`exp_manager`'s SIGTERM check waits for a broadcast every step, and hears only rank 0.",
    does="Agrees on `exp_manager`'s SIGTERM through the step's vote, from any rank.",
    library=NEMO,
    targets=(
        reviewed(f"{_MODULE}:PreemptionCallback.on_train_start", _on_train_start),
        reviewed(f"{_MODULE}:PreemptionCallback.on_train_batch_end", on_train_batch_end),
        reviewed(f"{_MODULE}:PreemptionCallback.interrupted"),
    ),
    upstream=f"{SOURCE}/utils/callbacks/preemption.py#L43",
    drop_when="NeMo checks for preemption without blocking",
    requires=(step_vote.PATCH,),
)
stop_signal.register(_MODULE, PATCH)
