"""Rows for a rank that has failed or left."""

from unstall.diagnose.evidence import Sign
from unstall.diagnose.rules.live.job import Job, processes
from unstall.diagnose.rules.live.slow_ranks import waits_for
from unstall.diagnose.rules.live.states import State
from unstall.diagnose.rules.quotes import stack_sources, wait_sources
from unstall.diagnose.verdict import Confidence, Kind, Verdict, names


def own_failure(job: Job) -> Verdict | None:
    failed = job.in_state(State.FAILED)
    faults = [rank.fault for rank in failed if rank.fault]
    if not faults:
        return None
    summary = f"The first failure was in {names(processes(failed))}: {faults[0].detail}"
    sources = [fault.source for fault in faults[:3]] + wait_sources(job.waiting)[:1]
    return Verdict(Kind.RANK_CRASHED_FIRST, Confidence.HIGH, summary, processes(failed), sources)


def guard_raised(job: Job) -> Verdict | None:
    """A guard raises only on proof, and its message says more than the records can."""
    event = next(job.evidence.saw(Sign.GUARD), None)
    if event is None:
        return None
    kind = next((kind for kind in Kind if kind.value == event.detail), Kind.OP_MISMATCH)
    return Verdict(kind, Confidence.HIGH, event.source.text, job.that_saw(Sign.ACCUSED), cannot_go_on=True)


def stop_signal(job: Job) -> Verdict | None:
    acted = {
        number: rank.process
        for number, rank in job.ranks.items()
        if rank.process.saw(Sign.STOP_SIGNAL) or (rank.activity and rank.activity.on_a_signal)
    }
    if not acted or all(process.rank in acted for process in job.waiting):
        return None
    if len(job.ranks) < (job.evidence.world_size or 0):  # a launcher answers the loss of a node with this signal
        return None
    suspects = list(acted.values())
    summary = f"Only {names(suspects)} acted on a stop signal. The others went on to the next collective."
    signals = [event.source for event in job.evidence.saw(Sign.STOP_SIGNAL)]
    sources = signals[:2] + stack_sources(suspects, most=1) + wait_sources(job.waiting)
    return Verdict(Kind.PREEMPTION_SIGNAL, Confidence.MEDIUM, summary, suspects, sources)


def deserted(job: Job) -> Verdict | None:
    deserters = job.deserters()
    return waits_for(job, deserters, Confidence.HIGH) if deserters else None


def nccl_error(job: Job) -> Verdict | None:
    """If most ranks get such an error, the cause is something that they share, and none is blamed."""
    failed = job.in_state(State.NCCL_FAILED)
    sources = [rank.fault.source for rank in failed[:2] if rank.fault]
    if not sources:
        return None
    suspects = processes(failed) if 2 * len(failed) <= (job.evidence.world_size or len(job.ranks)) else []
    summary = f"NCCL failed on {names(processes(failed))}: {sources[0].text[:400]}"
    sources += wait_sources(job.waiting)[:1]
    return Verdict(Kind.NETWORK_OR_NCCL, Confidence.HIGH, summary, suspects, sources, ["local_nccl_error"])
