"""What goes wrong in a trial, and what the watchdog should make of it."""

import random
from dataclasses import dataclass

STEPS = 8
# Fault -> the kinds that are right for it. A logging collective may be the one that meets the wrong one.
_DIFFERS = ("op_mismatch", "size_mismatch", "rank_divergent_logging")
KINDS = {
    "missing_rank": ("missing_rank",),
    "skipped_collective": (*_DIFFERS, "missing_rank"),
    "extra_collective": _DIFFERS,
    "wrong_operation": ("op_mismatch",),
    "wrong_size": ("size_mismatch",),
    "exception": ("rank_crashed_first",),
    "data_stall": ("dataloader_stall",),
    "checkpoint_stall": ("checkpoint_stall",),
    "held_gil": ("missing_rank",),
    "sigstop": ("missing_rank",),
    "sigkill": ("rank_crashed_first",),
    "segfault": ("rank_crashed_first",),
    "wedged_collective": ("collective_stall",),
    "wedged_kernel": ("gpu_stall",),
}
ON_THE_GPU = ("wedged_collective", "wedged_kernel")
WITHOUT_A_SUSPECT = ("wedged_collective",)
HEALTHY = ("slow_start", "slow_checkpoint", "long_validation", "loaded_machine", "paused")
PLACES = ("batch_start", "forward", "backward", "optimizer", "batch_end")
# Job -> its ranks, and the groups in which a collective can go wrong.
JOBS = {
    "gloo": (3, ("world",)),
    "ddp": (4, ("world",)),
    "tp2_dp2": (4, ("world", "tensor_model", "data")),
    "tp2_pp2": (4, ("world", "tensor_model", "pipeline_model")),
    "tp2_dp2_pp2": (8, ("world", "tensor_model", "data", "pipeline_model")),
    "nemo2_tp2_dp2": (4, ("world", "tensor_model", "data")),
    "nemo2_tp2_pp2": (4, ("world", "tensor_model", "pipeline_model")),
    "nemo2_tp2_dp2_pp2": (8, ("world", "tensor_model", "data", "pipeline_model")),
}


@dataclass(frozen=True)
class Plan:
    job: str
    fault: str
    rank: int = 1
    step: int = 3
    place: str = "batch_start"
    group: str = "world"
    runs_ahead: bool = False
    """Whether hosts get past a collective that a peer has missed, as on a GPU. By default nullgpu holds them in it."""
    limit: float = 5.0
    nodes: int = 1
    later_by: int = 0
    """How many of the rank's collectives, from `place` on, finish before a wedged one."""
    world: int = 0
    """In place of the job's usual number of ranks."""

    @property
    def ranks(self) -> int:
        return self.world or JOBS[self.job][0]

    @classmethod
    def drawn(cls, job: str, fault: str, chance: random.Random, limit: float) -> "Plan":
        ranks, groups = JOBS[job]
        rank, step, place = chance.randrange(ranks), chance.randrange(2, STEPS - 2), chance.choice(PLACES)
        runs_ahead = job != "gloo" and fault not in HEALTHY and chance.random() < 0.5
        nodes = chance.choice((1, 1, 2)) if ranks % 2 == 0 else 1
        return cls(job, fault, rank, step, place, chance.choice(groups), runs_ahead, limit, nodes, chance.randrange(8))
