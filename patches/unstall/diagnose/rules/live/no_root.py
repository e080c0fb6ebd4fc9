"""Rows for a job in which no rank is seen to hold the others up. They blame nobody."""

from unstall.diagnose.evidence import Condition, Phase, Sign
from unstall.diagnose.rules import common
from unstall.diagnose.rules.live.job import Job, processes
from unstall.diagnose.rules.live.states import State
from unstall.diagnose.rules.live.stuck_devices import why_the_marks_cannot_tell
from unstall.diagnose.rules.quotes import STOPPED_WAITING, stack_sources, wait_sources
from unstall.diagnose.verdict import Confidence, Kind, Verdict, names
from unstall.majority import name_ranks

_IN_TRAINING = (Phase.STARTUP, Phase.STEP)


def fabric_error(job: Job) -> Verdict | None:
    faults = [event for event in job.evidence.saw(Sign.FABRIC_ERROR) if not event.outlived]
    return common.fabric_verdict(faults, wait_sources(job.waiting), sure=bool(job.waiting)) if faults else None


def blocking_launches(job: Job) -> Verdict | None:
    settings = job.evidence.settings
    if not (job.waiting and "launch_blocking" in settings and common.deadlocks_on_blocking_launches(settings)):
        return None
    return common.blocking_launch_verdict(wait_sources(job.waiting))


def circle_of_waits(job: Job) -> Verdict | None:
    return common.circle_verdict([job.ranks[rank].process for rank in job.graph.circle()])


def stuck_exiting(job: Job) -> Verdict | None:
    """A rank that met an error keeps the phase in which it did, so an error in a step never ends up here."""
    exiting = processes(rank for rank in job.ranks.values() if rank.phase is Phase.TEARDOWN)
    if not exiting or any(process.phase in _IN_TRAINING for process in job.evidence.processes):
        return None
    sources = stack_sources(exiting) + wait_sources(job.waiting)[:1]
    return Verdict(Kind.TEARDOWN_HANG, Confidence.MEDIUM, "The job is stuck while exiting.", [], sources)


def all_work(job: Job) -> Verdict | None:
    working = processes(job.in_state(State.WORKING))
    if not _all_were_heard(job) or job.waiting or not working:
        return None
    summary = "No rank waits for another or for its GPU. Each is in host code of its own, and none is moving."
    return Verdict(Kind.HOST_STALL, Confidence.HIGH, summary, [], stack_sources(working, most=1))


def communication_failed(job: Job) -> Verdict | None:
    errors = [event.source for event in job.evidence.saw(*STOPPED_WAITING)]
    if not (_all_were_heard(job) and job.all_wait and errors):
        return None
    failed = [process for process in job.evidence.processes if process.saw(*STOPPED_WAITING)]
    summary = (
        f"Communication failed on {names(failed)}: {errors[0].text[:300].rstrip('.')}. "
        if failed
        else "Communication failed. "
    ) + "No rank is seen to have died, lagged or differed first."
    return Verdict(Kind.NETWORK_OR_NCCL, Confidence.MEDIUM, summary, [], errors[:2])


def all_wait(job: Job) -> Verdict | None:
    has_gpus = job.evidence.settings.get("backend") != "gloo"
    if not (_all_were_heard(job) and job.all_wait and has_gpus) or job.that_saw(Sign.ENDED_BY_LAUNCHER):
        return None
    summary = (
        "Every rank waits for its GPU or in a collective, and their collectives agree. A stuck kernel, NCCL and the "
        f"fabric all look like this. {why_the_marks_cannot_tell(job)}"
    ).strip()
    is_unclear = any(process.condition is Condition.UNCLEAR for process in job.waiting)
    confidence = Confidence.MEDIUM if is_unclear else Confidence.HIGH
    return Verdict(Kind.DEVICE_STALL_CAUSE_UNKNOWN, confidence, summary, [], wait_sources(job.waiting))


def all_wait_across_nodes(job: Job) -> Verdict | None:
    """On gloo, where no GPU can be the reason."""
    if job.evidence.settings.get("backend") != "gloo":
        return None
    hosts = {process.host for process in job.waiting}
    is_training = all(process.phase is Phase.STEP for process in job.waiting)
    if not (_all_were_heard(job) and job.all_wait and is_training and len(hosts) > 1):
        return None
    summary = f"Every rank waits, and their collectives agree. Suspect the network between their {len(hosts):,} nodes."
    return Verdict(Kind.NETWORK_OR_NCCL, Confidence.LOW, summary, [], wait_sources(job.waiting))


def some_are_silent(job: Job) -> Verdict | None:
    """Silence proves nothing: a node that cannot reach the report folder looks the same as one that is down."""
    silent = set(range(job.evidence.world_size or 0)).difference(job.ranks)
    if not (silent and job.waiting and job.all_wait):
        return None
    summary = f"No answer came from {name_ranks(silent)}, and every other rank waits. See whether their node is down."
    return Verdict(Kind.INSUFFICIENT_EVIDENCE, Confidence.LOW, summary, [], wait_sources(job.waiting)[:3])


def insufficient(job: Job) -> Verdict:
    summary = "No rank is seen to wait for the GPU or for another rank."
    if job.waiting:
        summary = common.unexplained_wait(job.waiting, job.evidence.world_size)
    sources = wait_sources(job.waiting) or [event.source for event in job.evidence.saw(Sign.ENDED_BY_LAUNCHER)]
    return Verdict(Kind.INSUFFICIENT_EVIDENCE, Confidence.LOW, summary, [], sources[:3])


def _all_were_heard(job: Job) -> bool:
    return len(job.ranks) >= (job.evidence.world_size or 0)
