"""Adds to a verdict what the nodes that it concerns know. Only a lost GPU or a broken link changes whom it blames."""

from collections import defaultdict
from collections.abc import Iterator

from unstall.diagnose.evidence import Source
from unstall.diagnose.machine import GpuFaults, Machine, NcclWarning, Port
from unstall.diagnose.rules.live.broken_links import add_broken_links, broken_links, describe_link
from unstall.diagnose.rules.live.device_graph import DeviceWait
from unstall.diagnose.rules.live.job import Job
from unstall.diagnose.verdict import Confidence, Kind, Verdict, names
from unstall.majority import name_ranks

_MAY_LIE_BELOW_THE_RANKS = (
    *(Kind.COLLECTIVE_STALL, Kind.GPU_STALL, Kind.DEVICE_STALL_CAUSE_UNKNOWN),
    *(Kind.NETWORK_OR_NCCL, Kind.INSUFFICIENT_EVIDENCE),
)
# From NVIDIA's catalogue of Xid errors.
_XIDS = {
    13: "a kernel's exception",
    31: "a page fault",
    48: "a double-bit ECC error",
    74: "an NVLink error",
    79: "it fell off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "its firmware timed out",
}
_MOST_OF_A_KIND = 4


def lost_gpu(job: Job) -> Verdict | None:
    """A GPU that is gone cannot be asked where it is, but the driver says which one it is."""
    lost = [gpu for machine in job.evidence.machines for gpu in machine.gpus if gpu.is_lost]
    if not (lost and job.waiting):
        return None
    suspects = [job.ranks[gpu.rank].process for gpu in lost]
    summary = f"The driver has lost the {'GPUs' if len(lost) > 1 else 'GPU'} of {names(suspects)}."
    return Verdict(Kind.GPU_STALL, Confidence.HIGH, summary, suspects)


def add_what_the_machines_know(verdict: Verdict, job: Job) -> None:
    concerned = [job.ranks[rank].process for rank in verdict.stalled_ranks] or verdict.suspects
    hosts = {process.host for process in concerned or job.evidence.processes}
    machines = [machine for machine in job.evidence.machines if machine.host in hosts]
    if verdict.kind is Kind.RANK_CRASHED_FIRST:
        verdict.shown_by += _at_most(_gpu_lines(machines), "GPUs")
    if verdict.kind not in _MAY_LIE_BELOW_THE_RANKS:
        return
    links = broken_links(_stuck_collectives(verdict, job), job)
    if links:
        add_broken_links(verdict, links, job)
    proofs = {link.warning.rank for link in links}
    ends = {end.host for link in links for end in (link.error.near, link.error.far)}
    machines.sort(key=lambda machine: machine.host not in ends)
    verdict.shown_by += [
        *_at_most([Source(f"rank {link.warning.rank}", 0, f"NCCL: {link.warning.text}") for link in links], "errors"),
        *_at_most(_gpu_lines(machines), "GPUs"),
        *_at_most(_port_lines(machines), "ports"),
        *_at_most(list(_stuck_lines(machines)), "nodes"),
        *_at_most(_warning_lines([w for m in machines for w in m.warnings if w.rank not in proofs]), "warnings"),
    ]


def _stuck_collectives(verdict: Verdict, job: Job) -> list[DeviceWait]:
    """A node that has lost its power or its network gives its peers a completion error, and cannot itself be asked."""
    if verdict.kind is Kind.COLLECTIVE_STALL:
        return job.devices.stalled_collectives()
    return [] if verdict.suspects else job.devices.partly_known_collectives()


def _at_most(lines: list[Source], what: str) -> list[Source]:
    more = len(lines) - _MOST_OF_A_KIND
    return lines if more <= 1 else [*lines[:_MOST_OF_A_KIND], Source("report.json", 0, f"has {more:,} more {what}")]


def _gpu_lines(machines: list[Machine]) -> list[Source]:
    gpus = [(machine.host, gpu) for machine in machines for gpu in machine.gpus]
    gpus.sort(key=lambda pair: (not pair[1].is_lost, not pair[1].xids, "uncorrected" not in pair[1].ecc_errors))
    return [Source(host, 0, _gpu_text(gpu)) for host, gpu in gpus]


def _gpu_text(gpu: GpuFaults) -> str:
    faults = ["it is gone"] if gpu.is_lost else []
    faults += (f"Xid {xid} ({_XIDS[xid]})" if xid in _XIDS else f"Xid {xid}" for xid in gpu.xids)
    faults += (f"{kind} ECC errors +{count:,}" for kind, count in gpu.ecc_errors.items())
    return f"the GPU of rank {gpu.rank}, {gpu.bus_id}, during the job: {', '.join(faults)}"


def _port_lines(machines: list[Machine]) -> list[Source]:
    ports = [(machine.host, port) for machine in machines for port in machine.ports]
    ports.sort(key=lambda pair: (not pair[1].is_down, "link_downed" not in pair[1].rises, not pair[1].rises))
    lines = [Source(host, 0, _port_text(port)) for host, port in ports]
    read = [machine for machine in machines if machine.active_ports and "InfiniBand" not in machine.stuck_sources]
    if lines or not read:
        return lines
    where = read[0].host if len(read) == 1 else f"{len(read):,} nodes"
    return [Source(where, 0, "no InfiniBand port has gone down, and no error counter is seen to have risen")]


def _port_text(port: Port) -> str:
    parts = [f"port {port.name} {'was active, and is now' if port.is_down else 'is'} {port.state}"]
    if port.rises:
        parts.append("during the job " + ", ".join(f"{name} +{rise:,}" for name, rise in port.rises.items()))
    if port.saturated:
        parts.append(f"too full to count on: {', '.join(port.saturated)}")
    return "; ".join(parts)


def _stuck_lines(machines: list[Machine]) -> Iterator[Source]:
    for machine in machines:
        for name in machine.stuck_sources:
            yield Source(machine.host, 0, f"a read of {name} has not returned, so its driver may be stuck")


def _warning_lines(warnings: list[NcclWarning]) -> list[Source]:
    """For warnings that prove nothing. Ranks often share a harmless one."""
    ranks: dict[str, list[int]] = defaultdict(list)
    for warning in sorted(warnings, key=lambda warning: (warning.batches_since > 0, warning.link is None)):
        age = "is old, and training went on after it" if warning.batches_since else "may be unrelated"
        what = f"a transfer failed {describe_link(warning.rank, warning.link, [])}" if warning.link else warning.text
        ranks[f"NCCL's last warning {age}: {what}"].append(warning.rank)
    return [Source(name_ranks(alike), 0, text) for text, alike in ranks.items()]
