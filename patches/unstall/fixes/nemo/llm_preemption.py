"""`nemo.lightning` has its own PreemptionCallback. It blocks as exp_manager's does, and gets the same vote."""

from collections.abc import Callable
from typing import Any

from unstall.engine import Patch
from unstall.fixes.lightning import step_vote, stop_signal
from unstall.fixes.nemo import NEMO, NEMO_2, SOURCE_2, preemption
from unstall.fixes.reviewed import reviewed

_MODULE = "nemo.lightning.pytorch.callbacks.preemption"


def _on_train_start(original: Callable[..., None], callback: Any, trainer: Any, pl_module: Any) -> None:
    original(callback, trainer, pl_module)
    if step_vote.can_vote(trainer):
        stop_signal.listen(callback)


PATCH = Patch(
    name="llm_preemption",
    layer="never_block",
    why="`nemo.lightning`'s SIGTERM check waits for a broadcast every step, and hears only rank 0.",
    does="Agrees on `nemo.lightning`'s SIGTERM through the step's vote, from any rank.",
    library=NEMO,
    needed_in=NEMO_2,
    targets=(
        reviewed(f"{_MODULE}:PreemptionCallback.on_train_start", _on_train_start),
        reviewed(f"{_MODULE}:PreemptionCallback.on_train_batch_end", preemption.on_train_batch_end),
        reviewed(f"{_MODULE}:PreemptionCallback.interrupted"),
    ),
    upstream=f"{SOURCE_2}/lightning/pytorch/callbacks/preemption.py#L113",
    drop_when="NeMo checks for preemption without blocking",
    requires=(step_vote.PATCH,),
)
stop_signal.register(_MODULE, PATCH)
