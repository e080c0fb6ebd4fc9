"""What every rule needs to know about the evidence: who waits, and whom they wait for."""

from functools import cached_property

from unstall.diagnose.evidence import Event, Evidence, Phase, Process, Sign, Source
from unstall.diagnose.rules.groups import groups_of
from unstall.diagnose.rules.quotes import wait_sources
from unstall.diagnose.rules.wait_graph import WaitGraph
from unstall.frames.activity import Activity, Doing

_GAVE_UP = (Sign.TIMED_OUT, Sign.ABORTED)
UPSETS = (*_GAVE_UP, Sign.PEER_LOST, Sign.SIZES_DIFFER, Sign.FABRIC_ERROR, Sign.TRANSFER_ERROR)
"""The signs that communication went wrong."""
_SIGABRT = -6
_SHORTEST_HANG = 600
_WIDEST_TIME_ZONE = 14 * 3600


def _number(setting: str) -> int:
    return int(setting[:7]) if setting.isdecimal() else 0


class Case:
    """Saved evidence, with what can be inferred from it about waits."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.processes = evidence.processes
        self.by_rank = {process.rank: process for process in self.processes if process.rank is not None}
        self.groups = groups_of(evidence)
        self._activities = {id(process): process.activity() for process in self.processes}
        self.dumped = [(process, found) for process in self.processes if (found := self.activity(process))]
        self._waiting = {id(process) for process in self.processes if self._shows_a_wait(process)}
        self.waiting = [process for process in self.processes if self.waits(process)]
        self.timeouts = list(evidence.saw(*_GAVE_UP))
        self.stalled = bool(self.waiting or self.timeouts)
        self.finished = next((event for event in evidence.saw(Sign.FINISHED) if not event.outlived), None)
        self.cancelled = next(evidence.saw(Sign.CANCELLED), None)
        self.last_step = max(evidence.saw(Sign.PROGRESSED), key=lambda event: event.number, default=None)
        self.reaches_back = bool(self.last_step) or "shows_the_launch" in evidence.settings  # to before any trouble
        at_start = evidence.saw(Sign.AT_START, Sign.BAR_AT_ZERO)
        self.last_life = self.last_step or max(at_start, key=lambda event: event.number, default=None)
        self._ends = [event.source for event in evidence.events if event.sign is Sign.ENDED_BY_LAUNCHER]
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
        activity = self.activity(process)
        if activity and activity.waits:
            return True
        # A host can run ahead of its stuck GPU into any code, so an unfinished collective outweighs the stack.
        return bool(process.pending() or process.saw(*_GAVE_UP, Sign.PEER_LOST))

    def before_any_timeout(self, event: Event) -> bool:
        first = self._first_timeouts.get(event.source.file)
        return first is None or not first.precedes(event.source)

    def after_the_end(self, event: Event) -> bool:
        """Whether the job was already being ended from outside, or by its launcher."""
        return any(end.precedes(event.source) for end in self._ends)

    def finished_after(self, event: Event) -> bool:
        return self.finished is not None and event.source.precedes(self.finished.source)

    @cached_property
    def dumped_by_a_tool(self) -> list[Process]:
        """Those whose stack somebody took, as one does of a job that hangs. The other stacks are tracebacks."""
        ended = (Sign.ENDED_BY_LAUNCHER, Sign.TIMED_OUT, Sign.PEER_LOST)
        return [process for process, _ in self.dumped if not process.saw(*ended)]

    @cached_property
    def silence(self) -> int | None:
        """Seconds from the job's last sign of life to its cancellation, if the input has both times."""
        if not (self.cancelled and self.cancelled.number and self.last_life and self.last_life.number):
            return None
        seconds = self.cancelled.number - self.last_life.number
        # The scheduler and a container may be in different time zones, so whole hours prove nothing.
        hours, rest = divmod(seconds + 60, 3600)
        if rest - 60 <= min(self._longest_pause + 60, 1200) and abs(seconds) <= _WIDEST_TIME_ZONE:
            return None if hours else max(seconds, 0)
        return seconds if seconds > 0 else None

    @property
    def had_gone_silent(self) -> bool:
        return (self.silence or 0) > max(_SHORTEST_HANG, 3 * self._longest_pause)

    @property
    def _longest_pause(self) -> int:
        return _number(self.evidence.settings.get("longest_pause", ""))

    def signatures(self, name: str) -> list[Event]:
        return [event for event in self._signatures if event.detail == name]

    @cached_property
    def _signatures(self) -> list[Event]:
        return list(self.evidence.saw(Sign.SIGNATURE))

    def wait_sources(self) -> list[Source]:
        """One line that shows a wait, for each different way of waiting."""
        return wait_sources(self.waiting) or [event.source for event in self.timeouts[:1]]

    @cached_property
    def graph(self) -> WaitGraph:
        return WaitGraph.of(self.processes, self.groups)

    @cached_property
    def proven_absent(self) -> list[tuple[Process, Source]]:
        """The roots of the waits: ranks that are behind, and wait for nobody themselves."""
        found = {rank: absences[0].position.source for rank, absences in self.graph.awaited.items()}
        found |= {rank: seen[0].source for rank, p in self.by_rank.items() if (seen := p.saw(Sign.ABSENT))}
        return [(self.by_rank[rank], source) for rank, source in found.items() if not self.waits(self.by_rank[rank])]

    @cached_property
    def silent(self) -> list[Process]:
        """Ranks that report no timeout, in a log that is whole enough for that to mean something."""
        evidence = self.evidence
        reported = {rank for rank, process in self.by_rank.items() if self._timed_out(process)}
        # In a log that reaches back, torchrun's report names every process that it started.
        launched = evidence.settings.get("launched", "") if self.reaches_back else ""
        size = evidence.world_size or max(max(self.by_rank, default=0) + 1, _number(launched))
        ended = any(evidence.saw(Sign.EXITED, Sign.ENDED_BY_LAUNCHER))
        if not reported or not self.timeouts or size - len(reported) > max(1, size // 4):
            return []
        if any(evidence.saw(Sign.LINES_MISSING, Sign.FABRIC_ERROR)) or not (ended or any(evidence.saw(Sign.ABORTED))):
            return []
        if any(process.rank is None and process.pending() for process in self.processes):
            return []
        if self.signatures("watchdog_blocked") and not any(evidence.saw(Sign.TIMED_OUT)):
            return []  # a rank whose watchdog is stuck need not be waiting for anybody
        quiet = [self.by_rank.get(rank) or Process(rank) for rank in range(size) if rank not in reported]
        if evidence.world_size is None:
            # Without the start of the log, only torchrun can show that it had just one rank left to end.
            left = [process for process in self.processes if process.saw(Sign.ENDED_BY_LAUNCHER) and not process.stacks]
            is_whole = len(quiet) == len(left) == 1 and not self.waits(left[0])
            is_whole = is_whole or (len(quiet) == 1 and launched == str(size))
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
            (activity := self.activity(process)) and activity.doing is Doing.IN_COLLECTIVE for process in self.waiting
        )
        no_device = self.evidence.settings.get("backend") == "gloo"
        others = [(process, activity) for process, activity in self.dumped if not self.waits(process)]
        if self.finished:
            others = [(process, activity) for process, activity in others if activity.phase is not Phase.TEARDOWN]
        busy = [
            process
            for process, activity in others
            if activity.doing is Doing.BUSY_ON_HOST
            or activity.phase is Phase.TEARDOWN
            or no_device
            or (peers_block and any(stack.state in ("idle", "active+gil") for stack in process.stacks))
        ]
        # If most ranks are elsewhere, it may be the waiting ones that are in the wrong place.
        return busy if len(busy) <= len(self.waiting) else []
