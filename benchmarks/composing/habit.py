"""The base class of everything that a composed program does beyond plain training."""

from random import Random
from typing import TYPE_CHECKING, Any

from composing.shape import Shape

if TYPE_CHECKING:
    from composing.run import Run


class Habit:
    """One thing that working programs do. It acts in one hook, and notes what it sees with `run.note`.

    Every rank builds it from the same random numbers. It must leave the program healthy in stock whichever other
    habits it meets, and the attributes below say which ones it cannot meet.
    """

    chance = 0.12
    """Of being in a run that it fits."""
    needs_all_ranks = False
    """It makes a collective, or ends the run, so all ranks must reach it together."""
    needs_quiet = False
    """Its collectives pair up only if no other habit makes any."""
    family = ""
    """A run has at most one habit of a family."""

    def __init__(self, shape: Shape, random: Random) -> None:
        self.shape = shape
        self.hook = random.choice(self.hooks(shape))
        self.in_module = random.random() < 0.5 or (self.hook.endswith("_step") and "optimizer" not in self.hook)
        if self.needs_all_ranks and self.hook == "on_train_epoch_end":
            self.in_module = False  # by the module's turn, rank 0's bar has begun to reduce the epoch's metrics
        if self.needs_all_ranks and self.hook == "on_train_epoch_start" and shape.joins:
            self.in_module = False  # before Join begins
        self.every = random.choice([1, 1, 2, 3])
        self.choose(random)

    @classmethod
    def hooks(cls, shape: Shape) -> list[str]:
        """Where it may act. Empty if it does not fit this run."""
        return shape.hooks(in_lockstep=cls.needs_all_ranks)

    def choose(self, random: Random) -> None:
        """Draw its own details."""

    def before(self, run: "Run", options: dict[str, Any]) -> None:
        """Before the trainer is built from `options`."""

    def prepare(self, run: "Run") -> None:
        """With the trainer built, before its call. No habit's hook acts in here."""

    def on_hook(self, run: "Run", hook: str, in_module: bool) -> None:
        is_due = hook not in self.shape.batch_hooks() or run.batch % self.every == self.every - 1
        if (hook, in_module) == (self.hook, self.in_module) and is_due:
            self.act(run)

    def act(self, run: "Run") -> None:
        """In its hook."""

    def after(self, run: "Run") -> None:
        """Once the trainer's call has returned, or has raised and been caught."""

    def __str__(self) -> str:
        details = {name: value for name, value in vars(self).items() if name != "shape"}
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in details.items())})"
