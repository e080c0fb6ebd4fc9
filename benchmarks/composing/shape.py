"""The plain facts of a job and of one trainer call in it. Habits choose what they can safely do from these."""

from dataclasses import dataclass
from random import Random

from packaging.version import Version

from lightning_api import pl

STAGES = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}
BACKWARD_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")
# Later releases broadcast a flag in each step, which Join cannot stand in for.
JOIN_WORKS = Version(pl.__version__) < Version("2.5.2")


def step_hook(stage: str) -> str:
    return "training_step" if stage == "train" else f"{stage}_step"


@dataclass(frozen=True)
class Job:
    ranks: int
    device: str
    launcher: str
    """Whose variables the ranks get: `torchrun`, `slurm`, or `none` for a lone process."""
    kernel_time: float

    @classmethod
    def draw(cls, random: Random) -> "Job":
        ranks, device = random.choice([1, 2, 2, 2, 3]), random.choice(["cpu", "cuda", "cuda"])
        launcher = random.choice(["torchrun" if ranks > 1 else "none"] * 2 + ["slurm"])
        return cls(ranks, device, launcher, random.choice([0.0001, 0.0005]) if device == "cuda" else 0)


@dataclass(frozen=True)
class Shape:
    job: Job
    entry: str
    """The trainer's method."""
    epochs: int
    batches: int
    evaluation_loaders: int
    """0 for a fit with no validation."""
    uneven: bool
    """Higher ranks have more batches: of evaluation if there is any, or else of training, under DDP's Join."""
    manual_optimization: bool
    accumulation: int
    log_every: int
    bar: bool
    loggers: tuple[str, ...]

    @classmethod
    def draw(cls, job: Job, random: Random) -> "Shape":
        entry = random.choice(["fit"] * 6 + ["validate", "validate", "test", "predict"])
        loaders = random.choice([0, 0, 0, 1, 1, 2] if entry == "fit" else [1, 1, 2])
        uneven = random.random() < 0.3 and job.ranks > 1 and (loaders > 0 or JOIN_WORKS)
        is_plain = uneven and not loaders
        manual = random.random() < 0.15 and not is_plain
        accumulation = random.choice([1, 1, 1, 2])
        return cls(
            job,
            entry,
            epochs=random.randint(1, 3),
            batches=random.randint(3, 5),
            evaluation_loaders=loaders,
            uneven=uneven,
            manual_optimization=manual,
            accumulation=1 if manual or is_plain else accumulation,
            log_every=random.choice([1, 1, 2]),
            bar=random.random() < 0.4,
            loggers=random.choice([(), ("history",), ("history",), ("csv",), ("history", "csv")]),
        )

    @property
    def stages(self) -> list[str]:
        return [STAGES[self.entry], *(["validation"] if self.entry == "fit" and self.evaluation_loaders else [])]

    @property
    def joins(self) -> bool:
        return self.uneven and not self.evaluation_loaders

    def is_uneven(self, stage: str) -> bool:
        return self.uneven and stage == self.stages[-1]

    def batch_count(self, stage: str, rank: int) -> int:
        return self.batches + (rank if self.is_uneven(stage) else 0)

    def batch_hooks(self, in_lockstep: bool = False) -> list[str]:
        """`in_lockstep` keeps the hooks that every rank runs equally often, where a collective is safe."""
        hooks = []
        for stage in self.stages:
            if not (in_lockstep and self.is_uneven(stage)):
                hooks += [f"on_{stage}_batch_start", step_hook(stage), f"on_{stage}_batch_end"]
                hooks += BACKWARD_HOOKS if stage == "train" else ()
        return hooks

    def epoch_hooks(self) -> list[str]:
        return [f"on_{stage}_epoch_{edge}" for stage in self.stages for edge in ("start", "end")]

    def hooks(self, in_lockstep: bool = False) -> list[str]:
        edges = [f"on_{self.stages[0]}_{edge}" for edge in ("start", "end")]
        return [*self.batch_hooks(in_lockstep), *self.epoch_hooks(), *edges]
