"""The timer behind `max_time` and `max_time_per_run` broadcasts rank 0's verdict every step, and waits for it.

Rank 0 now votes, and Lightning's own check runs only when the vote says that time is up.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from unstall.engine import Patch, Target
from unstall.fixes.lightning import LIGHTNING, SOURCE, step_vote
from unstall.fixes.reviewed import reviewed

_TIMER = ".callbacks.timer:Timer"
_at_step_end = ContextVar("the check is a step's, not a fit's or an epoch's", default=False)


def _on_train_batch_end(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    token = _at_step_end.set(True)
    try:
        original(*args, **kwargs)
    finally:
        _at_step_end.reset(token)


# Only the base class's check waits for the vote. What a subclass adds, as NeMo's does, still runs every step.
def _check_time_remaining(original: Callable[..., None], timer: Any, trainer: Any) -> None:
    if _at_step_end.get() and step_vote.can_vote(trainer):
        time_is_up = trainer.is_global_zero and timer.time_elapsed() >= timer._duration
        if not step_vote.any_rank_said_yes(trainer, timer, time_is_up):
            return
    original(timer, trainer)


PATCH = Patch(
    name="time_limit",
    layer="never_block",
    why="`max_time` and `max_time_per_run` wait for two broadcasts every step.",
    does="Decides `max_time` through the step's vote.",
    library=LIGHTNING,
    targets=(
        Target(f"{_TIMER}.on_train_batch_end", _on_train_batch_end),
        reviewed(f"{_TIMER}._check_time_remaining", _check_time_remaining),
    ),
    upstream=f"{SOURCE}/pytorch/callbacks/timer.py#L172",
    drop_when="Lightning's timer stops waiting for its broadcast",
    requires=(step_vote.PATCH,),
)
