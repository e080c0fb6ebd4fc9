"""Each read of `trainer.log_dir` broadcasts rank 0's folder, so a read on some ranks only hangs the job.

We broadcast where all ranks are: before the set-up hooks, as stock does, and after them. A read uses that answer.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from unstall.engine import Patch, Target
from unstall.fixes.lightning import LIGHTNING, RUN_STAGE, SOURCE, step_vote
from unstall.fixes.reviewed import reviewed

# This rank's own folder at the last broadcast, and rank 0's. None asks for a broadcast at the next read.
_folders: WeakKeyDictionary[Any, tuple[Any, Any] | None] = WeakKeyDictionary()
_NO_BROADCAST = SimpleNamespace(broadcast=lambda folder: folder)


def _log_dir(original: Callable[..., Any], trainer: Any) -> Any:
    if trainer not in _folders:
        return original(trainer)
    view = SimpleNamespace(loggers=trainer.loggers, default_root_dir=trainer.default_root_dir, strategy=_NO_BROADCAST)
    own = original(view)
    known = _folders[trainer] = _folders[trainer] or (own, trainer.strategy.broadcast(own))
    return known[1] if own == known[0] else own  # the program has changed its logger since


def _agree_first(original: Callable[..., Any], trainer: Any) -> Any:
    if step_vote.spans_several_ranks(trainer):
        _folders[trainer] = None
        _ = trainer.log_dir
    return original(trainer)


PATCH = Patch(
    name="log_dir",
    layer="remove_causes",
    why="Reading `trainer.log_dir` on some ranks only hangs the job.",
    library=LIGHTNING,
    targets=(
        reviewed(".trainer.trainer:Trainer.log_dir", _log_dir),
        Target(".trainer.trainer:Trainer._Trainer__setup_profiler", _agree_first),
        Target(RUN_STAGE, _agree_first),
    ),
    upstream=f"{SOURCE}/pytorch/trainer/trainer.py",
    drop_when="Lightning remembers the folder",
)
