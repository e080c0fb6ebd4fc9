"""Waits until the monitor has done with the command's dead ranks.

A rank that runs under a waiting parent leaves an `awaited` file in its node's folder, and the monitor removes it. The
monitor need not descend from this parent: under srun, each rank has a parent of its own, and they share one monitor.
"""

import time
from contextlib import suppress
from pathlib import Path

from unstall.messages import warn
from unstall.watch import node_folder
from unstall.watch.inside.monitor_start import monitor_pid
from unstall.watch.monitor import processes
from unstall.watch.record import read_json

_LONGEST_WAIT_SECONDS = 120


def wait_for_verdicts(parent: str) -> None:
    """`parent` is the name that the command was given in WAITING_PARENT."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while any(_is_pending(folder, parent) for folder in node_folder.all_own()):
        if time.monotonic() > deadline:
            warn(f"the command ended {_LONGEST_WAIT_SECONDS} s ago, and the watchdog has not answered. Leaving it.")
            return
        time.sleep(0.05)


def _is_pending(folder: Path, parent: str) -> bool:
    with suppress(OSError, ValueError):  # the monitor is removing the folder
        notes = filter(None, map(read_json, folder.glob("*.awaited")))
        has_lost_a_rank = any(note["parent"] == parent and not _is_running(note["pid"]) for note in notes)
        return has_lost_a_rank and _is_running(monitor_pid(folder))
    return False


def _is_running(pid: int) -> bool:
    found = processes.stat(pid)
    return bool(found and not found.is_dead and not found.is_dying)
