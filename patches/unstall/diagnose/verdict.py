"""What the rules conclude."""

from dataclasses import dataclass, field
from enum import Enum

from unstall.diagnose.evidence import Phase, Process, Source
from unstall.majority import rank_ranges


class Kind(str, Enum):
    """What went wrong. Each set of rules has a table that says which kind wins where several fit."""

    RANK_CRASHED_FIRST = "rank_crashed_first"
    PREEMPTION_SIGNAL = "preemption_signal"
    DATALOADER_STALL = "dataloader_stall"
    CHECKPOINT_STALL = "checkpoint_stall"
    DATASET_INDEX_BUILD = "dataset_index_build"
    RANK_DIVERGENT_LOGGING = "rank_divergent_logging"
    OP_MISMATCH = "op_mismatch"
    SIZE_MISMATCH = "size_mismatch"
    SEQUENCE_MISMATCH = "sequence_mismatch"
    MISSING_RANK = "missing_rank"
    NETWORK_OR_NCCL = "network_or_nccl"
    TEARDOWN_HANG = "teardown_hang"
    GPU_STALL = "gpu_stall"
    COLLECTIVE_STALL = "collective_stall"
    DEVICE_STALL_CAUSE_UNKNOWN = "device_stall_cause_unknown"
    HOST_STALL = "host_stall"
    LAUNCH_FAILURE = "launch_failure"
    ENDED_BY_SCHEDULER = "ended_by_scheduler"
    NODE_FAILURE = "node_failure"
    HEALTHY = "healthy"
    INSUFFICIENT_EVIDENCE = "insufficient_evidence"


SLOW_WORK = {
    Phase.DATA: (Kind.DATALOADER_STALL, "waiting for a batch"),
    Phase.CHECKPOINT: (Kind.CHECKPOINT_STALL, "saving a checkpoint"),
    Phase.INDEX_BUILD: (Kind.DATASET_INDEX_BUILD, "building dataset indices"),
}
"""The phases that have a kind of their own when a rank is waited for in them, with the words for that work."""


class Confidence(str, Enum):
    """How far the evidence bears a verdict out."""

    HIGH = "high"  # the evidence states it
    MEDIUM = "medium"  # inferred, and another reading is unlikely
    LOW = "low"  # inferred from little


@dataclass
class Verdict:
    """One conclusion about a job, with the lines that show it."""

    kind: Kind
    confidence: Confidence
    summary: str
    suspects: list[Process] = field(default_factory=list)
    shown_by: list[Source] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # keys of known_failures.FAILURES
    cannot_go_on: bool = False  # the records prove that the waits will never end
    has_broken_link: bool = False  # NCCL has given up a transfer of the collective that has stalled
    stalled_ranks: list[int] = field(default_factory=list)  # the members of the collective in which a stall began
    place: str = ""  # where the suspect stopped, if its host's stack does not show that


def names(processes: list[Process]) -> str:
    ranks = sorted({process.rank for process in processes if process.rank is not None})
    labels = [process.label for process in processes if process.rank is None]
    parts = [f"{'ranks' if len(ranks) > 1 else 'rank'} {rank_ranges(ranks)}"] if ranks else []
    parts += labels if len(labels) <= 2 else [f"{len(labels):,} processes of unknown rank"]
    return " and ".join(parts)
