"""Rules for ranks that disagree about which collective comes next."""

from collections.abc import Hashable

from unstall.diagnose.evidence import Process, Sign
from unstall.diagnose.rules.groups import Group, Issued
from unstall.diagnose.rules.mismatches import Split, involves_logging, mismatch_verdict, operation_splits, size_splits
from unstall.diagnose.rules.quotes import stack_source
from unstall.diagnose.rules.saved.case import Case
from unstall.diagnose.verdict import Confidence, Kind, Verdict, names
from unstall.frames.activity import Activity, Doing
from unstall.frames.frame import is_users
from unstall.majority import camps, minority

_COLLECTIVE_CALLS = ("all_", "_all_", "barrier", "broadcast", "reduce", "gather", "scatter", "_reduce")
_NEEDS_EVERYONE = ("ALL", "REDUCE_SCATTER")
_NEARBY = 50  # sequence numbers further apart than this, and than 0.1%, are more likely those of two groups


def divergent_logging(case: Case) -> Verdict | None:
    splits = operation_splits(case.groups) or size_splits(case.groups)
    if splits and involves_logging(splits[0]):
        return mismatch_verdict(Kind.RANK_DIVERGENT_LOGGING, splits)
    waiting = [(process, activity) for process, activity in case.dumped if activity.waits]
    logging = [activity for _, activity in waiting if activity.logging and activity.doing is Doing.IN_COLLECTIVE]
    if splits or not logging or len(waiting) < len(case.dumped) or _all_in_one_collective(case):
        return None
    if all(activity.logging == "metric" for activity in logging) and any(_only_reads(p, a) for p, a in waiting):
        return None  # every rank runs sync_dist, and one that is merely reading a value may be on its way there
    split = camps(waiting, lambda pair: _logging_site(*pair))
    if len(split) < 2:
        return None
    suspects = [process for process, _ in minority(split)]
    if any(_only_reads(process, activity) for process, activity in minority(split)):
        return None
    summary = "Ranks are in different collectives, and logging started one of them"
    summary += f": {names(suspects)} against the majority." if suspects else ". No side has a majority."
    sources = [stack_source(camp[0][0]) for camp in reversed(split[:3])]
    return Verdict(Kind.RANK_DIVERGENT_LOGGING, Confidence.MEDIUM, summary, suspects, sources)


def _all_in_one_collective(case: Case) -> bool:
    pending = [{(c.group, c.sequence, c.operation) for c in process.pending()} for process, _ in case.dumped]
    return bool(set.intersection(*pending))


def _only_reads(process: Process, activity: Activity) -> bool:
    in_backward = any(
        "backward" in f.function or "nn/parallel/" in f.file for s in process.stacks for f in s.frames[:3]
    )
    return activity.doing is Doing.WAITS_FOR_DEVICE and not in_backward


def _logging_site(process: Process, activity: Activity) -> Hashable:
    if not activity.logging or activity.doing is not Doing.IN_COLLECTIVE:
        return None
    frames = (frame for stack in process.stacks for frame in stack.frames)
    caller = next((frame for frame in frames if is_users(frame)), None)
    return activity.logging, caller and (caller.function, caller.line)


def operations_differ(case: Case) -> Verdict | None:
    if splits := operation_splits(case.groups):
        return mismatch_verdict(Kind.OP_MISMATCH, splits)
    for name in ("collectives_differ", "garbled_object"):
        if (seen := case.signatures(name)) and not sizes_differ(case) and not sequences_differ(case):
            summary = "Ranks entered different collectives. The input does not show which side has the majority."
            return Verdict(Kind.OP_MISMATCH, Confidence.MEDIUM, summary, [], [seen[0].source], [name])
    # Stacks show no group. They are compared only if every rank is in a collective, and there is no sign of groups.
    calls = [(process, activity) for process, activity in case.dumped if activity.call.startswith(_COLLECTIVE_CALLS)]
    frames = {frame.file for process, _ in calls for stack in process.stacks for frame in stack.frames}
    has_groups = "model_parallel" in case.evidence.settings or any("megatron" in f or "deepspeed" in f for f in frames)
    if has_groups or case.groups or len(calls) < len(case.dumped) or any(p.saw(Sign.PEER_LOST) for p, _ in calls):
        return None
    split = camps(calls, lambda pair: pair[1].call)
    if len(split) < 2:
        return None
    sides = "; ".join(f"{names([process for process, _ in camp])} in {camp[0][1].call}" for camp in split[:3])
    suspects = [process for process, _ in minority(split)]
    sources = [stack_source(camp[0][0]) for camp in reversed(split[:3])]
    return Verdict(Kind.OP_MISMATCH, Confidence.LOW, f"The stacks disagree: {sides}.", suspects, sources)


def sizes_differ(case: Case) -> Verdict | None:
    if splits := size_splits(case.groups):
        return mismatch_verdict(Kind.SIZE_MISMATCH, splits)
    if event := next(case.evidence.saw(Sign.SIZES_DIFFER), None):
        summary = "Two ranks disagree on a collective's size. The message does not say which is wrong."
        return Verdict(Kind.SIZE_MISMATCH, Confidence.HIGH, summary, [], [event.source])
    return None


def sequences_differ(case: Case) -> Verdict | None:
    splits = []
    for group in case.groups:
        waits = [entry for entry in group.waits() if entry[1].sequence is not None]
        split = camps(waits, lambda entry: entry[1].sequence)
        # If the oldest collective lacks a member, the others are merely queued behind it.
        if len(split) > 1 and _is_one_group(case, group, waits) and not case.proven_absent:
            splits.append(split)
    if not splits:
        return None
    if overtaken := _overtaken(splits):
        suspects = [process for process, _ in overtaken]
        summary = (
            f"In several groups, peers have finished collectives that stay unfinished on {names(suspects)}. That is "
            "no wait for a peer: look for a GPU fault there."
        )
        sources = [collective.source for _, collective in overtaken[:2]] + case.wait_sources()[:1]
        return Verdict(Kind.SEQUENCE_MISMATCH, Confidence.MEDIUM, summary, suspects, sources)
    verdict = mismatch_verdict(Kind.SEQUENCE_MISMATCH, splits, sure=False)
    verdict.suspects = [p for p in verdict.suspects if len({collective.group for collective in p.pending()}) == 1]
    return verdict


def _overtaken(splits: list[Split]) -> list[Issued]:
    """Ranks left behind in collectives that no peer can finish alone. In just one group, that may be a mismatch."""
    behind: list[Issued] = []
    for split in splits:
        entries = [entry for camp in split for entry in camp]
        newest = max(collective.sequence or 0 for _, collective in entries)
        behind += (
            (process, collective)
            for process, collective in entries
            if (collective.sequence or 0) < newest and collective.operation.startswith(_NEEDS_EVERYONE)
        )
    return [camp[0] for camp in camps(behind, lambda entry: id(entry[0])) if len(camp) > 1]


def _is_one_group(case: Case, group: Group, waits: list[Issued]) -> bool:
    numbers = [collective.sequence or 0 for _, collective in waits]
    if all(collective.group == "?" for _, collective in waits):
        return max(numbers) - min(numbers) <= max(_NEARBY, min(numbers) // 1000) and (
            group.certain or "model_parallel" not in case.evidence.settings
        )
    return group.certain
