"""Rules for a job in which nobody is seen to fail or to disagree."""

import re

from unstall.diagnose.evidence import Event, Phase, Sign, Source
from unstall.diagnose.rules import common
from unstall.diagnose.rules.quotes import stack_source
from unstall.diagnose.rules.saved.case import Case
from unstall.diagnose.rules.saved.own_faults import fails_in_teardown
from unstall.diagnose.verdict import Confidence, Kind, Verdict, names
from unstall.frames.activity import Doing
from unstall.frames.symptoms import is_local_nccl_error
from unstall.nccl import defects as nccl_defects

_COMMAND_NOT_FOUND = 127
_SUCCESS = re.compile(r"(?i)success|exit|shutdown complete")
_OF_A_TOTAL = re.compile(r"(?<![\w/])(\d{1,12}) ?/ {0,8}(\d{1,12})(?![\w/])")


def missing_rank(case: Case) -> Verdict | None:
    if case.signatures("legacy_profiler") or fails_in_teardown(case) or not case.stalled:
        return None  # that rank is missing because of a known failure, which has a better answer
    if absent := case.proven_absent:
        suspects, sources = [process for process, _ in absent], [source for _, source in absent[:2]]
        confidence, how = Confidence.HIGH, "torch's records show it"
    elif suspects := case.busy_on_host():
        sources = [stack_source(process) for process in suspects[:2]]
        confidence, how = Confidence.MEDIUM, "the stacks show other work"
    elif not case.finished and not _transfer_errors(case) and (suspects := case.silent):
        sources = [event.source for process in suspects[:2] for event in process.events[:1]]
        confidence = Confidence.MEDIUM if len(case.waiting) > 3 and sources else Confidence.LOW
        how = "inferred from silence alone, since every other rank reports the wait"
    elif unnamed := next(case.evidence.saw(Sign.ABSENT), None):
        summary = "Not every rank joined the group. The evidence does not show which did not, or why."
        return Verdict(Kind.MISSING_RANK, Confidence.MEDIUM, summary, [], [unnamed.source])
    else:
        return None
    summary = f"The collective that the others wait in was never entered by {names(suspects)}: {how}."
    return Verdict(Kind.MISSING_RANK, confidence, summary, suspects, sources + case.wait_sources())


def _transfer_errors(case: Case) -> list[Event]:
    """Those that no timeout explains. Once a peer has given up, every transfer to it fails."""
    timed_out = any(case.evidence.saw(Sign.TIMED_OUT))  # a watchdog also aborts on the error itself
    errors = (event for event in case.evidence.saw(Sign.TRANSFER_ERROR) if not event.outlived)
    return [event for event in errors if not timed_out or case.before_any_timeout(event)]


def network_or_nccl(case: Case) -> Verdict | None:
    faults = [event for event in case.evidence.saw(Sign.FABRIC_ERROR) if not event.outlived] or _transfer_errors(case)
    if faults and (case.stalled or not case.finished):
        sure = case.stalled and faults[0].sign is Sign.FABRIC_ERROR
        verdict = common.fabric_verdict(faults, case.wait_sources(), sure)
        if all(is_local_nccl_error(event.source.text) for event in faults):
            verdict.failures.append("local_nccl_error")
        return verdict
    return _known_deadlock(case) or common.circle_verdict([case.by_rank[rank] for rank in case.graph.circle()])


def _known_deadlock(case: Case) -> Verdict | None:
    def verdict(failure: str, summary: str, confidence: Confidence = Confidence.MEDIUM) -> Verdict:
        sources = [event.source for event in case.signatures(failure)[:2]] + case.wait_sources()
        return Verdict(Kind.NETWORK_OR_NCCL, confidence, summary, [], sources, [failure])

    if case.signatures("legacy_profiler"):
        found = verdict("legacy_profiler", "A rank is starting the legacy CUDA profiler while NCCL work is under way.")
        starting = [p for p in case.processes if any(e.detail == "legacy_profiler" for e in p.saw(Sign.SIGNATURE))]
        found.suspects = starting if len(starting) < len(case.processes) else []
        return found
    if case.finished or any(case.phase(process) is Phase.TEARDOWN for process in case.processes):
        return None
    settings = case.evidence.settings
    version = nccl_defects.version_in(settings)
    if common.deadlocks_on_blocking_launches(settings) is not False:
        blocking, in_launch = "launch_blocking" in settings, bool(case.signatures("launch_blocking"))
        if (blocking and in_launch) or (version and case.stalled and (blocking or in_launch)):
            launches = [event.source for event in case.signatures("launch_blocking")[:2]]
            return common.blocking_launch_verdict(launches + case.wait_sources())
    may_overflow = version is None or nccl_defects.affects(nccl_defects.SEND_COUNTER, version)
    if case.signatures("same_place_every_run") and (may_overflow or "ibext" in settings.get("network", "").lower()):
        return verdict("same_place_every_run", "Each run stalls in the same collective, with no error.", Confidence.LOW)
    if case.signatures("abort_hangs"):
        return verdict("abort_hangs", "A rank is stuck aborting its communicator. What made it abort is not shown.")
    if case.signatures("lazy_loading") and case.stalled:
        return verdict("lazy_loading", "A rank is loading a kernel while NCCL work is under way.", Confidence.LOW)
    return None


def _bad_ends(case: Case) -> list[Event]:
    exits = list(case.evidence.saw(Sign.EXITED))
    if case.finished and exits and all(event.number == _COMMAND_NOT_FOUND for event in exits):
        return []  # the shell's status for a later line of the batch script
    return exits + list(case.evidence.saw(Sign.ENDED_BY_LAUNCHER))


def teardown_hang(case: Case) -> Verdict | None:
    exiting = [process for process in case.processes if case.phase(process) is Phase.TEARDOWN]
    sources = [case.finished.source] if case.finished else []
    if fails_in_teardown(case):
        sources.append(case.signatures("invalid_device_ordinal")[0].source)
        summary = "The job failed while shutting its process groups down."
        return Verdict(Kind.TEARDOWN_HANG, Confidence.HIGH, summary, [], sources, ["invalid_device_ordinal"])
    bad_ends = _bad_ends(case) + case.signatures("abort_failed")
    if not exiting and not (case.finished and (case.stalled or bad_ends)) and not case.signatures("abort_failed"):
        return None
    sources += [stack_source(process) for process in exiting[:2] if process.stacks]
    sources += case.wait_sources()[:1] + [event.source for event in bad_ends[:1]]
    summary = "Training finished, and the exit hung or failed." if case.finished else "The job is stuck while exiting."
    return Verdict(
        Kind.TEARDOWN_HANG, Confidence.HIGH if exiting and case.finished else Confidence.MEDIUM, summary, [], sources
    )


def device_stall(case: Case) -> Verdict | None:
    size = case.evidence.world_size
    if case.evidence.settings.get("backend") == "gloo":
        return None
    # A traceback that ends in a timeout or a lost peer comes from a host that was not waiting for a GPU.
    on_device = [p for p, activity in case.dumped if activity.waits and not p.saw(Sign.TIMED_OUT, Sign.PEER_LOST)]
    seen = list({id(process): process for process in (*on_device, *(p for p in case.waiting if p.pending()))}.values())
    ranks = {process.rank for process in seen}
    everyone = len(seen) >= size if size else len(seen) > 1 and ranks == set(range(len(seen)))
    if not seen or not (everyone or on_device):
        return None
    unclear = [
        process for process, activity in case.dumped if not case.waits(process) and activity.doing is Doing.UNCLEAR
    ]
    summary = "Every rank waits" if everyone and size else "Every process that is seen waiting waits"
    summary += " for GPU work or a collective that does not finish. Where a host waits does not show what stalled."
    if unclear:
        summary += f" It is not clear whether {names(unclear)} may be waiting too: dump with --native."
    confidence = (
        Confidence.HIGH if everyone and size else Confidence.LOW if unclear or len(seen) < 2 else Confidence.MEDIUM
    )
    return Verdict(Kind.DEVICE_STALL_CAUSE_UNKNOWN, confidence, summary, [], case.wait_sources())


def _ran_out_its_steps(case: Case, exits: list[Source]) -> bool:
    """A batch script says goodbye after a failure too, which may be in a file that we were not given."""
    if not exits or not case.last_step:
        return any(_SUCCESS.search(source.text) for source in exits)
    count = _OF_A_TOTAL.search(case.last_step.source.text)
    return not count or int(count[1]) >= 0.9 * int(count[2])


def healthy(case: Case) -> Verdict | None:
    end = case.finished or next(case.evidence.saw(Sign.FINISHED), None)
    if case.stalled or case.dumped or _bad_ends(case):
        return None
    if not end:
        exits = [event.source for event in case.evidence.saw(Sign.CLEAN_EXIT) if not event.outlived]
        if 0 in case.by_rank:
            exits += [event.source for event in case.by_rank[0].saw(Sign.LEFT) if not event.outlived]
        summary = "The program ran to its end, and nothing shows a stall or a failure."
        return (
            Verdict(Kind.HEALTHY, Confidence.MEDIUM, summary, [], exits[:1])
            if _ran_out_its_steps(case, exits)
            else None
        )
    summary = "Training reached its end, and nothing shows a stall or a failure."
    if end.outlived:
        summary += " More steps follow it: a test's, or output that was flushed late."
    return Verdict(Kind.HEALTHY, Confidence.LOW if end.outlived else Confidence.HIGH, summary, [], [end.source])


def insufficient(case: Case) -> Verdict:
    ends = [event.source for event in case.evidence.saw(Sign.NO_RENDEZVOUS, Sign.EXITED, Sign.ENDED_BY_LAUNCHER)]
    if case.stalled:
        summary = common.unexplained_wait(case.waiting, case.evidence.world_size)
    elif case.dumped:
        summary = "The stacks show no rank that waits for the GPU or for another rank."
    elif ends:
        summary = "The job was ended, and the input does not show what went wrong first."
    else:
        summary = (
            "The input shows neither a stall nor the end of training. A job that hangs silently leaves such a log."
        )
    sources = case.wait_sources() or ends
    return Verdict(Kind.INSUFFICIENT_EVIDENCE, Confidence.LOW, summary, [], sources[:3])
