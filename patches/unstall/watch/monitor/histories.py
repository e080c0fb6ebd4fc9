"""Compares the ranks' recent collectives, group by group, to find where each group got stuck."""

from collections import defaultdict
from dataclasses import dataclass

from unstall.diagnose.rules.mismatches import first_disagreement
from unstall.watch.monitor.snapshot import Call, History, Snapshot

_KEPT_ACROSS_NODES = 128
_SMALL_JOB = 64


@dataclass
class UnmatchedCollective:
    """The first collective of a group that its members disagree on, or that some have not issued."""

    group: str
    members: range | list[int]
    sequence: int
    is_mismatch: bool
    issued: dict[int, int]
    """Rank -> how many collectives it has issued in the group, for the members that have been heard from."""
    calls: dict[int, Call | None]
    """Rank -> its call, for the members that have issued this collective. None if the call has left their record."""

    @property
    def absent(self) -> list[int]:
        return [rank for rank in self.issued if rank not in self.calls]


def unmatched_collectives(snapshots: list[Snapshot]) -> list[UnmatchedCollective]:
    heard = {snapshot.rank for snapshot in snapshots}
    found = []
    for name, histories in _by_group(snapshots).items():
        members = next(iter(histories.values())).members
        issued = {rank: histories[rank].issued if rank in histories else 0 for rank in members if rank in heard}
        mismatch = _first_mismatch(list(histories.values()))
        sequence = mismatch or min(issued.values()) + 1
        calls = {rank: history.at(sequence) for rank, history in histories.items() if history.issued >= sequence}
        if calls:
            found.append(UnmatchedCollective(name, members, sequence, mismatch is not None, issued, calls))
    return found


def trim(snapshots: list[Snapshot]) -> None:
    """Cut one node's histories down to what the monitor that leads a large job's check needs."""
    if not snapshots or snapshots[0].world <= _SMALL_JOB:
        return
    local = {snapshot.rank for snapshot in snapshots}
    stuck_at = {unmatched.group: unmatched.sequence for unmatched in unmatched_collectives(snapshots)}
    for snapshot in snapshots:
        snapshot.is_trimmed = True
        for name, history in snapshot.histories.items():
            if len(history.members) <= len(local) and local.issuperset(history.members):
                first = last = stuck_at.get(name, history.issued)
            else:
                first, last = history.issued - _KEPT_ACROSS_NODES + 1, history.issued
            snapshot.histories[name] = history.between(first, last)


def _by_group(snapshots: list[Snapshot]) -> dict[str, dict[int, History]]:
    groups: dict[str, dict[int, History]] = defaultdict(dict)
    for snapshot in snapshots:
        for name, history in snapshot.histories.items():
            groups[name][snapshot.rank] = history
    return groups


def _first_mismatch(histories: list[History]) -> int | None:
    distinct = {(history.first, history.calls) for history in histories}
    return first_disagreement(
        (sequence, call.shape)
        for first, calls in distinct
        for sequence, call in enumerate(calls, first)
        if call.operation
    )
