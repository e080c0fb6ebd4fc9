"""Lightning runs its `on_exception` callbacks before an error is printed. If one rank raised and a callback starts a
collective, as saving a checkpoint does, the job hangs and nobody ever sees the error.

We print it at once. Then the ranks find out through the store whether they all raised. If they did, the callbacks run
as in stock. If not, a collective could never finish, so it is refused and the error goes on to end the process.
"""

import itertools
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target
from unstall.engine.binding import Binding, drop_wrapper_frames
from unstall.errors import RanksDisagree
from unstall.fixes.lightning import HANDLE_INTERRUPT, LIGHTNING, RUN
from unstall.watch.inside import error_notes, session
from unstall.watch.inside.collectives import replace_methods
from unstall.watch.stacks import OUR_FOLDER

_PATIENCE_SECONDS = 3.0
_GIVEN_UP = 1 << 32
_runs = itertools.count()
_refusals: list[Binding] = []


class _Refused(RuntimeError):
    pass


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Refused("unstall: only some ranks raised, so a collective cannot finish")


def _allow_collectives() -> None:
    while _refusals:
        _refusals.pop().undo()


def _all_ranks_raised(run: int) -> bool:
    """Every rank that asks gets the same answer."""
    distributed = torch.distributed
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")  # torchrun's store can outlast an attempt
    store = distributed.PrefixStore(
        f"unstall/raised/{restart}/{run}", distributed.distributed_c10d._get_default_store()
    )
    ranks = distributed.get_world_size()

    def is_confirmed() -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (confirmed := store.add("all", 0)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return bool(confirmed)

    with suppress(RuntimeError):  # the store's host has gone
        if store.add("count", 1) == ranks:  # the last to come, and nobody has given up
            store.add("all", 1)
        return is_confirmed() or (store.add("count", _GIVEN_UP) % _GIVEN_UP >= ranks and is_confirmed())
    return False


def _print(error: Exception, trainer: Any) -> None:
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:-1] = [frame for frame in shown.stack[:-1] if not frame.filename.startswith(OUR_FOLDER)]
    text = "".join(shown.format())
    with suppress(OSError, ValueError):  # closed
        sys.stdout.flush()
        sys.stderr.write(f"\nunstall: rank {trainer.global_rank} raised at step {trainer.global_step}:\n{text}")
        sys.stderr.flush()


def _run(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _allow_collectives()
    if trainer.world_size == 1:
        return original(trainer, *args, **kwargs)
    run = next(_runs)
    try:
        return original(trainer, *args, **kwargs)
    except Exception as error:
        if type(error).__name__ == "_TunerExitException":
            raise
        is_symptom = error_notes.describe(error)["is_symptom"]
        # A guard has said its piece, and a rank that has merely lost a peer would bury the cause.
        if not isinstance(error, RanksDisagree) and not is_symptom:
            _print(error, trainer)
        if session.recorder:
            session.recorder.note_error(error)  # the watchdog's own wrapper may lie outside this one
        in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not in_group or is_symptom or not _all_ranks_raised(run):
            if session.recorder:
                session.recorder.fail()
            if in_group:
                _refusals.extend(replace_methods(lambda name, method: _refuse))
        raise


def _handle_interrupt(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(trainer, *args, **kwargs)
    except _Refused as refusal:
        error = refusal.__context__ or refusal
    except Exception as raised:
        drop_wrapper_frames(raised)
        raise
    finally:
        _allow_collectives()
    sys.stderr.write(f"unstall: rank {trainer.global_rank} left a callback that needs all ranks after an error.\n")
    for logger in trainer.loggers:  # the refusal cut Lightning's own clean-up short
        logger.finalize("failed")
    drop_wrapper_frames(error)
    raise error


PATCH = Patch(
    name="first_error",
    layer="remove_causes",
    why="An error on one rank is never printed if an `on_exception` callback then starts a collective.",
    library=LIGHTNING,
    targets=(Target(RUN, _run), Target(HANDLE_INTERRUPT, _handle_interrupt)),
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/20187",
    drop_when="Lightning prints the error first and keeps collectives out of its handlers",
)
