"""The lines that a verdict quotes to show where processes are."""

from collections.abc import Hashable, Iterable

from unstall.diagnose.evidence import Process, Sign, Source
from unstall.frames.activity import past_the_standard_library
from unstall.frames.frame import frame_text

STOPPED_WAITING = (Sign.TIMED_OUT, Sign.ABORTED, Sign.PEER_LOST)
"""The ways in which a wait for peers ends in an error."""


def stack_source(process: Process) -> Source:
    stack = process.stacks[0]
    frame = next(iter(past_the_standard_library(stack.frames) or stack.frames), None)
    place = frame_text(frame) if frame else "no frames"
    return stack.source._replace(text=f"{process.name} is in {place}" if process.rank is not None else place)


def stack_sources(processes: list[Process], most: int = 2) -> list[Source]:
    return [stack_source(process) for process in processes[:most] if process.stacks]


def wait_sources(waiting: Iterable[Process]) -> list[Source]:
    """One line that shows a wait, for each of the first three different ways of waiting."""
    found: dict[Hashable, Source] = {}
    for process in waiting:
        pending, errors = process.pending(), process.saw(*STOPPED_WAITING)
        if pending:
            found.setdefault(pending[0].operation, pending[0].source)
        elif errors:
            found.setdefault(errors[0].sign, errors[0].source)
        elif process.stacks:
            found.setdefault(process.stacks[0].frames, stack_source(process))
    return list(found.values())[:3]
