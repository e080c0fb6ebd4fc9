"""Puts what the nodes know into the evidence, and finds which node each address in an NCCL error belongs to."""

from collections import defaultdict
from typing import Any

from unstall.diagnose.machine import GpuFaults, LinkEnd, LinkError, Machine, NcclWarning, Port
from unstall.nccl.last_warning import completion_error
from unstall.watch.machine.addresses import identifying, parse_address
from unstall.watch.monitor.snapshot import Snapshot


def machines_from(snapshots: list[Snapshot]) -> list[Machine]:
    machines = {host: Machine(host) for host in dict.fromkeys(snapshot.host for snapshot in snapshots)}
    gpus: dict[tuple[str, str], dict[str, Any]] = {}
    for snapshot in snapshots:
        machine, readings = machines[snapshot.host], snapshot.machine or {}
        if "InfiniBand" in readings:
            machine.active_ports = readings["InfiniBand"]["active"]
            machine.ports = [Port(**port) for port in readings["InfiniBand"]["changed"]]
        machine.stuck_sources += readings.get("stuck", [])
        gpus |= {(snapshot.host, bus_id): faults for bus_id, faults in readings.get("NVML", {}).items()}
    book = _AddressBook(snapshots)
    for snapshot in snapshots:
        machine, faults = machines[snapshot.host], gpus.get((snapshot.host, snapshot.gpu_bus_id))
        if faults:
            machine.gpus.append(GpuFaults(snapshot.rank, snapshot.gpu_bus_id, **faults))
        if snapshot.nccl_warning:
            machine.warnings.append(_warning(snapshot, snapshot.nccl_warning, book))
    return [machine for machine in machines.values() if machine != Machine(machine.host)]


def _warning(snapshot: Snapshot, seen: dict[str, Any], book: "_AddressBook") -> NcclWarning:
    warning = NcclWarning(snapshot.rank, seen["text"], max(0, snapshot.batches_done - seen["batches"]))
    error = completion_error(warning.text)
    if error:
        host = snapshot.host
        near = LinkEnd(host, book.port(host, error.local_gid) or error.adapter)
        peer = book.host(error.peer, host) or book.host(error.remote_gid, host)
        far = LinkEnd(peer, book.port(peer, error.remote_gid), error.peer)
        warning.link = LinkError(error.status, near, far, seen["calls"])
    return warning


class _AddressBook:
    def __init__(self, snapshots: list[Snapshot]) -> None:
        self._hosts: dict[str, set[str]] = defaultdict(set)
        self._ports: dict[str, dict[str, str]] = {}
        if not any(completion_error(snapshot.nccl_warning["text"]) for snapshot in snapshots if snapshot.nccl_warning):
            return  # a large job's book takes megabytes
        for snapshot in snapshots:
            host, readings = snapshot.host, snapshot.machine or {}
            gids = readings.get("InfiniBand", {}).get("gids", {})
            self._ports.setdefault(host, {}).update(gids)
            for name in (host, host.partition(".")[0], *readings.get("addresses", ()), *gids):
                self._hosts[name].add(host)

    def host(self, address: str, seen_from: str) -> str:
        """Empty unless exactly one node has the address. Every node may have the same one on a container bridge."""
        parsed = parse_address(address)
        if parsed is not None and parsed.is_loopback:
            return seen_from
        hosts = self._hosts.get(identifying(address) or address, set())
        return next(iter(hosts)) if len(hosts) == 1 else ""

    def port(self, host: str, gid: str) -> str:
        return self._ports.get(host, {}).get(identifying(gid), "")
