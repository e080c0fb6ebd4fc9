"""Compares the ranks' recent collectives, group by group."""

from bisect import bisect
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from unstall.watch.inside.collectives import POINT_TO_POINT
from unstall.watch.monitor.snapshot import Call, History, Snapshot

_KEPT_ACROSS_NODES = 128
_SMALL_JOB = 64


@dataclass
class Snag:
    """The first collective of a group that its members disagree on, or that some have not issued."""

    group: str
    members: range | list[int]
    sequence: int
    is_mismatch: bool
    issued: dict[int, int]  # by rank, for the members that we have heard of
    calls: dict[int, Call | None]  # for those that have issued it; None if it has left their record


def snags(snapshots: list[Snapshot]) -> list[Snag]:
    known = {snapshot.rank for snapshot in snapshots}
    found = []
    for name, histories in _by_group(snapshots).items():
        members = next(iter(histories.values())).members
        issued = {rank: histories[rank].issued if rank in histories else 0 for rank in members if rank in known}
        mismatch = _first_mismatch(list(histories.values()))
        sequence = mismatch or min(issued.values()) + 1
        if calls := {rank: history.at(sequence) for rank, history in histories.items() if history.issued >= sequence}:
            found.append(Snag(name, members, sequence, mismatch is not None, issued, calls))
    return found


def trim(snapshots: list[Snapshot]) -> None:
    """Cuts one node's histories down to what the judge of a large job needs."""
    if not snapshots or snapshots[0].world <= _SMALL_JOB:
        return
    local, focus = {snapshot.rank for snapshot in snapshots}, {snag.group: snag.sequence for snag in snags(snapshots)}
    for snapshot in snapshots:
        snapshot.is_trimmed = True
        for name, history in snapshot.histories.items():
            if len(history.members) <= len(local) and local.issuperset(history.members):
                first = last = focus.get(name, history.issued)
            else:
                first, last = history.issued - _KEPT_ACROSS_NODES + 1, history.issued
            snapshot.histories[name] = history.between(first, last)


def witnesses(snag: Snag, snapshots: list[Snapshot]) -> dict[Call | None, int]:
    """For each side, the other ranks that made its very call. Those at the same point of a like group count first."""
    if any(snapshot.is_trimmed for snapshot in snapshots) or None in snag.calls.values():
        return {}
    others = [snapshot.histories.values() for snapshot in snapshots if snapshot.rank not in snag.calls]
    if not others:
        return {}
    alike = Counter(h.at(snag.sequence) for each in others for h in each if len(h.members) == len(snag.members))
    anywhere = Counter(call for each in others for call in {call for history in each for call in history.calls})
    sides = set(snag.calls.values())
    if not snag.is_mismatch and any(_has_made(absent, sides) for absent in _absent(snag, snapshots)):
        return {}  # a regular call, so it says nothing that others have made it
    counts = alike if snag.is_mismatch and any(alike[side] for side in sides) else anywhere
    return {side: counts[side] for side in sides}  # type: ignore[index]


def is_overtaken(snag: Snag, snapshots: list[Snapshot]) -> bool:
    """Whether a member that has not issued it has issued a collective that a caller made afterwards."""
    callers = [snapshot for snapshot in snapshots if snapshot.rank in snag.calls]
    own = callers[0].histories[snag.group]
    if snag.is_mismatch or not 0 <= snag.sequence - own.first < len(own.turns):
        return False
    turn = own.turns[snag.sequence - own.first]
    return any(
        absent.histories[name].issued >= history.first + later
        for name, history in callers[0].histories.items()
        if ">" not in name and (later := bisect(history.turns, turn)) < len(history.turns)  # sends pair in any order
        for absent in _absent(snag, snapshots)
        if name in absent.histories
    )


def is_skipped(snag: Snag, snapshots: list[Snapshot]) -> bool:
    """Whether the one member that has not issued a regular call has left it out, and is not merely held up before it.

    Either it is ahead of a majority, or it has broken a habit that all others keep: after one call comes this one.
    """
    absent, awaited = _absent(snag, snapshots), set(snag.calls.values())
    if snag.is_mismatch or len(absent) != 1 or any(snapshot.is_trimmed for snapshot in snapshots):
        return False
    own = list(pairwise(_in_order(absent[0])))
    before_it = {earlier for earlier, later in own if later in awaited}
    if before_it and len(snag.calls) > 1 and is_overtaken(snag, snapshots):
        return True
    if not own or own[-1][0] not in before_it or own[-1] in own[:-1] or own[-1][1].operation == POINT_TO_POINT:
        return False
    alike = (other for other in snapshots if other is not absent[0] and _has_made(other, awaited))
    return not any(own[-1] in pairwise(_in_order(other)) for other in alike)


def _absent(snag: Snag, snapshots: list[Snapshot]) -> list[Snapshot]:
    return [snapshot for snapshot in snapshots if snapshot.rank in snag.issued and snapshot.rank not in snag.calls]


def _has_made(snapshot: Snapshot, calls: set[Call | None]) -> bool:
    return any(not calls.isdisjoint(history.calls) for history in snapshot.histories.values())


def _in_order(snapshot: Snapshot) -> list[Call]:
    """Its recent calls in all groups."""
    by_turn = {turn: call for h in snapshot.histories.values() for turn, call in zip(h.turns, h.calls, strict=False)}
    return [by_turn[turn] for turn in sorted(by_turn)]


def _by_group(snapshots: list[Snapshot]) -> dict[str, dict[int, History]]:
    groups: dict[str, dict[int, History]] = defaultdict(dict)
    for snapshot in snapshots:
        for name, history in snapshot.histories.items():
            groups[name][snapshot.rank] = history
    return groups


def _first_mismatch(histories: list[History]) -> int | None:
    shapes: dict[int, str] = {}
    first = None
    for start, calls in {(history.first, history.calls) for history in histories}:
        for sequence, call in enumerate(calls, start):
            if call.operation and shapes.setdefault(sequence, call.shape) != call.shape:
                first = min(sequence, first or sequence)
                break
    return first
