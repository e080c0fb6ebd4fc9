"""Exceptions that the program catches."""

import time
from random import Random
from typing import Any

import torch

from composing.habit import Habit
from composing.run import Run
from composing.shape import Shape
from lightning_api import OnExceptionCheckpoint


class Pruned(Exception):
    pass


# Some look like a dying job's, by their type or their words.
ERRORS = {
    "pruned": lambda: Pruned("the trial is pruned"),
    "value": lambda: ValueError("a known bug"),
    "memory": lambda: torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    "upload": lambda: ConnectionResetError("Connection reset by peer"),
    "exit": lambda: SystemExit(0),
}


class _Raises(Habit):
    family = "raises"

    def choose(self, random: Random) -> None:
        self.error = random.choice(list(ERRORS))
        self.saves = random.random() < 0.4
        self.odd_rank = random.randrange(self.shape.job.ranks)
        self.delay = random.choice([0, 0, 0, 0.3, 0.3, 1, 4, 7])
        self.meets_afterwards = random.random() < 0.5

    def before(self, run: Run, options: dict[str, Any]) -> None:
        if self.saves:
            options["callbacks"].append(OnExceptionCheckpoint(run.folder))
            options["enable_checkpointing"] = True

    def throw(self, run: Run) -> None:
        run.expected = ERRORS[self.error]()
        raise run.expected

    def after(self, run: Run) -> None:
        if self.meets_afterwards:
            run.trainer.strategy.barrier()


class AllRanksRaise(_Raises):
    """In the same hook, one of them late."""

    chance = 0.2
    needs_all_ranks = True

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        # An exception would leave Join open.
        return [] if shape.joins else super().hooks(shape)

    def choose(self, random: Random) -> None:
        super().choose(random)
        self.tries_again = random.random() < 0.4

    def act(self, run: Run) -> None:
        if run.rank == self.odd_rank and self.shape.job.ranks > 1:
            time.sleep(self.delay)
        self.throw(run)

    def after(self, run: Run) -> None:
        super().after(run)
        if self.tries_again:
            run.note("the same trainer's second try", run.call_trainer())


class RanksRaiseInDifferentBatches(_Raises):
    needs_quiet = True

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return [] if shape.entry == "fit" else shape.batch_hooks()

    def choose(self, random: Random) -> None:
        super().choose(random)
        self.every = 1

    def act(self, run: Run) -> None:
        if run.batch == run.rank:
            time.sleep(self.delay if run.rank == self.odd_rank else 0)
            self.throw(run)


class OneRankRaisesAtTheEnd(_Raises):
    """After its last collective, as a failed upload does. If it saves, its peers join that checkpoint's barrier."""

    chance = 0.15

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        return [f"on_{shape.stages[0]}_end", *(["on_fit_end"] if shape.entry == "fit" else [])]

    def act(self, run: Run) -> None:
        if run.rank == self.odd_rank:
            self.throw(run)

    def after(self, run: Run) -> None:
        if run.rank != self.odd_rank:
            time.sleep(self.delay)
            if self.saves:
                run.trainer.save_checkpoint(run.folder / "on_exception.ckpt")
        super().after(run)


class CatchesInsideTheHook(Habit):
    def act(self, run: Run) -> None:
        try:
            run.module.log("not_a_scalar", torch.ones(2, device=run.module.device))
        except Exception as error:
            run.note("a bad log call", type(error).__name__)
