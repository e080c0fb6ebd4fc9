"""Each model-parallel rank writes its part under the final name, then deletes its part of the previous checkpoint
without waiting for the others. A kill in between leaves neither checkpoint whole.

The ranks now write under a temporary name, meet, rename, and meet again before anything is deleted. The folder
`unfinished` exists from the start of a save until its `-last` checkpoint is in place, which tells `whole_resume` that
the top-k checkpoint saved just before may be the newest.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from unstall import checkpoint_folder as stored
from unstall.engine import Patch
from unstall.fixes.nemo import NEMO, SAVER, SOURCE
from unstall.fixes.reviewed import reviewed

_STRATEGY = "nemo.collections.nlp.parts.nlp_overrides:NLPDDPStrategy"
_MARKS_UNFINISHED_SAVES = ("2def74283fe0",)  # NeMo 2's way, which builds after 1.23 already have
_saver: ContextVar[Any] = ContextVar("the callback that is saving", default=None)


# Only the callback is known to save on every rank. A script's own save may run on one, and must meet nobody.
def _save_from_callback(original: Callable[..., None], saver: Any, *args: Any, **kwargs: Any) -> None:
    token = _saver.set(saver)
    try:
        original(saver, *args, **kwargs)
    finally:
        _saver.reset(token)


def _save(
    original: Callable[..., None], strategy: Any, checkpoint: Any, filepath: Any, storage_options: Any = None
) -> None:
    saver = _saver.get()
    if saver is None or not _writes_plain_files(strategy, filepath):
        return original(strategy, checkpoint, filepath, storage_options)

    def write(path: Path) -> None:
        original(strategy, checkpoint, str(path), storage_options)

    marker = Path(filepath).with_name(stored.UNFINISHED)
    if strategy.is_global_zero:
        marker.mkdir(parents=True, exist_ok=True)
    (_save_folder if _is_sharded(strategy) else _save_files)(strategy, write, Path(filepath))
    strategy.barrier()
    if strategy.is_global_zero and (not saver.save_last or str(filepath) == saver.last_model_path):
        with suppress(OSError):  # it holds an earlier run's leftovers, or another job's save
            marker.rmdir()


def _save_files(strategy: Any, write: Callable[[Path], None], path: Path) -> None:
    from nemo.utils import AppState
    from nemo.utils.model_utils import inject_model_parallel_rank

    write(stored.hidden_file(path, stored.UNFINISHED))
    part = Path(inject_model_parallel_rank(path))
    written = stored.hidden_file(part, stored.UNFINISHED)
    is_writer = strategy.is_global_zero or AppState().data_parallel_rank == 0
    if is_writer:
        with written.open("rb+") as file:
            os.fsync(file.fileno())  # or a node that dies could take the only copy with it
    strategy.barrier()
    if is_writer:
        written.replace(part)


def _save_folder(strategy: Any, write: Callable[[Path], None], path: Path) -> None:
    folder = stored.without_extension(path)
    written = stored.hidden_folder(folder, stored.UNFINISHED)
    if strategy.is_global_zero:
        shutil.rmtree(written, ignore_errors=True)  # megatron-core refuses a folder that is not empty
    if strategy.broadcast(strategy.is_global_zero and stored.is_intact(folder)):
        return  # as stock, which keeps a whole one of the same name
    write(stored.hidden_folder(path, stored.UNFINISHED))
    strategy.barrier()
    if strategy.is_global_zero:
        if folder.exists():
            stored.set_aside(folder)
        written.rename(folder)


def _remove(original: Callable[..., None], strategy: Any, filepath: Any) -> None:
    """A half-deleted folder can look whole, so it loses its name first. One that is already gone is no error."""
    if not (_writes_plain_files(strategy, filepath) and _is_sharded(strategy)):
        return original(strategy, filepath)
    folder = stored.without_extension(filepath)
    if strategy.is_global_zero and folder.exists():
        discarded = stored.hidden_folder(folder, stored.DISCARDED)
        shutil.rmtree(discarded, ignore_errors=True)
        discarded.parent.mkdir(exist_ok=True)
        folder.rename(discarded)
        shutil.rmtree(discarded.parent, ignore_errors=True)


def _writes_plain_files(strategy: Any, filepath: Any) -> bool:
    from pytorch_lightning.plugins import TorchCheckpointIO

    return type(strategy.checkpoint_io) is TorchCheckpointIO and "://" not in str(filepath)


def _is_sharded(strategy: Any) -> bool:
    return getattr(strategy.lightning_module, "sharded_state_dict", lambda: None)() is not None


PATCH = Patch(
    name="whole_saves",
    layer="survive",
    why="A kill during a save can leave neither the new checkpoint nor the previous one whole.",
    does="Saves under a temporary name, and renames once every rank has written.",
    library=NEMO,
    needed_in="<2",
    targets=(
        reviewed(f"{SAVER}._save_checkpoint", _save_from_callback, cured=_MARKS_UNFINISHED_SAVES),
        reviewed(f"{_STRATEGY}.save_checkpoint", _save),
        reviewed(f"{_STRATEGY}.remove_checkpoint", _remove),
    ),
    upstream=f"{SOURCE}/collections/nlp/parts/nlp_overrides.py",
    drop_when="NeMo is 2.0 or later",
)
