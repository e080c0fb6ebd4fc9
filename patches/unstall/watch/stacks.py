"""Stacks as plain data, innermost frame first. A frame is [function, file, line]."""

import os
import re
import sys
import threading
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

Frames = list[list[Any]]
MOST_FRAMES = 300
OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DUMPED_THREAD = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n?)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_ASLEEP = re.compile(
    rf"^{re.escape(OUR_FOLDER)}|/(?:threading|queues?|selectors|connection|socket|ssl)\.py |/torch/"
    r"|\b(?:sleep|wait\w*|get|join|acquire|read\w*|recv\w*|accept|poll|select|synchronize)\("
)
_DUMPED_ESCAPE = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")


def frames_from(frame: FrameType | None) -> Frames:
    frames: Frames = []
    while frame is not None and len(frames) < MOST_FRAMES:
        frames.append([frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno or 0])
        frame = frame.f_back
    return frames


def frames_of_traceback(trace: TracebackType | None) -> Frames:
    frames = frames_from(trace.tb_frame.f_back) if trace else []
    while trace is not None:
        frames.insert(0, [trace.tb_frame.f_code.co_name, trace.tb_frame.f_code.co_filename, trace.tb_lineno or 0])
        trace = trace.tb_next
    return frames[:MOST_FRAMES]


def other_threads() -> list[dict[str, Any]]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return [
        {"id": ident, "name": names.get(ident, ""), "frames": frames_from(frame)}
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    ]


def threads_in_dump(text: str) -> list[dict[str, Any]]:
    """The same, from faulthandler's text."""
    return [
        {
            "id": int(ident, 16),
            "name": "",
            "is_current": title != "Thread",
            "frames": [
                [_unescaped(function), _unescaped(file), int(line) if line.isdecimal() else 0]
                for file, line, function in _DUMPED_FRAME.findall(body)
            ],
        }
        for title, ident, body in _DUMPED_THREAD.findall(text)
    ]


def of_training(threads: list[dict[str, Any]], trains: int) -> Frames:
    frames: Frames = next((thread["frames"] for thread in threads if thread["id"] == trains), [])
    if frames and "/torch/autograd/" in frames[0][1]:
        # On a GPU, backward runs in a thread of torch's own, which Python did not start.
        for thread in threads:
            if (
                thread["id"] != trains
                and thread["frames"]
                and thread["frames"][-1][0] not in ("_bootstrap", "<module>")
            ):
                return thread["frames"] + frames
    return frames


def is_in_a_collective(frames: Frames) -> bool:
    return any(file.endswith("/distributed_c10d.py") for _, file, _ in frames[:6])


def of_the_gils_holder(threads: list[dict[str, Any]], training: Frames, statement: Callable[[Frames], str]) -> Frames:
    """For a rank that runs no Python although `training` has let go of the GIL: the one thread that is not asleep."""
    if not (training and (is_in_a_collective(training) or "/torch/autograd/" in training[0][1])):
        return []
    others = [frames for thread in threads if (frames := thread["frames"]) and frames[-1][0] == "_bootstrap"]
    awake = [frames for frames in others if not _ASLEEP.search(f"{frames[0][1]} {statement(frames)}")]
    return awake[0] if len(awake) == 1 else []


def _unescaped(text: str) -> str:
    return _DUMPED_ESCAPE.sub(lambda escape: chr(min(int(escape[0][2:], 16), sys.maxunicode)), text)
