"""`resume_if_exists` takes whichever `-last` file it lists first, whole or not, and refuses to choose between two
distributed checkpoints. The top-k check at start-up counts torn checkpoints, and deletes whole ones to make room.

Every rank now picks the newest whole checkpoint. Ranks reach that point at different times and cannot talk yet, so
nothing in the folder changes until all have loaded and agree. Then rank 0 sets aside what would mislead stock.
"""

import inspect
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from unstall import checkpoint_folder as stored
from unstall.checkpoint_folder import Checkpoint
from unstall.engine import Patch, Target
from unstall.errors import UnstallError
from unstall.fixes.nemo import NEMO, SAVER, SOURCE
from unstall.fixes.reviewed import reviewed
from unstall.messages import warn

_SKIPS_UNFINISHED_SAVES = ("a8da4901cd8f",)  # NeMo 2's way, which builds after 1.23 already have
_folders: WeakKeyDictionary[Any, Path] = WeakKeyDictionary()  # by trainer, until it starts to train
_beyond_top_k: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()  # by callback


def newest_whole(folder: Path, checkpoints: list[Checkpoint]) -> Checkpoint | None:
    """A `-last` one, as in stock, unless a save was cut off between its top-k checkpoint and its `-last` one."""
    last = _newest(c for c in checkpoints if c.is_last)
    later = _newest(c for c in checkpoints if not c.is_last and (last is None or c.step > last.step))
    # Someone who rolls back by renaming an old checkpoint to -last leaves later steps behind, written before that.
    if later and (last is None or later.written_at >= last.placed_at):
        was_cut_off = (folder / stored.UNFINISHED).exists() or not all(c.is_whole for c in checkpoints)
        return later if was_cut_off else last
    return last


def _newest(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    whole = (c for c in checkpoints if not c.path.name.endswith(f"-EMA{stored.EXTENSION}") and c.is_whole)
    return max(whole, key=lambda c: (c.step, c.written_at), default=None)


def _check_resume(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if given["resume_if_exists"] and given["log_dir"] and "://" not in str(given["dirpath"]):
        folder = Path(given["dirpath"] or Path(given["log_dir"], "checkpoints"))
        checkpoints = stored.scan(folder)
        if not any(stored.without_extension(c.path).name.endswith("end") for c in checkpoints):  # a finished run
            _folders[given["trainer"]] = folder
            given.update(_choice(folder, checkpoints, given["resume_ignore_no_checkpoint"]))
    original(**given)


def _choice(folder: Path, checkpoints: list[Checkpoint], may_start_afresh: bool) -> dict[str, Any]:
    """The arguments that make NeMo's own function do as we chose."""
    if chosen := newest_whole(folder, checkpoints):
        return {"resume_if_exists": False, "resume_from_checkpoint": str(chosen.path)}
    torn = [c for c in checkpoints if c.is_last]
    if not torn:
        return {}
    if may_start_afresh and all(c.was_being_renamed for c in torn):  # the job's first save
        return {"resume_if_exists": False}
    part = next(part for part in torn[-1].parts if not stored.is_intact(part))
    raise UnstallError(
        f"no checkpoint in {folder} is whole: {part} is {'cut short' if part.exists() else 'missing'}. "
        "Restore one, or move the folder away to train from the start."
    )


def _saved_paths(original: Callable[..., Iterable[Path]], saver: Any) -> list[Path]:
    torn = {part for c in stored.scan(Path(saver.dirpath)) if len(c.parts) == 1 and not c.is_whole for part in c.parts}
    return [path for path in original(saver) if path not in torn]


def _note_surplus(original: Callable[..., None], saver: Any, filepath: str) -> None:
    _beyond_top_k.setdefault(saver, set()).add(stored.without_extension(filepath).name)


def _on_train_start(original: Callable[..., None], saver: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(saver, trainer, *args, **kwargs)
    if not hasattr(saver, "nemo_topk_check_previous_run"):
        return
    # NeMo would delete the checkpoint that it was started from as "the previous -last", even from another folder.
    previous = Checkpoint(Path(saver.last_model_path), ())
    if not previous.is_last or previous.path.parent.resolve() != Path(saver.dirpath).resolve():
        saver.last_model_path = ""
    if folder := _folders.pop(trainer, None):
        _require_one_choice(trainer, folder)
        if trainer.is_global_zero:
            _tidy(folder, saver, stored.without_extension(trainer.ckpt_path or "").name)
        trainer.strategy.barrier()


def _require_one_choice(trainer: Any, folder: Path) -> None:
    mine = Path(trainer.ckpt_path or "no checkpoint").name
    rank_zeros = trainer.strategy.broadcast(mine)
    if not trainer.strategy.reduce_boolean_decision(mine == rank_zeros, all=True):
        raise RuntimeError(
            f"unstall: the ranks resumed from different checkpoints: rank 0 from {rank_zeros}, and rank "
            f"{trainer.global_rank} from {mine}. Every node must see the same {folder}."
        )


def _tidy(folder: Path, saver: Any, resumed_from: str) -> None:
    checkpoints = stored.scan(folder)
    last = _newest(c for c in checkpoints if c.is_last)
    if any(not c.is_last and stored.without_extension(c.path).name == resumed_from for c in checkpoints):
        (folder / stored.UNFINISHED).mkdir(exist_ok=True)  # the next restart must make the same choice
    in_use = {resumed_from, *(stored.without_extension(path).name for path in saver.best_k_models)}
    for checkpoint in checkpoints:
        name = stored.without_extension(checkpoint.path).name
        if not checkpoint.is_whole:
            reason = "is not whole"
        elif checkpoint.is_last and checkpoint is not last:
            reason = "has a successor"
        elif name in _beyond_top_k.get(saver, set()) - in_use:
            reason = "is beyond save_top_k"
        else:
            continue
        moved = [stored.set_aside(part) for part in checkpoint.parts if os.path.lexists(part)]
        warn(f"checkpoint {name} {reason}. It is set aside as {moved[0]}, and can be deleted.")
    stored.delete_leftovers(folder)


PATCH = Patch(
    name="whole_resume",
    layer="survive",
    why="After a kill during a save, `resume_if_exists` can pick a torn checkpoint, fail, or delete a whole one.",
    does="Resumes from the newest whole checkpoint.",
    library=NEMO,
    needed_in="<2",
    targets=(
        reviewed("nemo.utils.exp_manager:check_resume", _check_resume, cured=_SKIPS_UNFINISHED_SAVES),
        reviewed(f"{SAVER}.nemo_topk_check_previous_run"),
        Target(f"{SAVER}._saved_checkpoint_paths", _saved_paths),
        Target(f"{SAVER}._del_model_without_trainer", _note_surplus),
        Target("pytorch_lightning.callbacks.model_checkpoint:ModelCheckpoint.on_train_start", _on_train_start),
    ),
    upstream=f"{SOURCE}/utils/exp_manager.py#L552",
    drop_when="NeMo is 2.0 or later",
)
