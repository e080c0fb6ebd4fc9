"""What /proc says about processes. psutil is compiled, so a container that only mounts our folder would lack it."""

import os
import signal
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

_EXITING = 0x4  # PF_EXITING
_KILL_PENDING = 1 << (signal.SIGKILL - 1)  # the kernel turns every fatal signal into this


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that we use."""

    state: str
    parent: int
    started: int
    wait_status: int  # of a process that has ended and is not yet reaped
    is_dying: bool

    @property
    def is_dead(self) -> bool:
        return self.state in "ZX"


class Identity(NamedTuple):
    """A pid alone can pass to another process."""

    pid: int
    started: int


def stat(pid: int) -> Stat | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(2048).rpartition(b")")[2].split()
        is_dying = bool(int(fields[6]) & _EXITING or int(fields[28]) & _KILL_PENDING)
        wait_status = int(fields[49]) if len(fields) > 49 else 0
        return Stat(fields[0].decode(), int(fields[1]), int(fields[19]), wait_status, is_dying)
    except (OSError, IndexError):
        return None


def identify(pid: int) -> Identity:
    found = stat(pid)
    return Identity(pid, found.started if found else -1)


def stat_of(process: Identity) -> Stat | None:
    found = stat(process.pid)
    return found if found and found.started == process.started else None


def descendants(roots: Iterable[Identity]) -> set[Identity]:
    children: dict[int, list[Identity]] = defaultdict(list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if pid != os.getpid() and (found := stat(pid)):
            children[found.parent].append(Identity(pid, found.started))
    queue = [root for root in roots if stat_of(root)]
    family: set[Identity] = set()
    while queue:
        born = children.pop(queue.pop().pid, [])
        family.update(born)
        queue += born
    return family


def kill(process: Identity) -> None:
    with suppress(OSError):
        if stat_of(process):
            os.kill(process.pid, signal.SIGKILL)


def frees_shared_memory(process: Identity) -> bool:
    """Python's resource tracker does so, and then exits, once the others have gone."""
    with suppress(OSError), open(f"/proc/{process.pid}/cmdline", "rb") as file:
        return b"multiprocessing.resource_tracker" in file.read()
    return False
