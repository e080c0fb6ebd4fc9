"""Each read of `trainer.log_dir` broadcasts rank 0's folder, so a read on some ranks only hangs the job.

We keep the answer of a run's first broadcast, which Lightning makes on all ranks, and later reads use that. The set-up
hooks may change rank 0's folder. It passes the new one on through the store, so we add no collective.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from unstall.engine import Patch, Target
from unstall.fixes.lightning import LIGHTNING, NEW_ATTEMPT, PROFILER_SETUP, RUN_STAGE, SOURCE, spans_several_ranks
from unstall.fixes.reviewed import reviewed
from unstall.ranks.store import Store, attempt_store

_NO_BROADCAST = SimpleNamespace(broadcast=lambda folder: folder)


@dataclass
class _Folders:
    own: Any
    """This rank's, when it last learnt rank 0's."""
    rank_zeros: Any
    unread_update: Store | None = None


_folders: WeakKeyDictionary[Any, _Folders | None] = WeakKeyDictionary()  # None asks for a broadcast at the next read


def _log_dir(original: Callable[..., Any], trainer: Any) -> Any:
    if trainer not in _folders:
        return original(trainer)
    view = SimpleNamespace(loggers=trainer.loggers, default_root_dir=trainer.default_root_dir, strategy=_NO_BROADCAST)
    own = original(view)
    known = _folders[trainer] = _folders[trainer] or _Folders(own, trainer.strategy.broadcast(own))
    if known.unread_update:
        with suppress(RuntimeError):  # the store's host has gone
            if posted := known.unread_update.peek("folder"):
                known = _folders[trainer] = _Folders(own, pickle.loads(bytes.fromhex(posted)))
    return known.rank_zeros if own == known.own else own  # the program has changed its logger since


def _setup_profiler(original: Callable[..., None], trainer: Any) -> None:
    if spans_several_ranks(trainer):
        _folders[trainer] = None
    original(trainer)


def _run_stage(original: Callable[..., Any], trainer: Any) -> Any:
    """The stage begins with a barrier, so the other ranks find the note when their loops start."""
    known = _folders.get(trainer)
    if known:
        store = known.unread_update = attempt_store("log_dir")
        if trainer.is_global_zero:
            store.post("folder", pickle.dumps(trainer.log_dir).hex())
    return original(trainer)


def _read_update(original: Callable[..., Any], loop: Any, *args: Any, **kwargs: Any) -> Any:
    """Now, since the store may be gone when the program reads the folder after the run."""
    known = _folders.get(loop.trainer)
    if known and known.unread_update:
        _ = loop.trainer.log_dir
        known.unread_update = None
    return original(loop, *args, **kwargs)


PATCH = Patch(
    name="log_dir",
    layer="remove_causes",
    why="Reading `trainer.log_dir` on some ranks only hangs the job.",
    does="Lets any rank read `trainer.log_dir` alone.",
    library=LIGHTNING,
    targets=(
        reviewed(".trainer.trainer:Trainer.log_dir", _log_dir),
        NEW_ATTEMPT,
        Target(PROFILER_SETUP, _setup_profiler),
        Target(RUN_STAGE, _run_stage),
        Target(".loops.fit_loop:_FitLoop.run", _read_update),
        Target(".loops.evaluation_loop:_EvaluationLoop.run", _read_update),
        Target(".loops.prediction_loop:_PredictionLoop.run", _read_update),
    ),
    upstream=f"{SOURCE}/pytorch/trainer/trainer.py",
    drop_when="Lightning remembers the folder",
)
