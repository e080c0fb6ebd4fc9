"""Who waits for whom: a rank in a collective waits for each member that has not issued it.

The edges pass through one node for each collective, so a group of 4,096 ranks does not need millions of them.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from unstall.diagnose.evidence import Collective, Position, Process
from unstall.diagnose.rules.groups import Group


@dataclass(eq=False)
class Wait:
    """A group's oldest unfinished collective."""

    collective: Collective
    """As its first waiter issued it."""
    waiters: list[Process]


class Absence(NamedTuple):
    """A rank's own record shows that it has not issued a collective."""

    wait: Wait
    position: Position


@dataclass
class WaitGraph:
    """The ranks that others wait for, each with the collectives that it is missing from."""

    awaited: dict[int, list[Absence]] = field(default_factory=dict)
    """By rank, for the ranks that are missing from a collective."""

    @classmethod
    def of(cls, processes: list[Process], groups: list[Group]) -> "WaitGraph":
        positions: dict[str, dict[int, Position]] = defaultdict(dict)
        for process in processes:
            for position in process.positions:
                if process.rank is not None:
                    positions[position.group][process.rank] = position
        graph = cls()
        for group in groups:
            numbered = [(process, collective) for process, collective in group.waits() if collective.sequence]
            if not numbered or group.name.startswith("?"):
                continue
            oldest = min((collective for _, collective in numbered), key=lambda collective: collective.sequence or 0)
            wait = Wait(oldest, [process for process, each in numbered if each.sequence == oldest.sequence])
            for rank, position in positions[group.name].items():
                if position.issued < (oldest.sequence or 0):
                    graph.awaited.setdefault(rank, []).append(Absence(wait, position))
        return graph

    def circle(self) -> list[int]:
        """Return ranks that wait for each other in a circle, or none."""
        edges: dict[int | Wait | None, list[int | Wait | None]] = {}
        for rank, absences in self.awaited.items():
            edges[rank] = [absence.wait for absence in absences]
            for wait, _ in absences:
                if wait not in edges:
                    edges[wait] = [waiter.rank for waiter in wait.waiters]
        try:
            TopologicalSorter(edges).prepare()
        except CycleError as cycle:
            return list(dict.fromkeys(node for node in cycle.args[1] if isinstance(node, int)))
        return []
