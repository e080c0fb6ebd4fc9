"""A whole program, drawn from a seed: one to three trainer calls, each with some habits."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from random import Random

import torch

import nullgpu
from composing import error_habits, key_habits, logger_habits, process_habits, trainer_habits
from composing.habit import Habit
from composing.run import Run
from composing.shape import Job, Shape

HABITS: dict[str, type[Habit]] = {
    name: value
    for module in (key_habits, logger_habits, trainer_habits, process_habits, error_habits)
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, Habit) and value is not Habit and not name.startswith("_")
}


@dataclass
class Program:
    """The same seed gives the same program on every rank, in stock and patched."""

    seed: int
    job: Job
    runs: list[tuple[Shape, list[Habit]]]
    destroys_its_group: bool
    """After each trainer call, so that the next forms a new one."""

    @classmethod
    def draw(cls, seed: int, kept_habits: Collection[str] = ()) -> "Program":
        """`kept_habits` leaves out the others and changes nothing else, which narrows a failure down."""
        random = Random(seed)
        job = Job.draw(random)
        runs = []
        for number in range(random.choice([1, 1, 2, 2, 3])):
            shape = Shape.draw(job, random)
            habits = _draw_habits(shape, f"{seed}/{number}")
            runs.append((shape, [habit for habit in habits if type(habit).__name__ in (kept_habits or HABITS)]))
        return cls(seed, job, runs, destroys_its_group=random.random() < 0.3)

    def execute(self, rank: int, ports: list[int], notes: list[str]) -> None:
        """`ports` has one for each trainer call."""
        torch.manual_seed(self.seed)
        nullgpu.set_kernel_time(self.job.kernel_time)
        for number, (shape, habits) in enumerate(self.runs):
            if self.job.launcher != "none" and (self.destroys_its_group or not number):
                os.environ["MASTER_PORT"] = str(ports[number])
            Run(f"run{number}", shape, habits, rank, notes).execute()
            if self.destroys_its_group and self.job.ranks > 1:
                torch.distributed.barrier()
                torch.distributed.destroy_process_group()

    def __str__(self) -> str:
        lines = [f"{self.job}, destroys_its_group={self.destroys_its_group}"]
        for number, (shape, habits) in enumerate(self.runs):
            facts = ", ".join(f"{name}={value}" for name, value in vars(shape).items() if name != "job")
            lines += [f"run{number}: {facts}", *(f"  {habit}" for habit in habits)]
        return "\n".join(lines)


def _draw_habits(shape: Shape, seed: str) -> list[Habit]:
    """Each habit has random numbers of its own, so a new one leaves the rest of an old seed's program alone."""
    drawn = []
    for name, kind in HABITS.items():
        random = Random(f"{seed}/{name}")
        if random.random() < kind.chance and kind.hooks(shape):
            drawn.append((random.random(), kind(shape, random)))
    kept: list[Habit] = []
    for _, habit in sorted(drawn, key=lambda pair: pair[0]):
        if not any(_clash(habit, other) or _clash(other, habit) for other in kept):
            kept.append(habit)
    return kept


def _clash(one: Habit, other: Habit) -> bool:
    same_family = bool(one.family) and one.family == other.family
    return same_family or (one.needs_quiet and (other.needs_all_ranks or other.needs_quiet))
