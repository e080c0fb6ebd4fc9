"""This process's one recorder, from a trainer's first run until the process ends."""

import atexit
import os
import threading
from typing import Any

from unstall.watch.inside.recorder import Recorder
from unstall.watch.settings import WatchSettings

settings = WatchSettings()
recorder: Recorder | None = None
_hooked = False


def start(job: str, node: int, rank: int, about: dict[str, Any]) -> Recorder:
    global recorder
    if recorder is not None and recorder.job == job and recorder.is_watched:
        recorder.describe(**about)
        return recorder
    stop()
    _hook_process()
    recorder = Recorder(job, node, rank, about)
    return recorder


def stop(in_fork: bool = False) -> None:
    global recorder
    if recorder is not None:
        closing, recorder = recorder, None
        closing.close(in_fork)


def _hook_process() -> None:
    global _hooked
    if not _hooked:
        _hooked = True
        os.register_at_fork(after_in_child=lambda: stop(in_fork=True))
        # Python joins its threads before it runs atexit's functions, and that can hang too.
        getattr(threading, "_register_atexit", atexit.register)(_at_exit)


def _at_exit() -> None:
    if recorder is not None:
        recorder.note_exit()
