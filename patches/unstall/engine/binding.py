"""Put one target's wrapper or substitute in place, and take it out again."""

import functools
from types import FrameType

from unstall.engine.chain import OUTERMOST, Chain, Link, is_linked
from unstall.engine.patch import Target
from unstall.engine.slot import Slot
from unstall.frames.owner import Owner, owner_of_frame

__all__ = ["Binding", "Slot", "drop_wrapper_frames"]


class Binding:
    """A target in force, until `undo`. `position` is a wrapper's place in its chain: see `engine.chain`."""

    def __init__(self, slot: Slot, target: Target, position: float = OUTERMOST) -> None:
        if target.substitute:
            original = slot.content()
            installed = target.substitute(original)
            slot.put(installed)
            self._undo = functools.partial(slot.restore, original, installed)
        elif target.wrapper:
            chain, link = Chain.of(slot), Link(target.wrapper, position)
            chain.add(link)
            self._undo = functools.partial(chain.remove, link)
        else:
            raise ValueError(f"{target.path} has neither a wrapper nor a substitute")

    def undo(self) -> None:
        self._undo()


def drop_wrapper_frames(error: BaseException) -> None:
    """Take out of its traceback the wrappers that only passed the call on. One that did the failing work stays."""
    last = error.__traceback__
    while last and (trace := last.tb_next):
        if trace.tb_next and _passed_on(trace.tb_frame, trace.tb_next.tb_frame):
            last.tb_next = trace.tb_next
        else:
            last = trace


def _passed_on(frame: FrameType, callee: FrameType) -> bool:
    return owner_of_frame(frame) is Owner.OURS and is_linked(callee.f_code)
