"""Keeps two attempts at one job out of one check. Kubernetes restarts pods one by one, so both can be running."""

from unstall.watch import record
from unstall.watch.monitor.snapshot import Snapshot

_JOINING, _JOINED, _TRAINED = "is joining", "has joined", "has trained"


def stage_of(node: list[Snapshot]) -> str:
    if any(snapshot.fields[record.BATCHES_DONE] for snapshot in node):
        return _TRAINED
    return _JOINED if any(snapshot.versions for snapshot in node) else _JOINING


def are_different_attempts(one_stage: str, other_stage: str) -> bool:
    """A node that is still joining the process group cannot belong with one that has trained."""
    return {one_stage, other_stage} == {_TRAINED, _JOINING}


def of_this_attempt(nodes: list[list[Snapshot]]) -> list[Snapshot]:
    """Return one snapshot for each rank. The first node is that of the monitor which leads the check."""
    kept = [node for node in nodes if not are_different_attempts(stage_of(nodes[0]), stage_of(node))]
    return list({snapshot.rank: snapshot for node in reversed(kept) for snapshot in node}.values())
