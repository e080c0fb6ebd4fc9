"""Puts the ranks' device marks into the evidence: which collectives each GPU is in, and which it has reached."""

from typing import Any

from unstall.diagnose.evidence import Collective, DevicePosition, Entered, Evidence, Position, Process, Source
from unstall.frames.frame import Frame
from unstall.majority import rank_ranges
from unstall.watch.monitor.snapshot import Snapshot

_STILL_SECONDS = 1.0  # the marks of a rank that is moving show only where it happened to be


def name_the_calls(snapshot: Snapshot) -> None:
    """Add to each mark its call from the rank's history, which a large job trims before it leaves the node."""
    marks = snapshot.device.get("marks")
    for mark in filter(None, (*marks["entered"], marks["last_reached"], marks["next"]) if marks else ()):
        history = snapshot.histories.get(mark["group"])
        call = history.at(mark["sequence"]) if history else None
        if call:
            mark |= {"operation": call.operation, "size": call.size, "site": call.site}


def add_device_positions(ranks: list[tuple[Snapshot, Process]], evidence: Evidence) -> None:
    still = [(s, process) for s, process in ranks if s.device.get("marks") and s.quiet >= _STILL_SECONDS]
    entered_groups = {mark["group"] for snapshot, _ in still for mark in snapshot.device["marks"]["entered"]}
    for snapshot, process in still:
        marks, histories = snapshot.device["marks"], snapshot.histories
        position = DevicePosition(marks["gpu"], bool(snapshot.device.get("busy")), marks["sees_all"])
        for name in entered_groups.intersection(histories):
            if name not in evidence.groups:
                evidence.groups[name] = list(histories[name].members)
            reached = marks["first_not_reached"].get(name, histories[name].issued + 1) - 1
            text = f"its GPU has reached {reached:,} collectives in {group_text(name, histories[name].members)}"
            position.reached.append(Position(name, reached, Source(process.name, 0, text)))
        for mark in marks["entered"]:
            collective = _collective(mark, snapshot, "is in")
            position.entered.append(Entered(collective, mark["blocks"], mark["launch"]))
        if marks["last_reached"]:
            position.last_reached = _collective(marks["last_reached"], snapshot, "last reached")
        if marks["next"]:
            position.next = _collective(marks["next"], snapshot, "has not reached")
        process.device = position
        if snapshot.device_lags and snapshot.device["step"] >= 0:
            process.step = snapshot.device["step"]  # the host has run on into a later one


def group_text(name: str, members: range | list[int]) -> str:
    return f"group {name.partition('@')[0]} (ranks {rank_ranges(members, most=4)})"


def _collective(mark: dict[str, Any], snapshot: Snapshot, verb: str) -> Collective:
    name, sequence, operation = mark["group"], mark["sequence"], mark.get("operation", "")
    history = snapshot.histories.get(name)
    group = group_text(name, history.members) if history else f"group {name}"
    source = Source(
        f"rank {snapshot.rank}", 0, f"its GPU {verb} #{sequence:,} in {group}, {operation or 'not on record'}"
    )
    site = tuple(Frame(*frame) for frame in mark.get("site", ()))
    return Collective(name, sequence, operation, source, mark.get("size", ""), call_site=site)
