"""The node's InfiniBand and RoCE ports, as the kernel's Documentation/ABI/stable/sysfs-class-infiniband has them."""

from pathlib import Path
from typing import Any, NamedTuple

from unstall.watch.machine.addresses import identifying

SYSFS = Path("/sys/class/infiniband")
_ACTIVE = ("ACTIVE", "ACTIVE_DEFER")
# InfiniBand's own error counters, with the value at which each stops counting.
_COUNTERS = {
    "link_downed": 0xFF,
    "link_error_recovery": 0xFF,
    "symbol_error": 0xFFFF,
    "port_rcv_errors": 0xFFFF,
    "port_rcv_remote_physical_errors": 0xFFFF,
    "port_rcv_constraint_errors": 0xFF,
    "port_xmit_discards": 0xFFFF,
    "port_xmit_constraint_errors": 0xFF,
    "local_link_integrity_errors": 0xF,
    "excessive_buffer_overrun_errors": 0xF,
}
# A driver's own: mlx5's, then EFA's. Each read may be a command to the firmware, so the rest are left alone.
_HW_COUNTERS = (
    *("local_ack_timeout_err", "req_transport_retries_exceeded", "rnr_nak_retry_err", "packet_seq_err"),
    *("req_cqe_error", "resp_cqe_error", "rx_icrc_encapsulated"),
    *("rx_drops", "retrans_timeout_events", "unresponsive_remote_events"),
)


class _Reading(NamedTuple):
    state: str
    counters: dict[str, int]


class Ports:
    """The first `look` sets the baseline, and later ones say what has changed since."""

    def __init__(self, root: Path = SYSFS) -> None:
        self._root = root
        self._latest: dict[str, _Reading] | None = None
        self._were_active: set[str] = set()
        self._rises: dict[str, dict[str, int]] = {}
        self._gids: dict[str, str] = {}

    def look(self) -> dict[str, Any]:
        folders = {f"{path.parents[1].name}:{path.name}": path for path in sorted(self._root.glob("*/ports/*"))}
        now = {name: _read_port(folder) for name, folder in folders.items()}
        active = {name for name, reading in now.items() if reading.state in _ACTIVE}
        if self._latest is None:  # a port that goes down loses its GIDs
            self._gids = {gid: name for name in sorted(active) for gid in _roce_gids(folders[name])}
            self._latest = {}
        self._were_active |= active
        for name, reading in now.items():
            self._note_rises(name, reading, self._latest)
        # A port that has never been active has no cable, and is not this job's.
        ports = (self._describe(name, now.get(name)) for name in sorted(self._were_active))
        changed = [port for port in ports if port["is_down"] or port["rises"] or port["saturated"]]
        return {"active": len(active), "changed": changed, "gids": self._gids}

    def _note_rises(self, name: str, reading: _Reading, latest: dict[str, _Reading]) -> None:
        before = latest[name].counters if name in latest else {}
        rises = self._rises.setdefault(name, {})
        for counter, value in reading.counters.items():
            earlier = before.get(counter, value)
            rise = value - earlier if value >= earlier else value  # it was reset, and has counted that many since
            if rise:
                rises[counter] = rises.get(counter, 0) + rise
        latest[name] = _Reading(reading.state, before | reading.counters)

    def _describe(self, name: str, reading: _Reading | None) -> dict[str, Any]:
        state, counters = reading or ("gone", {})
        return {
            "name": name,
            "state": state or "unreadable",
            "is_down": bool(state) and state not in _ACTIVE,
            "rises": dict(self._rises[name]),
            "saturated": [counter for counter, value in counters.items() if value == _COUNTERS.get(counter)],
        }


def _read_port(folder: Path) -> _Reading:
    state, physical = (_text(folder / name).rpartition(": ")[2] for name in ("state", "phys_state"))  # "4: ACTIVE"
    if state and physical and state not in _ACTIVE:
        state = f"{state} ({physical})"
    files = [folder / "counters" / name for name in _COUNTERS] + [folder / "hw_counters" / n for n in _HW_COUNTERS]
    texts = {file.name: _text(file) for file in files}
    return _Reading(state, {name: int(text) for name, text in texts.items() if text.isdecimal()})


def _roce_gids(folder: Path) -> set[str]:
    if _text(folder / "link_layer") != "Ethernet":
        return set()
    return {identifying(_text(file)) for file in folder.glob("gids/*")} - {""}


def _text(file: Path) -> str:
    """Empty where a driver lacks the file or refuses the read, as a virtual function's does."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""
