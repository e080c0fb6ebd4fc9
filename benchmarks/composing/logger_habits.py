"""The program's own dealings with its loggers, its bar and its metrics."""

import copy
import pickle
from random import Random
from typing import Any
from unittest import mock

import torch

from composing.habit import Habit
from composing.history import REFUSED_KEY, History
from composing.run import Run
from composing.shape import Shape
from lightning_api import LearningRateMonitor, TQDMProgressBar


class _UsesHistory(Habit):
    chance = 0.15

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return shape.hooks() if "history" in shape.loggers else []


class WritesDirectly(_UsesHistory):
    def choose(self, random: Random) -> None:
        self.write = random.choice(["number", "tensor", "refused", "hyperparameters"])

    def act(self, run: Run) -> None:
        logger = run.module.logger
        if self.write == "hyperparameters":
            logger.log_hyperparams({"batch": run.batch})
        else:
            value = torch.full((), 0.5, device=run.module.device) if self.write == "tensor" else 0.5
            try:
                logger.log_metrics({REFUSED_KEY if self.write == "refused" else "direct": value}, run.batch)
            except ConnectionError as error:
                run.note("a refused write", str(error))
        run.note("calls after a write", len(logger.rows))


class ReadsTheExperiment(_UsesHistory):
    def act(self, run: Run) -> None:
        run.note("experiment", run.module.logger.experiment[-2:])


class ReadsTheLoggerBetweenEpochs(_UsesHistory):
    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        between = ["on_train_epoch_start", "on_train_epoch_end", f"on_{shape.stages[0]}_end"]
        return [hook for hook in super().hooks(shape) if hook in between]

    def act(self, run: Run) -> None:
        run.note("rows", run.history.rows[-2:])


class CopiesTheLogger(_UsesHistory):
    family = "logger's attributes"

    def choose(self, random: Random) -> None:
        self.how = random.choice(["copy", "deepcopy", "pickle"])

    def act(self, run: Run) -> None:
        logger = run.module.logger
        twin = pickle.loads(pickle.dumps(logger)) if self.how == "pickle" else getattr(copy, self.how)(logger)
        run.note("the copy", (type(twin).__name__, sorted(vars(twin)), twin.rows[-1:]))
        twin.rows = []
        twin.log_metrics({"twin": 1.0})
        run.note("the copy's own write", twin.rows)


class AddsALogger(_UsesHistory):
    chance = 0.06

    def before(self, run: Run, options: dict[str, Any]) -> None:
        self.added = History()

    def act(self, run: Run) -> None:
        if self.added not in run.trainer.loggers:
            run.trainer.loggers = [*run.trainer.loggers, self.added]

    def after(self, run: Run) -> None:
        run.note("the added logger", self.added.rows)


class SpiesOnTheLogger(_UsesHistory):
    """It wraps the instance's method, as a test does with a mock."""

    chance = 0.08
    family = "logger's attributes"

    def prepare(self, run: Run) -> None:
        self.spy = mock.Mock(wraps=run.history.log_metrics)

    def act(self, run: Run) -> None:
        run.history.__dict__.setdefault("log_metrics", self.spy)

    def after(self, run: Run) -> None:
        run.note("the spy", (self.spy.call_count, run.history.__dict__.pop("log_metrics", None) is self.spy))


class FormatsTheBar(Habit):
    """In its own subclass's `get_metrics`, which Lightning calls."""

    chance = 0.25

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return ["on_train_start"] if shape.bar else []

    def before(self, run: Run, options: dict[str, Any]) -> None:
        class Bar(TQDMProgressBar):
            def get_metrics(self, *args: Any) -> dict[str, Any]:
                metrics = super().get_metrics(*args)
                run.note("the subclass's metrics", metrics)
                return {name: f"{value:.1e}" for name, value in metrics.items() if name != "v_num"}

        options["callbacks"] = [Bar() if type(each) is TQDMProgressBar else each for each in options["callbacks"]]


class SavesAndReadsTheCsv(Habit):
    chance = 0.3

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return shape.hooks() if "csv" in shape.loggers else []

    def act(self, run: Run) -> None:
        run.trainer.loggers[self.shape.loggers.index("csv")].save()
        run.note("saved", run.csv_text())


class MonitorsTheLearningRate(Habit):
    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return ["on_train_start"] if shape.loggers and shape.entry == "fit" else []

    def before(self, run: Run, options: dict[str, Any]) -> None:
        options["callbacks"].append(LearningRateMonitor("step" if self.every == 1 else "epoch"))


class ReadsMetricsInABatch(Habit):
    chance = 0.35

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return shape.batch_hooks()

    def choose(self, random: Random) -> None:
        sources = ["callback_metrics", "logged_metrics", "progress_bar_metrics"]
        self.source = random.choice(sources + ["bar"] * (4 if self.shape.bar else 0))
        self.on_rank_zero_only = random.random() < 0.5

    def act(self, run: Run) -> None:
        trainer = run.trainer
        if run.rank and self.on_rank_zero_only:
            return
        if self.source == "bar":
            run.note("the bar", trainer.progress_bar_callback.get_metrics(trainer, run.module))
        else:
            run.note(self.source, getattr(trainer, self.source))


class ReadsMetricsAtTheEpochsEnd(ReadsMetricsInABatch):
    """The first read reduces them, so every rank reads."""

    chance = 0.15
    needs_all_ranks = True

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return [hook for hook in shape.epoch_hooks() if hook.endswith("end")]

    def choose(self, random: Random) -> None:
        super().choose(random)
        self.on_rank_zero_only = False


class KeepsTheDeviceBusy(Habit):
    """Lets the host run ahead, so that a value which is read too early is wrong."""

    chance = 0.5

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return [shape.batch_hooks()[1]] if shape.job.device == "cuda" else []

    def act(self, run: Run) -> None:
        torch.cuda._sleep(20_000_000)
