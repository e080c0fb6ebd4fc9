"""Verdicts that live records and saved logs reach in different ways, and state alike."""

from unstall.diagnose.evidence import Event, Process, Source
from unstall.diagnose.verdict import Confidence, Kind, Verdict, names
from unstall.nccl import defects as nccl_defects


def fabric_verdict(faults: list[Event], waits: list[Source], sure: bool) -> Verdict:
    summary = "NCCL or the driver reports errors, and no rank is seen to be absent or different."
    sources = [event.source for event in faults[:3]] + waits[:1]
    return Verdict(Kind.NETWORK_OR_NCCL, Confidence.HIGH if sure else Confidence.MEDIUM, summary, [], sources)


def deadlocks_on_blocking_launches(settings: dict[str, str]) -> bool | None:
    """None if the job's NCCL is not known."""
    version = nccl_defects.version_in(settings)
    return None if version is None else nccl_defects.affects(nccl_defects.LAUNCH_BLOCKING, version)


def blocking_launch_verdict(sources: list[Source]) -> Verdict:
    summary = "The job has the signature of NCCL's deadlock under blocking launches."
    return Verdict(Kind.NETWORK_OR_NCCL, Confidence.MEDIUM, summary, [], sources, ["launch_blocking"])


def circle_verdict(circle: list[Process]) -> Verdict | None:
    if not circle:
        return None
    summary = f"Waits form a circle through {names(circle)}: they use their groups in different orders."
    sources = [collective.source for process in circle[:3] for collective in process.pending()[:1]]
    return Verdict(Kind.NETWORK_OR_NCCL, Confidence.HIGH, summary, [], sources, ["opposite_order"])


def unexplained_wait(waiting: list[Process], world_size: int | None) -> str:
    who = (names(waiting) or "some rank") + (f" of {world_size:,}" if world_size else "")
    return f"A wait is shown for {who}, but not its cause. A rank that is absent from this input is not thereby guilty."
