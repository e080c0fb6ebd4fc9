"""Whether a completion error proves that a stalled collective will never finish, and whom it singles out."""

from typing import NamedTuple

from unstall.diagnose.evidence import Process
from unstall.diagnose.machine import LinkEnd, LinkError, NcclWarning
from unstall.diagnose.rules.live.device_graph import DeviceWait
from unstall.diagnose.rules.live.job import Job
from unstall.diagnose.verdict import Kind, Verdict
from unstall.majority import name_ranks

# The values of ibv_wc_status that NCCL's users meet.
_STATUSES = {
    2: "an error in its own queue pair",
    4: "its adapter could not reach its own memory",
    5: "flushed after an earlier error",
    10: "the peer refused the access",
    11: "the peer could not do the operation",
    12: "the peer never acknowledged",
    13: "the peer was never ready",
}
_OWN_FAULTS = (2, 4)
_MOST_LINKS = 3


class BrokenLink(NamedTuple):
    warning: NcclWarning
    error: LinkError
    peers: list[int]
    """The collective's other members on the host at the far end."""


def broken_links(waits: list[DeviceWait], job: Job) -> list[BrokenLink]:
    """Return the completion errors that members of these collectives got since their group last finished one."""
    errors = {w.rank: (w, w.link) for machine in job.evidence.machines for w in machine.warnings if w.link}
    found: dict[int, BrokenLink] = {}
    for wait in waits if errors else ():
        hosts = {rank: job.ranks[rank].process.host if rank in job.ranks else "" for rank in wait.members}
        crosses_nodes = len(set(hosts.values())) > 1
        for warning, error in (errors[rank] for rank in wait.members if rank in errors):
            peers = [rank for rank, host in hosts.items() if host and host == error.far.host and rank != warning.rank]
            may_be_its_link = bool(peers) if error.far.host else crosses_nodes
            if may_be_its_link and not _is_outlived(warning, error, wait):
                found.setdefault(warning.rank, BrokenLink(warning, error, peers))
    return list(found.values())


def _is_outlived(warning: NcclWarning, error: LinkError, wait: DeviceWait) -> bool:
    """Whether the GPU has finished a batch, or a collective of this group, that the host began after the error."""
    last_finished = (wait.collective.sequence or 0) - 1
    return warning.batches_since > 0 or last_finished > error.issued.get(wait.collective.group, 0)


def add_broken_links(verdict: Verdict, links: list[BrokenLink], job: Job) -> None:
    verdict.has_broken_link = True
    texts = [describe_link(link.warning.rank, link.error, link.peers) for link in links[:_MOST_LINKS]]
    if len(links) > _MOST_LINKS:
        texts.append(f"and {len(links) - _MOST_LINKS:,} more")
    is_named = verdict.kind is Kind.COLLECTIVE_STALL  # or else a member has not been heard, and may show a fault too
    subject = "It" if is_named else "A collective"
    verdict.summary += f" {subject} cannot finish, because a transfer has failed: {'; '.join(texts)}."
    faults = [fault for link in links for fault in _faulty_ends(link, job)] if is_named else []
    if len({process.rank for process, _ in faults}) == 1:
        process, why = faults[0]
        verdict.suspects = [process]
        verdict.summary += f" That singles out {process.name}, since {why}."
    else:
        verdict.summary += " The fault may be at either end, or between them."


def _faulty_ends(link: BrokenLink, job: Job) -> list[tuple[Process, str]]:
    """A timeout looks the same from a dead port as from its peer. So an end needs a sign of its own.

    A port counts only if the error names it: another that is down may be the storage network's.
    """
    own, error = job.ranks[link.warning.rank].process, link.error
    found = [(own, "the error is local to it")] if error.status in _OWN_FAULTS else []
    for end, ranks in ((error.near, [link.warning.rank]), (error.far, link.peers)):
        if _is_down(end, job):
            found += [(job.ranks[rank].process, f"its port {end.port} has gone down") for rank in ranks]
    return found


def _is_down(end: LinkEnd, job: Job) -> bool:
    ports = (port for machine in job.evidence.machines if machine.host == end.host for port in machine.ports)
    return any(port.is_down and port.name in (end.port, f"{end.port}:1") for port in ports)


def describe_link(rank: int, error: LinkError, peers: list[int]) -> str:
    """Such as: between rank 3 on a (mlx5_3) and rank 11 on b (10.0.0.2), status 12 (the peer never acknowledged)."""
    near, far = error.near, error.far
    near_text = f"rank {rank} on {near.host}" + (f" ({near.port})" if near.port else "")
    if far.host:
        who = f"{'one of ' if len(peers) > 1 else ''}{name_ranks(peers)} on {far.host}" if peers else far.host
        far_text = f"{who} ({', '.join(filter(None, (far.port, far.address)))})"
    else:
        far_text = f"{far.address or 'a peer'}, which matches no one node that answered"
    meaning = f" ({_STATUSES[error.status]})" if error.status in _STATUSES else ""
    return f"between {near_text} and {far_text}, status {error.status}{meaning}"
