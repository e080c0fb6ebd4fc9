"""The timer behind `max_time` and `max_time_per_run` broadcasts rank 0's verdict every step, and waits for it.

Rank 0 now votes, and Lightning's own check runs only when the vote says that time is up.
"""

from collections.abc import Callable
from typing import Any

from unstall.engine import Patch, Target
from unstall.fixes.lightning import LIGHTNING, SOURCE, step_vote

_TIMER = "pytorch_lightning.callbacks.timer:Timer"


def _on_train_batch_end(original: Callable[..., None], timer: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    # A subclass with a check of its own may stop for other reasons, so it must run every step.
    own_check = sum("_check_time_remaining" in vars(cls) for cls in type(timer).__mro__) > 1
    if timer._duration is not None and timer._interval == "step" and not own_check and step_vote.can_vote(trainer):
        time_is_up = trainer.is_global_zero and timer.time_elapsed() >= timer._duration
        if not step_vote.any_rank_said_yes(trainer, timer, time_is_up):
            return
    original(timer, trainer, *args, **kwargs)


PATCH = Patch(
    name="time_limit",
    why="`max_time` and `max_time_per_run` wait for two broadcasts every step.",
    library=LIGHTNING,
    targets=(
        Target(f"{_TIMER}.on_train_batch_end", _on_train_batch_end, "fc47022c5ba8"),
        Target(f"{_TIMER}._check_time_remaining", None, "293a0bc8ce74"),
    ),
    upstream=f"{SOURCE}/pytorch/callbacks/timer.py#L172",
    drop_when="Lightning's timer stops waiting for its broadcast",
    requires=(step_vote.PATCH,),
)
