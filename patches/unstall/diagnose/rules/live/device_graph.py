"""Who waits for whom on the GPUs: one that is in a collective waits for each member's GPU that has not reached it.

Hosts run ahead of their GPUs, so in a stall on the GPUs their stacks and counts are alike, and only the marks differ.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from unstall.diagnose.evidence import Collective, Evidence, Process


@dataclass(eq=False)
class DeviceWait:
    """A collective that some GPU has entered, and is not known to have finished."""

    collective: Collective
    members: list[int]
    blocked: list[Process] = field(default_factory=list)
    """The members on which a stream waits for it."""
    absent: list[int] = field(default_factory=list)
    """The members whose GPU has not reached it."""
    is_fully_known: bool = True
    """Whether every member's GPU could be asked."""


@dataclass
class DeviceGraph:
    """The collectives that GPUs are in, with the members that each still waits for."""

    marked: list[Process]
    """The ranks whose GPU could be asked."""
    waits: dict[tuple[str, int | None], DeviceWait]

    @classmethod
    def of(cls, evidence: Evidence) -> "DeviceGraph":
        marked = [process for process in evidence.processes if process.device]
        waits: dict[tuple[str, int | None], DeviceWait] = {}
        reached: dict[str, dict[int | None, int]] = defaultdict(dict)
        for process, device in ((process, process.device) for process in marked if process.device):
            for position in device.reached:
                reached[position.group][process.rank] = position.issued
            for entered in device.entered:
                collective = entered.collective
                members = evidence.groups.get(collective.group, [])
                wait = waits.setdefault((collective.group, collective.sequence), DeviceWait(collective, members))
                if entered.blocks:
                    wait.blocked.append(process)
        asked = {process.rank for process in marked}
        for (group, sequence), wait in waits.items():
            inside = {process.rank for process in wait.blocked}
            outside = (rank for rank in wait.members if rank in asked and rank not in inside)
            wait.absent = [rank for rank in outside if reached[group].get(rank, 0) < (sequence or 0)]
            wait.is_fully_known = bool(wait.members) and asked.issuperset(wait.members)
        return cls(marked, waits)

    def stalled_collectives(self) -> list[DeviceWait]:
        """Return the collectives that every member has entered, and that queue behind nothing else on any member."""
        all_entered = (wait for wait in self.waits.values() if wait.blocked and wait.is_fully_known and not wait.absent)
        stalled = [wait for wait in all_entered if not any(self._queues(process, wait) for process in wait.blocked)]
        # Messages that are launched together finish together, so one that a peer has finished is not the cause.
        return [wait for wait in stalled if len(wait.blocked) == len(wait.members)] or stalled

    def partly_known_collectives(self) -> list[DeviceWait]:
        """Return those that every member has entered whose GPU could be asked, where some could not."""
        return [wait for wait in self.waits.values() if wait.blocked and not (wait.is_fully_known or wait.absent)]

    def _queues(self, process: Process, wait: DeviceWait) -> bool:
        """Whether this rank launched it after, or together with, another that is held up."""
        entered = self._entered_by(process)
        own_launch = next(launch for other, launch, blocks in entered if other is wait and blocks)
        return any(
            (other.absent or not other.is_fully_known) if launch == own_launch else (blocks or other.absent)
            for other, launch, blocks in entered
            if other is not wait and launch <= own_launch
        )

    def stuck_in_kernels(self) -> list[Process]:
        """Return the ranks whose GPU has work left, and waits in no collective that we can see."""
        return [process for process in self.marked if self._has_work_left(process) and not self._may_wait(process)]

    def waiting_for(self, process: Process) -> list[DeviceWait]:
        return [wait for wait in self.waits.values() if wait.blocked and process.rank in wait.absent]

    def _has_work_left(self, process: Process) -> bool:
        return process.device is not None and (process.device.is_busy or process.device.next is not None)

    def _may_wait(self, process: Process) -> bool:
        # Streams share hardware queues, so a collective that nothing waits for can still hold kernels up.
        return any(blocks or wait.absent or not wait.is_fully_known for wait, _, blocks in self._entered_by(process))

    def _entered_by(self, process: Process) -> list[tuple[DeviceWait, int, bool]]:
        entered = process.device.entered if process.device else []
        return [
            (self.waits[each.collective.group, each.collective.sequence], each.launch, each.blocks) for each in entered
        ]
