"""Lightning's own features, and trainers beside or inside the main one."""

from datetime import timedelta
from random import Random
from typing import Any

import torch
from torch.utils.data import DataLoader

from composing.habit import Habit
from composing.history import History
from composing.run import QUIET, Model, Run
from composing.shape import Shape
from lightning_api import EarlyStopping, ModelCheckpoint, Trainer, pl

_LONG = timedelta(hours=1)
_LocalEnvironment = pl.trainer.connectors.accelerator_connector.LightningEnvironment


class _InLockstepTraining(Habit):
    needs_all_ranks = True

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return ["on_train_batch_end"] if shape.entry == "fit" and not shape.joins else []


class Checkpoints(_InLockstepTraining):
    chance = 0.25

    def choose(self, random: Random) -> None:
        self.when = random.choice(["epoch", "best", "steps", "clock"])

    def before(self, run: Run, options: dict[str, Any]) -> None:
        settings: dict[str, dict[str, Any]] = {
            "epoch": {"save_last": True},
            "best": {"monitor": "train_loss_step", "filename": "{step}-{train_loss_step:.6f}"},
            "steps": {"every_n_train_steps": 2, "save_top_k": -1},
            "clock": {"train_time_interval": _LONG},
        }
        options["callbacks"].append(ModelCheckpoint(run.folder / "checkpoints", **settings[self.when]))
        options["enable_checkpointing"] = True

    def after(self, run: Run) -> None:
        for path in sorted(run.folder.glob("checkpoints/*.ckpt")) if run.rank == 0 else ():
            checkpoint = torch.load(path, map_location="cpu", weights_only=False)
            checkpoint["callbacks"].get("Timer", {}).pop("time_elapsed", None)  # no two runs take the same time
            run.note(path.name, checkpoint)


class SavesByHand(Habit):
    chance = 0.08
    needs_all_ranks = True

    def act(self, run: Run) -> None:
        run.trainer.save_checkpoint(run.folder / "by_hand.ckpt")


class StopsEarly(_InLockstepTraining):
    def choose(self, random: Random) -> None:
        self.by = random.choice(["callback", "flag", "max_steps", "a distant time limit"])

    def before(self, run: Run, options: dict[str, Any]) -> None:
        if self.by == "callback":
            options["callbacks"].append(EarlyStopping("train_loss_step", min_delta=100, patience=1))
        elif self.by == "max_steps":
            options["max_steps"] = 4
        elif self.by != "flag":
            options["max_time"] = _LONG

    def act(self, run: Run) -> None:
        if self.by == "flag" and run.batch:
            run.trainer.should_stop = True


class ValidatesOften(Habit):
    chance = 0.35

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return ["on_train_start"] if len(shape.stages) == 2 else []

    def before(self, run: Run, options: dict[str, Any]) -> None:
        options["val_check_interval"] = 2 if self.in_module else 1.0
        options["num_sanity_val_steps"] = -1 if self.every == 1 else 0


class TestsAfterwards(Habit):
    """With the same trainer."""

    def after(self, run: Run) -> None:
        if not any(habit.family == "raises" for habit in run.habits):
            run.note("test", run.trainer.test(run.module, run.loader("test"), verbose=False))


class Resumes(_InLockstepTraining):
    """With the same trainer, from a checkpoint, for one more epoch."""

    def after(self, run: Run) -> None:
        if not any(habit.family == "raises" for habit in run.habits):
            run.trainer.save_checkpoint(run.folder / "resumed.ckpt")
            run.trainer.strategy.barrier()
            run.trainer.fit_loop.max_epochs += 1
            run.call_trainer(ckpt_path=run.folder / "resumed.ckpt")


class FindsALearningRate(Habit):
    """The tuner swaps the trainer's loggers and callbacks, fits, and puts them back."""

    chance = 0.3

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        is_plain_fit = shape.stages == ["train"] and shape.job.ranks == 1 and not shape.manual_optimization
        return ["on_train_start"] if is_plain_fit else []

    def prepare(self, run: Run) -> None:
        run.folder.mkdir(exist_ok=True)
        finder = pl.tuner.Tuner(run.trainer).lr_find(run.module, run.loader("train"), num_training=3, update_attr=False)
        run.note("the tuner", finder.results)


class RunsANestedTrainer(Habit):
    """A probe of one device, inside a hook."""

    def choose(self, random: Random) -> None:
        self.entry = random.choice(["fit", "validate", "predict"])
        self.on_rank_zero_only = random.random() < 0.6
        self.raises = random.random() < 0.3
        self.has_run = False

    def act(self, run: Run) -> None:
        if self.has_run or (run.rank and self.on_rank_zero_only):
            return
        self.has_run = True
        device, history = self.shape.job.device, History()
        options = QUIET | {"logger": history, "log_every_n_steps": 1, "max_epochs": 1, "inference_mode": False}
        options |= {"accelerator": device, "devices": [run.rank] if device == "cuda" else 1}
        with torch.inference_mode(False), torch.enable_grad():
            trainer = Trainer(**options, plugins=[_LocalEnvironment()])
            try:
                result = getattr(trainer, self.entry)(Model(self._in_probe), DataLoader(torch.ones(3, 4)))
            except FloatingPointError as error:
                result = repr(error)
        run.note("nested trainer", (result, history.rows))

    def _in_probe(self, hook: str, in_module: bool, batch: int | None) -> None:
        if self.raises and hook.endswith("epoch_end"):
            raise FloatingPointError("the probe diverged")
