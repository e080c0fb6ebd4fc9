"""Rows for a job whose hosts all wait for their GPUs. The device marks show which GPU or collective stopped first."""

from unstall.diagnose.evidence import Collective, Process
from unstall.diagnose.rules.live.device_graph import DeviceWait
from unstall.diagnose.rules.live.job import Job
from unstall.diagnose.rules.mismatches import describe
from unstall.diagnose.verdict import Confidence, Kind, Verdict, names
from unstall.frames.frame import frame_text, is_users
from unstall.frames.owner import Owner, is_below_frameworks, owner_of_file
from unstall.majority import name_ranks

_MOST_HOSTS = 6


def collective_stall(job: Job) -> Verdict | None:
    """Every member's GPU is in one collective, so the fault lies in NCCL, on a link, or in one GPU's transfers."""
    stalled = job.devices.stalled_collectives()
    if not stalled:
        return None
    first = stalled[0]
    summary = (
        f"The GPUs of {name_ranks(first.members)} all entered {describe(first.collective)} in group "
        f"{first.collective.group.partition('@')[0]}, and it does not finish{_on_some_only(first)}. "
        f"{_extent(first, job)}"
    )
    stalled_ranks = sorted({rank for wait in stalled for rank in wait.members})
    alike = {frozenset(wait.members) for wait in stalled} - {frozenset(first.members)}
    if alike:
        summary += f" So do those of {len(alike):,} more groups, with {name_ranks(set().union(*alike))}."
    queued = {process.rank or 0 for process in job.waiting}.difference(stalled_ranks)
    if queued:
        summary += f" Only queued behind it: {name_ranks(queued)}."
    sources = [
        entered.collective.source
        for process in first.blocked[:2]
        for entered in (process.device.entered if process.device else ())
        if entered.blocks and entered.collective.group == first.collective.group
    ]
    return Verdict(Kind.COLLECTIVE_STALL, Confidence.HIGH, summary, [], sources, stalled_ranks=stalled_ranks)


def _on_some_only(wait: DeviceWait) -> str:
    return "" if len(wait.blocked) == len(wait.members) else f" on {names(wait.blocked)}"


def _extent(wait: DeviceWait, job: Job) -> str:
    hosts = sorted({job.ranks[rank].process.host for rank in wait.members})
    if len(hosts) == 1:
        return f"It stays within one node, {hosts[0]}."
    more = f" and {len(hosts) - _MOST_HOSTS:,} more" if len(hosts) > _MOST_HOSTS else ""
    return f"It crosses nodes: {', '.join(hosts[:_MOST_HOSTS])}{more}."


def gpu_stall(job: Job) -> Verdict | None:
    """Exactly one GPU has stopped outside every collective, and others wait for it.

    Two such GPUs may be waiting for each other in a kernel that communicates by itself, so neither is blamed. A
    GPU on the same node that cannot be asked may be the second, and the faulty one.
    """
    stuck = job.devices.stuck_in_kernels()
    device = stuck[0].device if len(stuck) == 1 else None
    waits = job.devices.waiting_for(stuck[0]) if device else []
    if device is None or not device.sees_all or not waits or _has_an_unasked_neighbour(stuck[0], job):
        return None
    # The peers before it in a broadcast's ring go on, and wait in a later collective.
    missed_first = job.devices.waits.get((device.next.group, device.next.sequence)) if device.next else None
    process, wait = stuck[0], missed_first if missed_first and missed_first in waits else waits[0]
    summary = (
        f"{device.gpu} on {process.host}, of {process.name}, never reached {describe(wait.collective)}, and waits in "
        f"no other collective. Waiting for it there: {names(wait.blocked)}."
    )
    sources = [collective.source for collective in (device.last_reached, device.next, wait.collective) if collective]
    all_were_asked = len(job.devices.marked) >= (job.evidence.world_size or 0)
    confidence = Confidence.HIGH if all_were_asked else Confidence.MEDIUM
    return Verdict(Kind.GPU_STALL, confidence, summary, [process], sources, place=_between(process))


def _has_an_unasked_neighbour(process: Process, job: Job) -> bool:
    return any(other.host == process.host and not other.device for other in job.evidence.processes)


def _between(process: Process) -> str:
    """Return the lines between which the stuck kernel was launched: two collectives', or one and the host's."""
    device, frames = process.device, process.stacks[0].frames if process.stacks else ()
    start = _line_of(device.last_reached) if device and device.last_reached else "the start"
    if device and device.next:
        return f"between {start} and {_line_of(device.next)}"
    callers = [frame for frame in frames if not is_below_frameworks(frame.file.partition("/")[0])]
    host = next(iter(callers or frames), None)
    return f"between {start} and {frame_text(host)}" if host else f"after {start}"


def _line_of(collective: Collective) -> str:
    site = collective.call_site
    frame = next(filter(is_users, site), site[-1] if site else None)
    if frame and owner_of_file(frame.file) is Owner.OURS:
        return f"unstall's own collective ({frame.file}:{frame.line})"
    return frame_text(frame) if frame else describe(collective)


def why_the_marks_cannot_tell(job: Job) -> str:
    """A sentence for a stall on the GPUs that neither row above explains. Empty if there are no marks."""
    marked, stuck = job.devices.marked, job.devices.stuck_in_kernels()
    if not marked:
        return ""
    unasked = [process for process in job.evidence.processes if not process.device]
    if unasked:
        return f"The GPUs of {names(unasked)} could not be asked where they are."
    if any(process.device and not process.device.sees_all for process in stuck):
        return f"The GPUs of {names(stuck)} are in a kernel, or in a collective that C++ or a CUDA graph issued."
    if stuck:
        return f"The GPUs of {names(stuck)} are in no collective that we can see, and none is seen to stop first."
    return "Each GPU waits in a collective for another, so their marks show no first one."
