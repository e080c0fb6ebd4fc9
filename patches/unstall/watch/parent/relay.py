"""Stands between a launcher and its command. The command gets each signal once, and the launcher gets its status."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
# These stop and continue the parent itself, as a shell expects of the process that it started.
_JOB_CONTROL = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_HELD = signal.valid_signals() - _JOB_CONTROL - {signal.SIGKILL}
# For each signal number that it reads, it writes whether it was sent that signal too. It inherits them blocked.
_WITNESS = """\
import os, signal
while number := os.read(0, 1):
    os.write(1, b"y" if signal.sigtimedwait(number, 0.1) else b"n")
"""


def run_as_child(become_command: Callable[[], None]) -> int:
    """Fork, pass signals on until the child has ended, and return its status, which is negative for a signal.

    Signals stay blocked afterwards, so that a launcher's SIGTERM does not cut short the wait for a verdict.
    """
    parent = os.getpid()
    inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)
    inherited_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the status is lost
    child = os.fork()
    if not child:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # the one signal that cannot be passed on
        if os.getppid() != parent:
            signal.raise_signal(signal.SIGKILL)
        signal.signal(signal.SIGCHLD, inherited_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, inherited_mask)
        become_command()
    witness = _Witness()
    while (status := _reap(child)) is None:
        number = signal.sigwait(_HELD)
        if number != signal.SIGCHLD and not (witness.was_sent(number) and os.getpgid(child) == os.getpgrp()):
            os.kill(child, number)
    return status


def exit_as(status: int) -> NoReturn:
    """End as the child did. A launcher tells a signal from an exit."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the child's
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
        status = 128 - status  # a container's process 1 cannot kill itself
    sys.exit(status)


def _reap(child: int) -> int | None:
    """Return the child's status if it has ended. A container's process 1 must reap every orphan too."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


class _Witness:
    """An idle process that tells a signal for the parent alone from one for every process.

    Ctrl-C and Slurm signal every process, so the command already has such a signal. A second one would interrupt its
    clean-up, or start a checkpoint inside a checkpoint.
    """

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", "-c", _WITNESS]
        self._process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def was_sent(self, number: int) -> bool:
        questions, answers = self._process.stdin, self._process.stdout
        assert questions and answers
        try:
            questions.write(bytes([number]))
        except BrokenPipeError:
            signal.sigtimedwait([signal.SIGPIPE], 0)  # that one is not for the command
            return False
        return answers.read(1) == b"y"
