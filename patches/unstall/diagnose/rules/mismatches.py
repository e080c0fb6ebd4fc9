"""Members of a group that disagree about one collective. The monitor and both sets of rules find them here."""

from collections.abc import Callable, Hashable, Iterable

from unstall.diagnose.evidence import Collective
from unstall.diagnose.rules.groups import Group, Issued
from unstall.diagnose.verdict import Confidence, Kind, Verdict, names
from unstall.frames.activity import Doing, logging_in
from unstall.frames.frame import is_users
from unstall.majority import camps, minority

SIZES_MAY_DIFFER = ("ALLTOALL", "GATHER", "SCATTER")
Split = list[list[Issued]]
"""The sides of one disagreement, the largest first."""


def first_disagreement(calls: Iterable[tuple[int, Hashable]]) -> int | None:
    """Given (sequence number, what was called) for a group's members, return the first number at which they differ."""
    seen: dict[int, Hashable] = {}
    return min((sequence for sequence, call in calls if seen.setdefault(sequence, call) != call), default=None)


def operation_splits(groups: list[Group]) -> list[Split]:
    return _splits(groups, lambda collective: collective.operation)


def size_splits(groups: list[Group]) -> list[Split]:
    # A log gives no dtype and a flight recorder does, so dtypes count only where every rank has one.
    all_typed = len({c.group_rank is None for group in groups for _, c in group.entries}) == 1
    return _splits(groups, _size if all_typed else _size_without_dtype)


def _size(collective: Collective) -> str:
    return "" if collective.operation.startswith(SIZES_MAY_DIFFER) else collective.size


def _size_without_dtype(collective: Collective) -> str:
    size = _size(collective)
    return size.rpartition(" ")[0].strip() if size[-1:].isalpha() or " B" in size else size


def _splits(groups: list[Group], key: Callable[[Collective], str]) -> list[Split]:
    """For each group, the sides at the first collective on which they differ. An empty key takes no side."""
    found = []
    for group in groups:
        usable = [entry for entry in group.entries if key(entry[1])]
        if not group.waits() or (not group.certain and any(c.sequence is None for _, c in usable)):
            continue
        # One process's own entries can differ too, where a log mixes up its groups.
        comparable = [
            entry
            for peers in camps(usable, lambda entry: entry[1].sequence)
            if len({id(process) for process, _ in peers}) > 1
            for entry in peers
        ]
        sequence = first_disagreement((collective.sequence or 0, key(collective)) for _, collective in comparable)
        if sequence is not None:
            at_it = (entry for entry in comparable if (entry[1].sequence or 0) == sequence)
            found.append(camps(at_it, lambda entry: key(entry[1])))
    return found


def involves_logging(split: Split) -> bool:
    def was_logging(entry: Issued) -> bool:
        process, collective = entry
        if collective.call_site:
            return bool(logging_in(collective.call_site))
        activity = process.activity()
        return bool(activity and activity.doing is Doing.IN_COLLECTIVE and activity.logging)

    return any(was_logging(entry) for side in split for entry in side)


def describe(collective: Collective) -> str:
    """Such as `ALLREDUCE of size 3 float32 (#17) from train.py:40`."""
    site, size = collective.call_site, collective.size
    caller = next(filter(is_users, site), site[-1] if site and size else None)
    text = collective.operation or "collective"
    if size:
        text += f" of {size}" if size[0].isalpha() else f" of size {size}"
    if collective.sequence is not None:
        text += f" (#{collective.sequence})"
    return f"{text} from {caller.file}:{caller.line}" if caller else text


def _odd_side(split: Split) -> list[Issued]:
    """Return the entries to blame: the minority, or in a tie the side whose call no other rank has made.

    Say ranks 0 and 1 reduce 5 and 3 elements in their pair, while ranks 2 and 3 both reduce 3 in theirs. The pair is
    tied, but only rank 1's call has witnesses, so rank 0 is blamed.
    """
    common = [side for side in split if side[0][1].witnesses != 0]
    if minority(split) or len(common) != 1 or common[0][0][1].witnesses is None:
        return minority(split)
    return [entry for side in split if side is not common[0] for entry in side]


def mismatch_verdict(kind: Kind, splits: list[Split], sure: bool = True) -> Verdict:
    suspects = {id(process): process for split in splits for process, _ in _odd_side(split)}
    sure = sure and all(minority(split) or not _odd_side(split) for split in splits)
    sides = "; ".join(f"{names([p for p, _ in side])} in {describe(side[0][1])}" for side in splits[0][:3])
    summary = f"Members of one group disagree: {sides}."
    if len(splits) > 1:
        summary += f" So do those of {len(splits) - 1:,} more."
    if not suspects:
        summary += " No side has a majority, so none is blamed."
    sources = [side[0][1].source for split in splits[:2] for side in reversed(split[:3])]
    return Verdict(kind, Confidence.HIGH if sure else Confidence.MEDIUM, summary, list(suspects.values()), sources)
