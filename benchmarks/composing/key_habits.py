"""Logged keys and collectives that pair up between ranks, although some look as if they would not."""

from random import Random
from typing import Any

import torch
import torch.distributed as distributed
import torchmetrics

from composing.habit import Habit
from composing.run import Run
from composing.shape import Shape


class _Logs(Habit):
    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return [] if shape.entry == "predict" else shape.batch_hooks(cls.needs_all_ranks or cls.needs_quiet)

    def choose(self, random: Random) -> None:
        self.form = random.choice(["float", "int", "device tensor", "cpu tensor"])
        self.reduce_fx = random.choice(["mean", "sum", "max"])
        self.prog_bar = random.random() < 0.5

    def value(self, run: Run) -> Any:
        number = 1 + run.rank + run.batch / 3
        if self.form.endswith("tensor"):  # NCCL cannot reduce one that stays on the CPU
            stays_on_cpu = self.form == "cpu tensor" and self.shape.job.ranks == 1
            return torch.tensor(number, device="cpu" if stays_on_cpu else run.module.device)
        return int(number) if self.form == "int" else number

    def log(self, run: Run, key: str, on_step: bool = True, on_epoch: bool = False, **options: Any) -> None:
        options = {"sync_dist": True, "reduce_fx": self.reduce_fx, "prog_bar": self.prog_bar} | options
        run.module.log(key, self.value(run), on_step=on_step, on_epoch=on_epoch, batch_size=1, **options)


class SyncsAKey(_Logs):
    chance = 0.3
    needs_all_ranks = True

    def act(self, run: Run) -> None:
        self.log(run, "synced", on_epoch=self.every == 1)


class SyncsAKeyAtTheEpochsEnd(_Logs):
    """Each rank logs it in batches of its own, however many it has."""

    chance = 0.25
    needs_all_ranks = True

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return [] if shape.entry == "predict" else shape.batch_hooks()

    def on_hook(self, run: Run, hook: str, in_module: bool) -> None:
        # Keys are reduced in the order in which they were first logged, so all ranks begin together.
        is_due = run.batch < self.shape.accumulation or run.batch % self.every == run.rank % self.every
        if (hook, in_module) == (self.hook, self.in_module) and is_due:
            self.log(run, "by_epoch", on_step=False, on_epoch=True)


class NamesAKeyByRank(_Logs):
    needs_all_ranks = True

    def act(self, run: Run) -> None:
        self.log(run, f"memory/rank{run.rank}", on_epoch=self.every == 2)


class LogsOnRankZeroOnly(_Logs):
    def act(self, run: Run) -> None:
        if run.rank == 0:
            self.log(run, "rank_zero", sync_dist=False, rank_zero_only=True)


class ChangesATensorAfterLoggingIt(_Logs):
    def act(self, run: Run) -> None:
        value = torch.full((), float(run.batch), device=run.module.device)
        run.module.log("reused", value, on_step=True, on_epoch=False, prog_bar=self.prog_bar)
        value.add_(100)


class LogsAnUnusualValue(_Logs):
    def choose(self, random: Random) -> None:
        super().choose(random)
        self.form = random.choice(["bool", "int64", "float64", "float16", "bfloat16"])
        self.number = random.choice(
            [0.1, 2.0**24 + 1, -0.0, float("nan"), float("inf")][: 2 if "int" in self.form else 5]
        )

    def value(self, run: Run) -> Any:
        return torch.tensor([self.number], dtype=torch.float64).to(getattr(torch, self.form)).to(run.module.device)

    def act(self, run: Run) -> None:
        self.log(run, "unusual", on_epoch=self.every == 1, sync_dist=False)


class SyncsInDifferentBatches(_Logs):
    """Each rank logs once for each dataloader: in its last batch, or in the one of its own number."""

    chance = 0.25
    needs_quiet = True

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        evaluation = [hook for hook in shape.batch_hooks() if "validation" in hook or "test" in hook]
        return evaluation if shape.job.ranks > 1 else []

    def choose(self, random: Random) -> None:
        super().choose(random)
        self.every = 1

    def act(self, run: Run) -> None:
        last = self.shape.batch_count(self.shape.stages[-1], run.rank) - 1
        if run.batch == (last if self.shape.uneven else run.rank):
            self.log(run, "seen")


class SyncsInDifferentHooks(_Logs):
    """Rank 0 logs in one hook and its peers in a later one, with no collective in between."""

    needs_quiet = True

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        first = ["training_step", "on_after_backward", "validation_step", "test_step"]
        return [hook for hook in super().hooks(shape) if hook in first and shape.job.ranks > 1]

    def on_hook(self, run: Run, hook: str, in_module: bool) -> None:
        later = {"training_step": "on_before_backward", "on_after_backward": "on_train_batch_end"}
        peers_hook = later.get(self.hook, f"on_{self.hook.removesuffix('_step')}_batch_end")
        if in_module and hook == (peers_hook if run.rank else self.hook) and run.batch % self.every == 0:
            self.log(run, "moved")


class PairsAKeyWithOwnReduction(_Logs):
    """Rank 0 has Lightning reduce the value, and its peers do so by hand."""

    chance = 0.06
    needs_all_ranks = True

    def act(self, run: Run) -> None:
        value = torch.full((), 1.0 + run.rank, device=run.module.device)
        if run.rank == 0:
            run.module.log("by_hand", value, on_step=True, on_epoch=False, sync_dist=True, reduce_fx="sum")
        else:
            run.note("reduced by hand", run.trainer.strategy.reduce(value, reduce_op="sum"))


class SyncsInASmallerGroup(_Logs):
    needs_all_ranks = True

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return super().hooks(shape) if shape.job.ranks == 3 else []

    def on_hook(self, run: Run, hook: str, in_module: bool) -> None:
        if (hook, in_module) == (f"on_{self.shape.stages[0]}_start", False):
            self.group = distributed.new_group([1, 2])
        super().on_hook(run, hook, in_module)

    def act(self, run: Run) -> None:
        if run.rank:
            self.log(run, "of_a_pair", sync_dist_group=self.group)


class LogsAMetricObject(_Logs):
    needs_all_ranks = True
    family = "metric"

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return [] if shape.entry == "predict" else [shape.batch_hooks()[1]]

    def before(self, run: Run, options: dict[str, Any]) -> None:
        run.module.score = torchmetrics.MeanMetric()

    def act(self, run: Run) -> None:
        run.module.score.update(run.rank + run.batch / 3)
        run.module.log("score", run.module.score, on_step=False, on_epoch=True, prog_bar=self.prog_bar)


class ComputesAMetricOnRankZero(LogsAMetricObject):
    """Rank 0's `compute` pairs with Lightning's on the other ranks, and its result is then cached."""

    needs_all_ranks = False
    needs_quiet = True

    def on_hook(self, run: Run, hook: str, in_module: bool) -> None:
        super().on_hook(run, hook, in_module)
        if (hook, in_module, run.rank) == (f"on_{self.shape.stages[0]}_epoch_end", self.prog_bar, 0):
            run.note("score", run.module.score.compute())


class CallsACollective(Habit):
    chance = 0.25
    needs_all_ranks = True

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return super().hooks(shape) if shape.job.ranks > 1 else []

    def choose(self, random: Random) -> None:
        self.call = random.choice(["all_reduce", "async", "all_gather", "object", "barrier", "send", "log_dir"])

    def act(self, run: Run) -> None:
        value: Any = torch.full((2,), 1.0 + run.rank, device=run.module.device)
        if self.call == "all_reduce":
            distributed.all_reduce(value)
        elif self.call == "async":
            distributed.all_reduce(value, async_op=True).wait()
        elif self.call == "all_gather":
            value = run.module.all_gather(value)
        elif self.call == "object":
            value = run.trainer.strategy.broadcast({"from": run.rank})
        elif self.call == "barrier":
            run.trainer.strategy.barrier()
        elif self.call == "log_dir":
            value = str(run.trainer.log_dir)
        elif run.rank == 0:
            distributed.recv(value, 1)
        elif run.rank == 1:
            distributed.send(value, 0)
        run.note(self.call, value)
