"""One trainer call of a composed program, on one rank."""

import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from composing.habit import Habit
from composing.history import History
from composing.shape import BACKWARD_HOOKS, STAGES, Shape, step_hook
from lightning_api import Callback, CSVLogger, LightningModule, Trainer, pl

QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "enable_progress_bar": False}
_EDGES = ("start", "end", "epoch_start", "epoch_end", "batch_start", "batch_end")
_HOOKS = [*(f"on_{stage}_{edge}" for stage in STAGES.values() for edge in _EDGES), *BACKWARD_HOOKS, "on_fit_end"]


class Run:
    """Builds a trainer of the given shape, calls it, and passes each of its hooks on to the habits."""

    def __init__(self, name: str, shape: Shape, habits: list[Habit], rank: int, notes: list[str]) -> None:
        self.name, self.shape, self.habits, self.rank, self._notes = name, shape, habits, rank, notes
        self.folder = Path(name).resolve()
        self.batch = 0
        self.loader_options: dict[str, Any] = {}
        self.expected: BaseException | None = None
        """What a habit has raised, for the program to catch."""
        self.habits_are_on = False
        self.in_a_thread = False
        self.trainer: Any = None
        self.module = Model(self.on_hook, shape.manual_optimization)
        self.history = History(lambda: self.trainer.current_epoch)
        self.csv = CSVLogger(self.folder, version=0)
        self._join: Any = None

    def note(self, what: str, value: Any) -> None:
        """Record a value that must be the same in stock and patched, bit for bit."""
        self._notes.append(f"{self.name}, {what}: {_exact(value)}".replace(str(self.folder.parent), "."))

    def loader(self, stage: str) -> DataLoader:
        count = self.shape.batch_count(stage, self.rank)
        rows = [torch.full((4,), (index + 1) / 7 + self.rank) for index in range(count)]
        return DataLoader(rows, **self.loader_options)

    def execute(self) -> None:
        shape, job = self.shape, self.shape.job
        options = QUIET | {
            "accelerator": job.device,
            "devices": job.ranks,
            "strategy": pl.strategies.DDPStrategy() if job.ranks > 1 else "auto",
            "default_root_dir": self.folder,
            "max_epochs": shape.epochs,
            "accumulate_grad_batches": shape.accumulation,
            "log_every_n_steps": shape.log_every,
            "enable_progress_bar": shape.bar,
            "logger": [getattr(self, name) for name in shape.loggers] or False,
            "callbacks": [Relay(self.on_hook), *([pl.callbacks.TQDMProgressBar()] if shape.bar else [])],
            "use_distributed_sampler": False,
            "num_sanity_val_steps": 0,
        }
        for habit in self.habits:
            habit.before(self, options)
        self.trainer = Trainer(**options)
        for habit in self.habits:
            habit.prepare(self)
        self.habits_are_on = True
        try:
            if self.in_a_thread:
                with ThreadPoolExecutor(1) as thread:
                    self.note("result", thread.submit(self.call_trainer).result())
            else:
                self.note("result", self.call_trainer())
        except BaseException as error:
            if error is not self.expected:
                raise
            self.note("caught", (repr(error), traceback.extract_tb(error.__traceback__)[-1].name))
        self.habits_are_on = False
        for habit in self.habits:
            habit.after(self)
        self._note_state()

    def call_trainer(self, **options: Any) -> Any:
        shape = self.shape
        evaluation = [self.loader(shape.stages[-1]) for _ in range(shape.evaluation_loaders)]
        if shape.entry == "fit":
            return self.trainer.fit(self.module, self.loader("train"), evaluation or None, **options)
        quiet = {} if shape.entry == "predict" else {"verbose": False}
        return getattr(self.trainer, shape.entry)(self.module, evaluation, **quiet)

    def on_hook(self, hook: str, in_module: bool, batch: int | None) -> None:
        if not self.habits_are_on:
            return
        self.batch = self.batch if batch is None else batch
        if self.shape.joins and (hook, in_module) == ("on_train_epoch_end", False):
            self._join.__exit__(None, None, None)
        for habit in self.habits:
            habit.on_hook(self, hook, in_module)
        if self.shape.joins and (hook, in_module) == ("on_train_epoch_start", True):
            self._join = self.trainer.strategy.model.join()
            self._join.__enter__()

    def _note_state(self) -> None:
        self.note("weights", self.module.state_dict())
        self.note("progress", (self.trainer.global_step, self.trainer.current_epoch, self.trainer.state.status))
        for number, row in enumerate(self.history.rows):
            self.note(f"logger call {number}", row)
        if not any(habit.family == "raises" for habit in self.habits):
            # After an exception, a read could start reductions that the other ranks do not.
            for name in ("callback_metrics", "logged_metrics", "progress_bar_metrics"):
                self.note(name, getattr(self.trainer, name))
        self.note("metrics.csv", self.csv_text())
        self.note("random state", torch.rand(()))

    def csv_text(self) -> str | None:
        path = Path(self.folder, "lightning_logs", "version_0", "metrics.csv")
        return path.read_text() if self.rank == 0 and path.exists() else None


class Relay(Callback):
    """Passes on the callbacks' hooks, as `Model` does the module's. The loop below adds the methods to both."""

    def __init__(self, on_hook: Callable[[str, bool, int | None], None]) -> None:
        self.on_hook = on_hook


class Model(LightningModule):
    def __init__(self, on_hook: Callable[[str, bool, int | None], None], manual_optimization: bool = False) -> None:
        super().__init__()
        self.on_hook = on_hook
        self.automatic_optimization = not manual_optimization
        self.layer = torch.nn.Linear(4, 1)

    def _step(self, stage: str, batch: Any) -> Any:
        loss = self.layer(batch).square().mean()
        if stage != "predict":
            self.log(f"{stage}_loss", loss, on_step=True, on_epoch=True, prog_bar=True, batch_size=1)
        self.on_hook(step_hook(stage), True, None)
        return loss

    def training_step(self, batch: Any, index: int) -> Any:
        loss = self._step("train", batch)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch: Any, index: int, dataloader_idx: int = 0) -> Any:
        return self._step("validation", batch)

    def test_step(self, batch: Any, index: int, dataloader_idx: int = 0) -> Any:
        return self._step("test", batch)

    def predict_step(self, batch: Any, index: int, dataloader_idx: int = 0) -> Any:
        return self._step("predict", batch)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.01)


def _forward(hook: str, in_module: bool) -> Callable[..., None]:
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        starts_batch = hook.endswith("batch_start") and not in_module
        self.on_hook(hook, in_module, args[3] if starts_batch else None)

    return method


for _hook in _HOOKS:
    setattr(Relay, _hook, _forward(_hook, in_module=False))
    setattr(Model, _hook, _forward(_hook, in_module=True))


def _exact(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"tensor({value.tolist()}, {value.dtype}, {value.device})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_exact(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_exact, value)) + "]"
    return repr(value)
