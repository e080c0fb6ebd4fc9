"""Lightning runs its `on_exception` callbacks before an error is printed. If one rank raised and a callback starts a
collective, as saving a checkpoint does, the job hangs and nobody ever sees the error.

We name the error at once, in one line, and change nothing else: the program may yet catch it. If the rank does block
in a collective that cannot pair, the watchdog has it print the whole traceback, and ends the job.
"""

import textwrap
import traceback
from collections.abc import Callable
from typing import Any

from unstall.engine import Patch, Target
from unstall.engine.binding import drop_wrapper_frames
from unstall.errors import RanksDisagree
from unstall.fixes.lightning import HANDLE_INTERRUPT, LIGHTNING, RUN, ends_a_tuner_trial
from unstall.frames.owner import Owner, owner_of_frame
from unstall.frames.symptoms import is_own, message_of
from unstall.messages import say


def _run(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(trainer, *args, **kwargs)
    except Exception as error:
        # A guard's error is the same on every rank, and a rank that has merely lost a peer would bury the cause.
        is_news = is_own(error) and not (ends_a_tuner_trial(error) or isinstance(error, RanksDisagree))
        if is_news and trainer.world_size > 1:
            say(f"rank {trainer.global_rank} raised at step {trainer.global_step}, {_in_one_line(error)}")
        raise


def _in_one_line(error: Exception) -> str:
    places = list(traceback.walk_tb(error.__traceback__))
    frame, line = ([place for place in places if owner_of_frame(place[0]) is Owner.USER] or places)[-1]
    message = textwrap.shorten(message_of(error), 400, placeholder=" ...")
    return f"in {frame.f_code.co_filename}:{line}: {type(error).__name__}: {message}".removesuffix(": ")


def _handle_interrupt(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except Exception as error:
        drop_wrapper_frames(error)
        raise


PATCH = Patch(
    name="first_error",
    layer="remove_causes",
    why="An error on one rank is never printed if an `on_exception` callback then starts a collective.",
    does="Names a rank's error before its handlers can hang.",
    library=LIGHTNING,
    targets=(Target(RUN, _run), Target(HANDLE_INTERRUPT, _handle_interrupt)),
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/20187",
    drop_when="Lightning prints the error first and keeps collectives out of its handlers",
)
