"""Rows for a rank that the others wait for, and that may yet arrive."""

from unstall.diagnose.evidence import Condition
from unstall.diagnose.rules.live.job import Job, processes
from unstall.diagnose.rules.live.states import RankState
from unstall.diagnose.rules.quotes import stack_sources, wait_sources
from unstall.diagnose.verdict import SLOW_WORK, Confidence, Kind, Verdict, names

_HOW = {
    Condition.STOPPED: "stopped by a signal",
    Condition.GONE: "gone",
    Condition.HOLDS_GIL: "in a native call that holds the GIL",
    Condition.BUSY: "busy in host code",
}


def in_slow_work(job: Job) -> Verdict | None:
    """The roots are loading a batch, saving a checkpoint or building indices."""
    candidates = job.roots() or [rank for rank in job.ranks.values() if rank.waits_for_nobody]
    with_stacks = [rank for rank in job.ranks.values() if rank.activity]
    for phase, (kind, doing) in SLOW_WORK.items():
        inside = processes(rank for rank in candidates if rank.phase is phase)
        if inside and job.waiting:
            summary = f"Still {doing}: {names(inside)}. The others wait for that."
            return Verdict(kind, Confidence.HIGH, summary, inside, stack_sources(inside) + wait_sources(job.waiting))
        if inside and len(inside) == len(with_stacks):
            summary = f"Every rank is {doing}, and none waits for another."
            return Verdict(kind, Confidence.LOW, summary, [], stack_sources(inside))
    return None


def held_up(job: Job) -> Verdict | None:
    roots, likely = job.roots(), job.likely_roots()
    if not (roots or likely):
        return None
    return waits_for(job, roots or likely, Confidence.HIGH if roots else Confidence.MEDIUM)


def waits_for(job: Job, roots: list[RankState], confidence: Confidence) -> Verdict:
    suspects = processes(roots)
    how = " or ".join(dict.fromkeys(_HOW[process.condition] for process in suspects if process.condition))
    summary = f"The job waits for {names(suspects)}, which {'is' if len(suspects) == 1 else 'are'} {how}."
    sources = [event.source for event in suspects[0].events[:1]]
    for wait, position in job.graph.awaited.get(suspects[0].rank or 0, [])[:1]:
        sources += [position.source, wait.collective.source]
    return Verdict(Kind.MISSING_RANK, confidence, summary, suspects, sources or stack_sources(suspects, most=1))


def making_a_group(job: Job) -> Verdict | None:
    """No mismatch is proven, since making a group can be slow. If several ranks are at it, the fabric may be why."""
    in_new_group = (rank for rank in job.ranks.values() if rank.activity and rank.activity.call == "new_group")
    makers = processes(filter(job.is_awaited, in_new_group))
    if not makers or not job.all_wait:
        return None
    summary = f"The job waits for {names(makers)} to return from new_group, while the others are in a collective."
    suspects = makers if len(makers) == 1 and len(job.ranks) > 2 else []
    return Verdict(Kind.MISSING_RANK, Confidence.MEDIUM, summary, suspects, stack_sources(makers, 1), ["new_group"])
