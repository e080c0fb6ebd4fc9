"""Rules for a rank that failed, stopped or lagged by itself."""

import re

from unstall.diagnose.causes import LOCAL_TO_NCCL, cause_in
from unstall.diagnose.evidence import Event, Phase, Process, Sign, Source
from unstall.diagnose.rules.quotes import stack_source
from unstall.diagnose.rules.saved.case import UPSETS, Case
from unstall.diagnose.verdict import SLOW_WORK, Confidence, Kind, Verdict, names
from unstall.frames.activity import Doing

_SIGABRT = -6  # also how torch's watchdog ends a rank that only waited
_FAULT_SIGNALS = {-4: "SIGILL", _SIGABRT: "SIGABRT", -7: "SIGBUS", -8: "SIGFPE", -9: "SIGKILL", -11: "SIGSEGV"}
_ANNOUNCED_BY = {Phase.CHECKPOINT: Sign.BEGAN_CHECKPOINT, Phase.INDEX_BUILD: Sign.BEGAN_INDEX_BUILD}


def crashed_first(case: Case) -> Verdict | None:
    if fails_in_teardown(case):
        return None
    deaths = _deaths(case)
    errors = _fatal_errors(case, deaths)
    named = [(process, event) for process, event in errors if process.rank is not None]
    signalled = [(process, event) for process, event in deaths if event.number < 0]
    # Before torch 2.2 a traceback has no rank, so the launcher must say whose it was.
    culprits = named + signalled or deaths or errors
    if not culprits:
        return None
    sources = [event.source for _, event in errors[:3] + deaths[:2]] + case.wait_sources()[:1]
    status = culprits[0][1].number
    how = errors[0][1].detail if errors else f"ended by {_FAULT_SIGNALS[status]}" if status < 0 else f"status {status}"
    cause = cause_in([how, sources[0].text], Kind.LAUNCH_FAILURE)
    # torch puts a rank's number before its errors only once the ranks have met.
    has_formed = case.last_step or (cause and cause.may_come_later and (named or any(case.evidence.saw(Sign.JOINED))))
    if cause and cause.stops_the_launch and not has_formed:
        return Verdict(Kind.LAUNCH_FAILURE, Confidence.HIGH, f"The job never formed: {how}", [], sources)
    suspects = list({id(process): process for process, _ in culprits}.values())
    if not named and not deaths:  # later tracebacks with no rank repeat the first, or follow from it
        suspects = suspects[:1]
    if len(suspects) == 1 and suspects[0].rank is None and len(_absent(case)) == 1:
        suspects = _absent(case)
    return Verdict(
        Kind.RANK_CRASHED_FIRST,
        # A bare exit status may be that of a rank that lost a peer on another node.
        Confidence.HIGH if named or signalled else Confidence.MEDIUM if errors else Confidence.LOW,
        f"The first failure was in {names(suspects)}: {how}",
        suspects,
        sources,
    )


def _fatal_errors(case: Case, deaths: list[tuple[Process, Event]]) -> list[tuple[Process, Event]]:
    """Each process's first error, if it came before other trouble and the process did not survive it."""
    nobody = Process(label="a rank that the log does not name", events=case.evidence.events)
    errors = [
        (process, event)
        for process in (*case.processes, nobody)
        for event in sorted(process.saw(Sign.ERROR), key=lambda event: event.outlived)[:1]
        if _came_first(case, process, event)
    ]
    errors.sort(key=lambda pair: (pair[0].rank is None, pair[1].source.line))
    # Steps can follow a fatal error in the log, because exiting flushes standard output.
    exited = {id(process) for process, event in deaths if event.number > 0 or event.number == _SIGABRT}
    standing = [
        (process, event)
        for process, event in errors
        if not event.outlived
        and (id(process) in exited or not case.finished or case.finished.source.precedes(event.source) or deaths)
    ]
    of_the_dead = [pair for pair in errors if id(pair[0]) in exited and pair not in standing]
    nameless = [pair for pair in errors if pair[0].rank is None and exited]
    return standing + of_the_dead or nameless[-1:]


def fails_in_teardown(case: Case) -> bool:
    at_exit = case.finished or case.signatures("abort_failed")
    return bool(case.signatures("invalid_device_ordinal") and at_exit)


def _came_first(case: Case, process: Process, event: Event) -> bool:
    symptoms = [Sign.TIMED_OUT, Sign.ENDED_BY_LAUNCHER, Sign.STOP_SIGNAL]
    if not re.search(LOCAL_TO_NCCL, event.detail):  # such a line is the rest of an error that looked like a lost peer
        symptoms.append(Sign.PEER_LOST)
    if any(symptom.source.precedes(event.source) for symptom in process.saw(*symptoms)):
        return False
    # An error with no rank that follows the stacks of a hung job is quoted from elsewhere, or is the result of a kill.
    hung = (other.stacks[0].source for other in case.dumped_by_a_tool[:8] if case.waits(other))
    if process.rank is None and any(stack.precedes(event.source) for stack in hung):
        return False
    # A rank that fails can be held up on its way out, and print its error only when the others have given up on it.
    is_awaited = process.rank is not None and any(process is absent for absent in _absent(case))
    return (is_awaited or case.before_any_timeout(event)) and not case.after_the_end(event)


def _deaths(case: Case) -> list[tuple[Process, Event]]:
    evidence = case.evidence
    if case.finished and all(event.outlived for event in evidence.saw(Sign.ERROR)):
        return []
    # A rank that loses a peer exits with 1.
    upsets = (*UPSETS, Sign.NO_RENDEZVOUS)
    nameless_upset = any(event.sign in upsets for event in evidence.events) or any(
        process.rank is None and process.saw(*upsets) for process in case.processes
    )
    found = []
    for process in case.processes:
        for event in process.saw(Sign.EXITED)[:1]:
            told_to_stop = process.saw(Sign.ENDED_BY_LAUNCHER, Sign.STOP_SIGNAL)
            if told_to_stop or case.waits(process) or not case.before_any_timeout(event) or case.after_the_end(event):
                continue
            if event.number == _SIGABRT:  # in a log that reaches back, a timeout would show
                is_own = (case.reaches_back or any(evidence.saw(Sign.ERROR))) and not any(
                    evidence.saw(*upsets, Sign.LINES_MISSING)
                )
            elif event.number < 0:
                is_own = event.number in _FAULT_SIGNALS and not (case.timeouts and _elsewhere(case, event))
            else:
                is_in_order = not (case.timeouts and _elsewhere(case, event))
                is_own = not nameless_upset and is_in_order and event.number < 128 and not process.saw(*upsets)
            if is_own:
                found.append((process, event))
    return found


def _elsewhere(case: Case, event: Event) -> bool:
    """A launcher's own log cannot show whether a kill came before the timeouts, or was its answer to them."""
    return all(timeout.source.file != event.source.file for timeout in case.timeouts)


def preempted(case: Case) -> Verdict | None:
    def in_time(event: Event) -> bool:
        may_follow_the_timeouts = launcher_ended_it and case.timeouts and _elsewhere(case, event)
        return case.before_any_timeout(event) and not event.outlived and not may_follow_the_timeouts

    launcher_ended_it = any(case.evidence.saw(Sign.ENDED_BY_LAUNCHER))
    acted = [
        process
        for process in case.processes
        if any(map(in_time, process.saw(Sign.STOP_SIGNAL))) or ((found := case.activity(process)) and found.on_a_signal)
    ]
    signals = [event for event in case.evidence.saw(Sign.STOP_SIGNAL, Sign.STOP_NOTICE) if in_time(event)]
    if not acted and any(event.sign is Sign.STOP_NOTICE for event in signals):
        # Only rank 0 prints the notice, so it counts against a rank only if that rank is also the odd one out.
        speakers = [p for p in case.processes if p.saw(Sign.STOP_NOTICE)] or [case.by_rank.get(0) or Process(0)]
        acted = [process for process in speakers if _is_out_of_step(case, process)]
    ids = set(map(id, acted))
    others = [process for process in case.waiting if id(process) not in ids]
    if not acted or not others or any(process.rank is None and not process.stacks for process in others):
        return None
    if any(process.rank is None and not process.stacks for process in acted) and len(acted) >= len(others):
        return None  # they may be the same processes, under their local ranks
    return Verdict(
        Kind.PREEMPTION_SIGNAL,
        Confidence.MEDIUM,
        f"Only {names(acted)} acted on a stop signal. The others went on to the next collective.",
        acted,
        [event.source for event in signals[:2]]
        + [stack_source(p) for p in acted[:1] if p.stacks]
        + case.wait_sources(),
    )


def _is_out_of_step(case: Case, process: Process) -> bool:
    own = {(c.sequence, c.operation, c.size) for c in process.pending()}
    if not own:
        return process.rank in {absent.rank for absent in _absent(case)}
    return not any(
        (c.sequence, c.operation, c.size) in own for p in case.waiting if p is not process for c in p.pending()
    )


def _absent(case: Case) -> list[Process]:
    return [process for process, _ in case.proven_absent] or case.silent


def still_working(case: Case) -> Verdict | None:
    for phase, (kind, doing) in SLOW_WORK.items():
        sign = _ANNOUNCED_BY.get(phase)
        inside = [p for p in case.processes if case.phase(p) is phase and not case.waits(p)]
        sources = [stack_source(process) for process in inside[:2] if process.stacks]
        confidence = Confidence.HIGH
        if phase is Phase.CHECKPOINT and not any(case.phase(process) is phase for process in case.waiting):
            # Saving begins by copying from the GPU, so a rank that is somewhere in there may be waiting for it.
            inside = [process for process in inside if not _may_be_copying(case, process)]
        if not inside and sign and case.stalled:
            inside, sources = _announced_and_not_done(case, sign)
            confidence = Confidence.MEDIUM
        if inside and case.stalled:
            doing = "preprocessing data" if cause_in((source.text for source in sources), kind) else doing
            summary = f"Still {doing}: {names(inside)}. The others wait for that."
            return Verdict(kind, confidence, summary, inside, sources + case.wait_sources())
        if inside and len(inside) == len(case.dumped) and not case.finished:
            summary = f"Every process that was dumped is {doing}, and none is seen waiting for another."
            return Verdict(kind, Confidence.LOW, summary, [], sources)
    return None


def _may_be_copying(case: Case, process: Process) -> bool:
    activity = case.activity(process)
    if not activity or activity.doing is not Doing.UNCLEAR:
        return False
    innermost = [stack.frames[0] for stack in process.stacks if stack.frames and stack.state == "active"]
    writing = any(frame.file.endswith("serialization.py") or not frame.is_python for frame in innermost)
    return len(innermost) == len(process.stacks) and not writing


def _announced_and_not_done(case: Case, sign: Sign) -> tuple[list[Process], list[Source]]:
    begun = [event for event in case.evidence.saw(sign) if not event.outlived and case.before_any_timeout(event)]
    if not begun or case.finished_after(begun[0]) or (case.finished and not case.timeouts):
        return [], []
    speakers = [p for p in case.processes if p.rank is not None and any(not e.outlived for e in p.saw(sign))]
    if not speakers:  # NeMo and Megatron print these lines on rank 0, which also does the work
        everyone_named = all(process.rank is not None for process in case.waiting)
        speakers = [case.by_rank.get(0) or Process(0)] if everyone_named else []
    absent = _absent(case)
    inside = [process for process in speakers if not case.waits(process) and not process.stacks]
    if absent:
        inside = [process for process in inside if process.rank in {other.rank for other in absent}]
    elif any(case.evidence.saw(Sign.LINES_MISSING)):
        inside = []
    elif sign is Sign.BEGAN_CHECKPOINT:  # many scripts never say that a save has ended, so ask for more
        size = case.evidence.world_size or max(case.by_rank, default=0) + 1
        inside = inside if len(case.waiting) > 1 and len(case.waiting) + len(inside) == size else []
    return inside, [event.source for event in begun[:1]]
