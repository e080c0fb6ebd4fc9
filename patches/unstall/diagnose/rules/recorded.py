"""Rules that need the watchdog's records, which show what a log leaves to guesswork: who waits, and who does not."""

from unstall.diagnose.evidence import Condition, Phase, Process, Sign
from unstall.diagnose.rules.case import Case, stack_source
from unstall.diagnose.rules.disagreements import describe, divergent_logging, operations_differ, sizes_differ
from unstall.diagnose.verdict import Confidence, Kind, Verdict, names

_HOW = {
    Condition.STOPPED: "stopped by a signal",
    Condition.GONE: "gone",
    Condition.HOLDS_GIL: "in a native call that holds the GIL",
    Condition.BUSY: "busy in host code",
}


def stopped_by_a_guard(case: Case) -> Verdict | None:
    if not (event := next(case.evidence.saw(Sign.GUARD), None)):
        return None
    kind = next((kind for kind in Kind if kind.value == event.detail), Kind.OP_MISMATCH)
    return Verdict(kind, Confidence.HIGH, event.source.text, [p for p in case.processes if p.saw(Sign.ACCUSED)])


def uneven_batches(case: Case) -> Verdict | None:
    short = [process for process in case.processes if process.saw(Sign.RAN_OUT)]
    if not short:
        return None
    event, rest = short[0].saw(Sign.RAN_OUT)[0], [p for p in case.processes if not p.saw(Sign.RAN_OUT)]
    summary = f"{names(short).capitalize()} {event.detail} at step {event.number}, and {names(rest)} went on."
    suspects = short if len(short) <= len(rest) else rest
    return Verdict(Kind.MISSING_RANK, Confidence.HIGH, summary, suspects, [event.source], ["uneven_batches"])


def proven_fault(case: Case) -> Verdict | None:
    """These are judged at once, when a rank that is loading or saving may be doing no more than its usual work."""
    if not case.is_recorded:
        return None
    mismatch = divergent_logging(case) or operations_differ(case) or sizes_differ(case)
    return mismatch or ((lone_collective(case) or held_up(case)) if case.deserters else None)


def lone_collective(case: Case) -> Verdict | None:
    """One side started a collective that the other side has no reason to join, so waiting longer cannot help."""
    if not case.is_recorded:
        return None
    for group in case.groups:
        waiters = [(process, collective) for process, collective in group.waits() if case.waits(process)]
        absent = [case.by_rank.get(rank) for rank in set(group.members or ()) - {p.rank for p, _ in waiters}]
        if waiters and len(waiters) <= len(absent) and all(process and _has_finished(process) for process in absent):
            suspects, (_, collective) = [process for process, _ in waiters], waiters[0]
            summary = f"Only {names(suspects)} entered {describe(collective)}. The others had finished."
            suspects = suspects if len(waiters) < len(absent) else []
            return Verdict(Kind.OP_MISMATCH, Confidence.HIGH, summary, suspects, [collective.source])
    return None


def odd_one_in_a_circle(case: Case) -> Verdict | None:
    """The ranks wait for each other, and just one has made a call that no other has, or left out one that all have.

    Where hosts run ahead there is no circle in the records, but a member has gone past a call without making it.
    """
    world = len(case.processes)
    if not case.is_recorded or world < 3 or len(case.waiting) < world:
        return None
    odd = []
    for group in case.groups:
        process, collective = group.entries[0]
        absent = set(group.members or ()) - {process.rank for process, _ in group.entries}
        if collective.operation == "SEND/RECV":
            continue
        if len(group.entries) == 1 and collective.witnesses == 0:
            odd.append((process, collective, "waits in {}, a call that no other rank has made"))
        elif len(absent) == 1 and (missing := case.by_rank.get(absent.pop())):
            if collective.skipped:
                odd.append((missing, collective, "is missing from {}, which came at this point in its earlier steps"))
            elif collective.witnesses == world - len(group.entries) - 1:
                odd.append((missing, collective, "went past {}, a call that every other rank has made"))
    if len({process.rank for process, _, _ in odd}) != 1:
        return None
    process, collective, what = min(odd, key=lambda found: found[1].skipped)  # an extra call breaks a habit too
    if not (collective.overtaken or process.rank in case.waiting_in_a_circle):
        return None
    summary = f"The ranks wait for each other, and {process.name} {what.format(describe(collective))}."
    return Verdict(Kind.OP_MISMATCH, Confidence.MEDIUM, summary, [process], [collective.source, *case.wait_sources()])


def making_a_group(case: Case) -> Verdict | None:
    """No mismatch is proven, since making a group can be slow. If several ranks are at it, the fabric may be why."""
    makers = [p for p, activity in case.dumped if activity.call == "new_group" and p.rank in case.behind]
    if not case.is_recorded or not makers or len(case.waiting) < len(case.processes):
        return None
    summary = f"The job waits for {names(makers)} to return from new_group, while the others are in a collective."
    suspects = makers if len(makers) == 1 < len(case.processes) - 1 else []
    return Verdict(Kind.MISSING_RANK, Confidence.MEDIUM, summary, suspects, [stack_source(makers[0])], ["new_group"])


def _has_finished(process: Process) -> bool:
    return process.phase in (Phase.TEARDOWN, None) and process.condition is not Condition.WAITING and not process.events


def held_up(case: Case) -> Verdict | None:
    """The roots of the waits: whichever groups they pass through, they end at ranks that wait for nobody."""
    if not case.is_recorded:
        return None
    roots = [process for process in case.processes if process.condition in _HOW]
    suspects = [process for process in roots if process.condition is Condition.STOPPED]
    suspects += [p for p in roots if p.condition is not Condition.STOPPED and p.rank in case.behind and case.waiting]
    suspects = [process for process in case.deserters if process.condition in _HOW] or suspects
    confidence = Confidence.HIGH
    if not suspects:
        # Some collectives start in C++, such as torch.compile's. Their waits show only in the stacks.
        suspects = [p for p in roots if not _has_finished(p)] if len(roots) <= len(case.waiting) else []
        confidence = Confidence.MEDIUM
    if not suspects:
        return None
    how = " or ".join(dict.fromkeys(_HOW[process.condition] for process in suspects if process.condition))
    summary = f"The job waits for {names(suspects)}, which {'is' if len(suspects) == 1 else 'are'} {how}."
    sources = [event.source for event in suspects[0].events[:1]]
    if behind := case.behind.get(suspects[0].rank or 0):
        source, waiters = behind
        group = next(at.group for at in suspects[0].positions if at.source is source)
        sources += [source, *(c.source for p in waiters[:1] for c in p.pending() if c.group == group)]
    return Verdict(
        Kind.MISSING_RANK, confidence, summary, suspects, sources or [stack_source(p) for p in suspects[:1] if p.stacks]
    )


def nobody_to_blame(case: Case) -> Verdict | None:
    if not case.is_recorded or len(case.processes) < (case.evidence.world_size or 0):
        return None
    conditions = {process.condition for process in case.processes}
    if not case.waiting and conditions & {Condition.BUSY, Condition.HOLDS_GIL}:
        summary = "No rank waits for another or for its GPU. Each is in host code of its own, and none is moving."
        return Verdict(Kind.HOST_STALL, Confidence.HIGH, summary, [], [stack_source(p) for p, _ in case.dumped[:1]])
    if len(case.waiting) < len(case.processes):
        return None
    if lost := [event.source for event in case.evidence.saw(Sign.PEER_LOST, Sign.TIMED_OUT, Sign.ABORTED)]:
        summary = "Communication failed, and no rank is seen to have died, lagged or differed first."
        return Verdict(Kind.NETWORK_OR_NCCL, Confidence.MEDIUM, summary, [], lost[:2])
    if case.evidence.settings.get("backend") == "gloo" or any(case.evidence.saw(Sign.ENDED_BY_LAUNCHER)):
        return None
    summary = "Every rank waits for its GPU or in a collective, and their collectives agree. A stuck kernel, NCCL and "
    summary += "the fabric all look like this."
    confidence = Confidence.MEDIUM if Condition.UNCLEAR in conditions else Confidence.HIGH
    return Verdict(Kind.DEVICE_STALL_CAUSE_UNKNOWN, confidence, summary, [], case.wait_sources())
