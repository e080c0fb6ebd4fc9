"""What every rule needs to know about the evidence: who waits, and whom they wait for."""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from unstall.diagnose.evidence import Condition, Event, Evidence, Phase, Process, Sign, Source
from unstall.diagnose.rules.activity import Activity, State, activity_of, past_the_standard_library
from unstall.diagnose.rules.groups import groups_of

Item = TypeVar("Item")
_GAVE_UP = (Sign.TIMED_OUT, Sign.ABORTED)
_SIGABRT = -6


class Case:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.processes = evidence.processes
        self.by_rank = {process.rank: process for process in self.processes if process.rank is not None}
        self.is_recorded = any(process.condition for process in self.processes)  # by the watchdog
        self.groups = groups_of(evidence)
        self._activities = {id(process): activity_of(process) for process in self.processes}
        self.dumped = [(process, found) for process in self.processes if (found := self.activity(process))]
        self._waiting = {id(process) for process in self.processes if self._shows_a_wait(process)}
        self.waiting = [process for process in self.processes if self.waits(process)]
        self.timeouts = list(evidence.saw(*_GAVE_UP))
        self.stalled = bool(self.waiting or self.timeouts)
        self.finished = next((event for event in evidence.saw(Sign.FINISHED) if not event.outlived), None)
        self._first_timeouts: dict[str, Source] = {}
        for event in sorted(self.timeouts, key=lambda event: event.source.line):
            if not event.outlived or "WorkNCCL" in event.source.text:
                self._first_timeouts.setdefault(event.source.file, event.source)

    def activity(self, process: Process) -> Activity | None:
        return self._activities.get(id(process))

    def phase(self, process: Process) -> Phase | None:
        activity = self.activity(process)
        return (activity.phase if activity else None) or process.phase

    def waits(self, process: Process) -> bool:
        return id(process) in self._waiting

    def _shows_a_wait(self, process: Process) -> bool:
        if process.condition:
            return process.condition in (Condition.WAITING, Condition.UNCLEAR)
        activity = self.activity(process)
        if activity and activity.waits:
            return True
        # A host can run ahead of its stuck GPU into any code, so an unfinished collective outweighs the stack.
        return bool(process.pending() or process.saw(*_GAVE_UP, Sign.PEER_LOST))

    def before_any_timeout(self, event: Event) -> bool:
        first = self._first_timeouts.get(event.source.file)
        return first is None or not first.precedes(event.source)

    def signatures(self, name: str) -> list[Event]:
        return [event for event in self._signatures if event.detail == name]

    @cached_property
    def _signatures(self) -> list[Event]:
        return list(self.evidence.saw(Sign.SIGNATURE))

    def wait_sources(self) -> list[Source]:
        """One line that shows a wait, for each different way of waiting."""
        found: dict[Hashable, Source] = {}
        for process in self.waiting:
            if pending := process.pending():
                found.setdefault(pending[0].operation, pending[0].source)
            elif events := process.saw(*_GAVE_UP, Sign.PEER_LOST):
                found.setdefault(events[0].sign, events[0].source)
            elif process.stacks:
                found.setdefault(process.stacks[0].frames, stack_source(process))
        return list(found.values())[:3] or [event.source for event in self.timeouts[:1]]

    @cached_property
    def behind(self) -> dict[int, tuple[Source, list[Process]]]:
        """Ranks whose own records show that they have not issued a collective, with the ranks that wait in it."""
        issued = {(p.rank, at.group): at for p in self.by_rank.values() for at in p.positions}
        holders: dict[str, list[int]] = {}
        for rank, name in issued:
            holders.setdefault(name, []).append(rank or 0)
        found: dict[int, tuple[Source, list[Process]]] = {}
        for group in self.groups:
            waits = [(p, c) for p, c in group.waits() if c.sequence is not None]
            if not waits or group.name.startswith("?"):
                continue
            awaited = min(collective.sequence or 0 for _, collective in waits)
            waiters = [process for process, collective in waits if collective.sequence == awaited]
            for rank in holders.get(group.name, ()):
                if (at := issued[rank, group.name]).issued < awaited:
                    found.setdefault(rank, (at.source, []))[1].extend(waiters)
        return found

    @cached_property
    def deserters(self) -> list[Process]:
        """Ranks that the watchdog saw exit or leave the trainer, short of a collective that others wait in."""
        gone = (p for p in self.processes if p.condition is Condition.GONE or (p.condition and p.saw(Sign.ABSENT)))
        return [process for process in gone if process.rank in self.behind and not self.waits(process)]

    @cached_property
    def waiting_in_a_circle(self) -> list[int]:
        try:
            TopologicalSorter({rank: [p.rank for p in waiters] for rank, (_, waiters) in self.behind.items()}).prepare()
        except CycleError as cycle:
            return list(dict.fromkeys(cycle.args[1]))
        return []

    @cached_property
    def proven_absent(self) -> list[tuple[Process, Source]]:
        """The roots of the waits: ranks that are behind, and wait for nobody themselves."""
        found = {rank: source for rank, (source, _) in self.behind.items()}
        found |= {rank: seen[0].source for rank, p in self.by_rank.items() if (seen := p.saw(Sign.ABSENT))}
        return [(self.by_rank[rank], source) for rank, source in found.items() if not self.waits(self.by_rank[rank])]

    @cached_property
    def silent(self) -> list[Process]:
        """Ranks that report no timeout, in a log that is whole enough for that to mean something."""
        evidence = self.evidence
        reported = {rank for rank, process in self.by_rank.items() if self._timed_out(process)}
        size = evidence.world_size or max(self.by_rank, default=0) + 1
        ended = any(evidence.saw(Sign.EXITED, Sign.ENDED_BY_LAUNCHER))
        if not reported or not self.timeouts or size - len(reported) > max(1, size // 4):
            return []
        if any(evidence.saw(Sign.LINES_MISSING, Sign.FABRIC_ERROR)) or not (ended or any(evidence.saw(Sign.ABORTED))):
            return []
        if any(process.rank is None and process.pending() for process in self.processes):
            return []
        quiet = [self.by_rank.get(rank) or Process(rank) for rank in range(size) if rank not in reported]
        if evidence.world_size is None:
            # Without the start of the log, only torchrun can show that it had just one rank left to end.
            left = [process for process in self.processes if process.saw(Sign.ENDED_BY_LAUNCHER) and not process.stacks]
            is_whole = len(quiet) == len(left) == 1 and not self.waits(left[0])
        else:
            # A rank that never speaks may be in a log that we were not given.
            spoke = all(process.events or process.positions or process.stacks for process in quiet)
            others_started = any(process.saw(Sign.STARTED) for process in self.processes)
            is_whole = (spoke and (ended or len(quiet) == 1)) or (ended and len(quiet) == 1 and not others_started)
        if not is_whole:
            return []
        return [process for process in quiet if not self._has_entered(process)]

    def _timed_out(self, process: Process) -> bool:
        aborted = any(event.number == _SIGABRT for event in process.saw(Sign.EXITED))
        return self.waits(process) or aborted or bool(process.saw(Sign.TRANSFER_ERROR))

    def _has_entered(self, process: Process) -> bool:
        return any(
            at.issued >= (collective.sequence or 0)
            for at in process.positions
            for group in self.groups
            if group.name == at.group
            for _, collective in group.waits()[:1]
        )

    def busy_on_host(self) -> list[Process]:
        """Ranks whose stacks show that they are not waiting, while others are."""
        # CUDA spins while it waits, so py-spy calls such a thread active. Under gloo there is no GPU to wait for.
        peers_block = bool(self.waiting) and all(
            (activity := self.activity(process)) and activity.state is State.IN_COLLECTIVE for process in self.waiting
        )
        no_device = self.evidence.settings.get("backend") == "gloo"
        others = [(process, activity) for process, activity in self.dumped if not self.waits(process)]
        if self.finished:
            others = [(process, activity) for process, activity in others if activity.phase is not Phase.TEARDOWN]
        busy = [
            process
            for process, activity in others
            if activity.state is State.BUSY_ON_HOST
            or activity.phase is Phase.TEARDOWN
            or no_device
            or (peers_block and any(stack.state in ("idle", "active+gil") for stack in process.stacks))
        ]
        # If most ranks are elsewhere, it may be the waiting ones that are in the wrong place.
        return busy if len(busy) <= len(self.waiting) else []


def stack_source(process: Process) -> Source:
    stack = process.stacks[0]
    frame = next(iter(past_the_standard_library(stack.frames) or stack.frames), None)
    place = f"{frame.function} ({frame.file}{f':{frame.line}' if frame.line else ''})" if frame else "no frames"
    return stack.source._replace(text=f"{process.name} is in {place}" if process.rank is not None else place)


def camps(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Items that agree on the key, the largest camp first."""
    found: dict[Hashable, list[Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return sorted(found.values(), key=len, reverse=True)


def minority(split: list[list[Item]]) -> list[Item]:
    """Empty unless one camp has more than half: a tie does not say who is wrong."""
    rest = [item for camp in split[1:] for item in camp]
    return rest if split and len(split[0]) > len(rest) else []
