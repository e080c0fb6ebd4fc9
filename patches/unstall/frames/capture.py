"""This process's stacks as plain data, innermost frame first. A frame is [function, file, line]."""

import sys
import threading
from types import FrameType, TracebackType
from typing import Any

RawStack = list[list[Any]]
MOST_FRAMES = 300


def frames_from(frame: FrameType | None) -> RawStack:
    frames: RawStack = []
    while frame is not None and len(frames) < MOST_FRAMES:
        frames.append([frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno or 0])
        frame = frame.f_back
    return frames


def frames_of_traceback(trace: TracebackType | None) -> RawStack:
    frames = frames_from(trace.tb_frame.f_back) if trace else []
    while trace is not None:
        frames.insert(0, [trace.tb_frame.f_code.co_name, trace.tb_frame.f_code.co_filename, trace.tb_lineno or 0])
        trace = trace.tb_next
    return frames[:MOST_FRAMES]


def other_threads() -> list[dict[str, Any]]:
    """The `id`, `name` and `frames` of every thread but the caller's."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return [
        {"id": ident, "name": names.get(ident, ""), "frames": frames_from(frame)}
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    ]
