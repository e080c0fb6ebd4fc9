"""What can go wrong in any process. Those that need torch are in torch_faults.py.

The watchdog's tests find a line by the comment at its end.
"""

import ctypes
import os
import signal
import time
from dataclasses import dataclass

from injecting.injector import Moment

FOREVER = 10_000
_leaked: list[bytes] = []


def hang(at: Moment) -> None:
    while True:
        time.sleep(FOREVER)  # the line to blame


def block_on_a_read(at: Moment) -> None:
    os.read(os.pipe()[0], 1)


def hold_the_gil(at: Moment) -> None:
    while True:  # a signal ends one sleep early
        ctypes.PyDLL(None).sleep(FOREVER)


def raise_an_error(at: Moment) -> None:
    raise ValueError("label 17 is out of range")


def stop(at: Moment) -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def kill(at: Moment) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def segfault(at: Moment) -> None:
    ctypes.string_at(0)  # the line that crashes


def tear_the_file(at: Moment) -> None:
    os.truncate(at.path, os.path.getsize(at.path) // 2)


def leak_a_megabyte(at: Moment) -> None:
    _leaked.append(b"x" * 1_000_000)


@dataclass(frozen=True)
class Sleep:
    seconds: float

    def __call__(self, at: Moment) -> None:
        time.sleep(self.seconds)


@dataclass(frozen=True)
class SlowDown:
    """Burns CPU time, and more of it with each step."""

    first_step: int
    seconds_a_step: float

    def __call__(self, at: Moment) -> None:
        until = time.thread_time() + (at.step - self.first_step) * self.seconds_a_step
        while time.thread_time() < until:
            pass
