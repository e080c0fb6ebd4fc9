"""Record each time the host waits for the device, with the line of Python that did it."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from nullgpu.library import native

_Observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_long)
_recordings: dict[int, list["Wait"]] = {}


@dataclass(frozen=True)
class Wait:
    kind: str
    """`device`, `stream`, `event`, `copy` (to or from pageable memory) or `free`."""
    site: str
    """`file:line` of the innermost caller outside torch."""
    steps_old: int
    """Calls of `next_step` since the awaited work was queued. Only an event can be older than 0."""


def next_step() -> None:
    """Mark the start of a step, for `Wait.steps_old`."""
    native().nullgpu_next_step()


@contextmanager
def record_waits() -> Iterator[list[Wait]]:
    """Collect every wait in the block, on any thread, whether or not the device was still busy."""
    waits: list[Wait] = []
    native().nullgpu_observe_waits(_observe)
    _recordings[id(waits)] = waits
    try:
        yield waits
    finally:
        del _recordings[id(waits)]
        if not _recordings:
            native().nullgpu_observe_waits(None)


@_Observer
def _observe(kind: bytes, steps_old: int) -> None:
    wait = Wait(kind.decode(), _call_site(sys._getframe()), steps_old)
    for waits in list(_recordings.values()):
        waits.append(wait)


def _call_site(frame: FrameType | None) -> str:
    plumbing = tuple(os.path.dirname(path) + os.sep for path in (__file__, str(sys.modules["torch"].__file__)))
    while frame is not None and (frame.f_code.co_filename.startswith(plumbing) or _is_a_wrapper(frame)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "(no Python caller)"


def _is_a_wrapper(frame: FrameType | None) -> bool:
    """Tools put a few frames of their own between torch's functions and the native ones that those call.

    We know of that for `torch.distributed`'s collectives and for `torch.cuda.synchronize`.
    """
    for _ in range(5):
        if frame and (
            frame.f_code.co_name == "synchronize" or frame.f_code.co_filename.endswith("distributed_c10d.py")
        ):
            return True
        frame = frame.f_back if frame else None
    return False
