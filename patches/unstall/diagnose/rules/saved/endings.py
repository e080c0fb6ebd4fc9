"""Rules for how the job as a whole ended: by our watchdog's verdict, by the scheduler, or before it had formed."""

from unstall.diagnose.evidence import BY_THE_SCHEDULER, Process, Sign
from unstall.diagnose.rules.saved.case import UPSETS, Case
from unstall.diagnose.verdict import Confidence, Kind, Verdict, names
from unstall.frames.activity import Doing

_KINDS = {kind.value for kind in Kind}
_CONFIDENCES = {confidence.value for confidence in Confidence}
_TERMINATED = (-15, 143)  # the scheduler's SIGTERM can reach a task before its notice reaches the log
_LAST_WORDS = {
    Sign.BEGAN_CHECKPOINT: (Kind.CHECKPOINT_STALL, "saving a checkpoint"),
    Sign.BEGAN_INDEX_BUILD: (Kind.DATASET_INDEX_BUILD, "preparing data"),
}


def watchdog_said(case: Case) -> Verdict | None:
    """The watchdog saw the job while it hung, which no log can."""
    said = next((event for event in case.evidence.events if event.sign is Sign.VERDICT and not event.outlived), None)
    kind, confidence, summary = [*(said.detail.split(" ", 2) if said else ()), "", "", ""][:3]
    if not said or kind not in _KINDS or confidence not in _CONFIDENCES or case.finished_after(said):
        return None
    listed = [(process, event.detail) for process in case.processes for event in process.saw(Sign.VERDICT)]
    case.waiting = [process for process, role in listed if role == "Waiting"]
    suspects = [process for process, role in listed if role == "Suspects"]
    summary = summary or "The watchdog gave this verdict."
    return Verdict(Kind(kind), Confidence(confidence), summary, suspects, [said.source])


def node_failure(case: Case) -> Verdict | None:
    """Peers notice a dead node minutes before the scheduler does, so their errors come first in the log."""
    lost = next(case.evidence.saw(Sign.NODE_LOST), None)
    if lost is None or case.finished:
        return None
    node = lost.source.text.partition("Node failure on ")[2].partition(" ")[0]
    suspects = [process for process in case.processes if node and process.host == node and process.rank is not None]
    summary = f"The scheduler lost {node or 'a node, which its own log names'}, and ended the job."
    return Verdict(Kind.NODE_FAILURE, Confidence.HIGH, summary, suspects, [lost.source])


def never_formed(case: Case) -> Verdict | None:
    evidence = case.evidence
    if case.last_step or case.finished or any(process.pending() for process in case.processes):
        return None
    exits = list(evidence.saw(Sign.EXITED, Sign.ENDED_BY_LAUNCHER))
    for event in evidence.saw(Sign.NO_RENDEZVOUS):
        # A launcher also loses the rendezvous when another has ended the job.
        if any(evidence.saw(Sign.ABSENT)) or not any(end.source.precedes(event.source) for end in exits):
            summary = f"The ranks never all met: {event.source.text}"
            return Verdict(Kind.LAUNCH_FAILURE, Confidence.HIGH, summary, [], [event.source])
    started = {process.rank: found[0] for process in case.processes if (found := process.saw(Sign.STARTED))}
    size = min(evidence.world_size or 0, 1 << 16)
    if 0 not in started or len(started) >= size or not case.cancelled or any(evidence.saw(Sign.JOINED)):
        return None
    absent = [case.by_rank.get(rank) or Process(rank) for rank in range(size) if rank not in started]
    summary = f"The job waited for {size} ranks until it was ended, and the input shows no start of {names(absent)}."
    return Verdict(Kind.LAUNCH_FAILURE, Confidence.MEDIUM, summary, absent, [started[0].source, case.cancelled.source])


def left_behind(case: Case) -> Verdict | None:
    """Some ranks ran to their end, and rank 0 stayed until the time limit."""
    end = case.cancelled
    if end is None or end.detail != "its time limit" or case.finished or _trouble_came_first(case):
        return None
    exits = {
        rank: event.source
        for rank, process in case.by_rank.items()
        for event in process.saw(Sign.LEFT)
        if not (event.outlived or case.after_the_end(event))
    }
    if not exits or 0 in exits:
        return None
    left = names([case.by_rank[rank] for rank in exits])
    summary = f"The time limit came after {left} had exited, and rank 0 had not. It may have waited for them."
    return Verdict(Kind.INSUFFICIENT_EVIDENCE, Confidence.LOW, summary, [], [exits[min(exits)], end.source])


def ended_from_outside(case: Case) -> Verdict | None:
    """A time limit, a cancellation or a signal, with no sign of trouble before it."""
    end, step = case.cancelled, case.last_step
    if end is None or case.had_gone_silent or _never_stepped(case) or _trouble_came_first(case):
        return None
    if case.silence is None:
        # People interrupt a job because it hangs, and then its tracebacks show where.
        is_held = any(found.doing is Doing.IN_COLLECTIVE or (found.waits and not step) for _, found in case.dumped)
        if case.finished or (is_held and end.detail not in BY_THE_SCHEDULER):
            return None
    summary = f"The job was ended by {end.detail}"
    if step and case.silence is not None:
        confidence, summary = Confidence.HIGH, f"{summary} while it was still moving. Nothing hung."
    elif step:
        confidence = Confidence.MEDIUM
        summary += ". Nothing shows a stall, but the input does not say how long before that the last step was."
    else:
        confidence = Confidence.LOW
        summary += ". The input shows no training step, so it cannot tell a job that was moving from one that hung."
    case.waiting = []
    return Verdict(Kind.ENDED_BY_SCHEDULER, confidence, summary, [], [end.source, *([step.source] if step else [])])


def _never_stepped(case: Case) -> bool:
    """Whether a progress bar stayed at zero until the scheduler ended the job."""
    by_the_scheduler = case.cancelled is not None and case.cancelled.detail in BY_THE_SCHEDULER
    return by_the_scheduler and case.last_life is not None and case.last_life.sign is Sign.BAR_AT_ZERO


def _trouble_came_first(case: Case) -> bool:
    evidence = case.evidence
    events = [event for event in evidence.saw(*UPSETS) if not event.outlived]
    events += [event for event in evidence.saw(Sign.EXITED) if event.number not in _TERMINATED]
    if any(not case.after_the_end(event) for event in events + case.signatures("abort_failed")):
        return True
    return bool(case.dumped_by_a_tool) or any(process.pending() for process in case.processes)


def went_silent(case: Case) -> Verdict | None:
    end, life = case.cancelled, case.last_life
    if end is None or life is None or not (case.had_gone_silent or _never_stepped(case)):
        return None
    hours, minutes = divmod((case.silence or 0) // 60, 60)
    silence = f"{hours} h {minutes} min" if hours else f"{minutes} min"
    if not case.had_gone_silent:
        summary = f"The job had not finished its first step when it was ended by {end.detail}."
    elif case.last_step:
        summary = f"The job hung: it had been silent for {silence} when it was ended by {end.detail}."
    else:
        summary = (
            f"The job had been silent for {silence} when it was ended by {end.detail}. It hung, or logs elsewhere."
        )
    sources = [life.source, end.source]
    for sign, (kind, doing) in _LAST_WORDS.items():
        for event in case.evidence.saw(sign):
            if not event.source.precedes(life.source):
                return Verdict(kind, Confidence.LOW, f"{summary} It was last {doing}.", [], [event.source, *sources])
    return Verdict(Kind.INSUFFICIENT_EVIDENCE, Confidence.LOW, f"{summary} The input does not show why.", [], sources)
