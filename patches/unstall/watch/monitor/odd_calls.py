"""What the rest of the ranks' histories say about an unmatched collective, for when no majority shows who is wrong."""

from bisect import bisect
from collections import Counter
from itertools import pairwise

from unstall.watch.inside.collectives import POINT_TO_POINT
from unstall.watch.monitor.histories import UnmatchedCollective
from unstall.watch.monitor.snapshot import Call, Snapshot


def witnesses(unmatched: UnmatchedCollective, snapshots: list[Snapshot]) -> dict[Call | None, int]:
    """For each call at this collective, count the other ranks that have made the same call from the same line.

    In a mismatch, ranks at the same point of a group of the same size are asked first. Empty if it cannot tell.
    """
    if any(snapshot.is_trimmed for snapshot in snapshots) or None in unmatched.calls.values():
        return {}
    others = [snapshot.histories.values() for snapshot in snapshots if snapshot.rank not in unmatched.calls]
    sides = set(unmatched.calls.values())
    is_regular = not unmatched.is_mismatch and any(_has_made(rank, sides) for rank in _absent(unmatched, snapshots))
    if not others or is_regular:  # every rank has made a regular call at some time
        return {}
    in_like_groups = Counter(
        history.at(unmatched.sequence)
        for histories in others
        for history in histories
        if len(history.members) == len(unmatched.members)
    )
    if unmatched.is_mismatch and any(in_like_groups[side] for side in sides):
        return {side: in_like_groups[side] for side in sides}
    return {side: sum(any(side in history.calls for history in histories) for histories in others) for side in sides}


def is_overtaken(unmatched: UnmatchedCollective, snapshots: list[Snapshot]) -> bool:
    """Whether an absent member has issued a collective, in another group, that a caller made after this one."""
    caller = next(snapshot for snapshot in snapshots if snapshot.rank in unmatched.calls)
    own = caller.histories[unmatched.group]
    if unmatched.is_mismatch or not 0 <= unmatched.sequence - own.first < len(own.turns):
        return False
    turn, absent = own.turns[unmatched.sequence - own.first], _absent(unmatched, snapshots)
    for name, history in caller.histories.items():
        next_call = bisect(history.turns, turn)
        if ">" in name or next_call == len(history.turns):  # sends and receives pair in any order
            continue
        if any(name in rank.histories and rank.histories[name].issued >= history.first + next_call for rank in absent):
            return True
    return False


def is_skipped(unmatched: UnmatchedCollective, snapshots: list[Snapshot]) -> bool:
    """Whether the one absent member has left out a regular call, and is not merely held up before it.

    Say every rank calls A, B and C in each step, and rank 1 is absent from B. It has skipped B if it has gone on to a
    call that the majority made after B, or if its last two calls are A and C, which follow each other on no other rank.
    """
    absent, awaited = _absent(unmatched, snapshots), set(unmatched.calls.values())
    if unmatched.is_mismatch or len(absent) != 1 or any(snapshot.is_trimmed for snapshot in snapshots):
        return False
    own_pairs = list(pairwise(_in_order(absent[0])))
    usually_before = {earlier for earlier, later in own_pairs if later in awaited}
    if not usually_before:
        return False
    if len(unmatched.calls) > 1 and is_overtaken(unmatched, snapshots):
        return True
    last_pair = own_pairs[-1]
    if last_pair[0] not in usually_before or last_pair in own_pairs[:-1] or last_pair[1].operation == POINT_TO_POINT:
        return False
    alike = (other for other in snapshots if other is not absent[0] and _has_made(other, awaited))
    return not any(last_pair in pairwise(_in_order(other)) for other in alike)


def _absent(unmatched: UnmatchedCollective, snapshots: list[Snapshot]) -> list[Snapshot]:
    absent = set(unmatched.absent)
    return [snapshot for snapshot in snapshots if snapshot.rank in absent]


def _has_made(snapshot: Snapshot, calls: set[Call | None]) -> bool:
    return any(not calls.isdisjoint(history.calls) for history in snapshot.histories.values())


def _in_order(snapshot: Snapshot) -> list[Call]:
    """Return the rank's recent calls in all its groups, oldest first."""
    by_turn = {
        turn: call
        for history in snapshot.histories.values()
        for turn, call in zip(history.turns, history.calls, strict=False)
    }
    return [by_turn[turn] for turn in sorted(by_turn)]
