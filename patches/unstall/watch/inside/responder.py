"""A thread that sleeps until the monitor asks for the stacks, or for the process to end."""

import faulthandler
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from unstall.watch import stacks
from unstall.watch.record import Files, write_json

# Requests are one byte each. Any other value is a status to exit with.
LOOK, QUIT = 0, 1
# Ignored by default, so it cannot kill a rank whose handlers someone has reset, as Lightning's teardown does.
DUMP_SIGNAL = signal.SIGURG


class Responder:
    def __init__(self, files: Files, look_at_device: Callable[[], dict[str, Any]]) -> None:
        self._files, self._look_at_device = files, look_at_device
        os.mkfifo(files.bell)
        self._bell = os.open(files.bell, os.O_RDWR)
        self._dump = os.open(files.dump, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        # A user's faulthandler has output of its own, and a JVM handles faults in its ordinary work.
        self._dumps_crashes = not (faulthandler.is_enabled() or _is_handled(signal.SIGSEGV))
        self._dumps_on_signal = signal.getsignal(DUMP_SIGNAL) == signal.SIG_DFL and not _is_handled(DUMP_SIGNAL)
        self.arm_signal()
        self._thread = threading.Thread(target=self._serve, name="unstall-responder", daemon=True)
        self._thread.start()

    def describe(self) -> dict[str, Any]:
        return {"responder": self._thread.native_id if self._dumps_on_signal else None}

    def arm_signal(self) -> None:
        """They give the stacks of a rank that crashes or whose GIL is held. Lightning's teardown disarms them."""
        if self._dumps_crashes and not _is_handled(signal.SIGSEGV):
            faulthandler.disable()
            faulthandler.enable(self._dump)
        if self._dumps_on_signal:
            faulthandler.unregister(DUMP_SIGNAL)
            faulthandler.register(DUMP_SIGNAL, self._dump)

    def close(self, in_fork: bool) -> None:
        if not in_fork:
            os.write(self._bell, bytes([QUIT]))
            self._thread.join(1)
        if self._dumps_on_signal:
            faulthandler.unregister(DUMP_SIGNAL)
        if self._dumps_crashes:
            faulthandler.disable()
        os.close(self._bell)
        os.close(self._dump)

    def _serve(self) -> None:
        with suppress(OSError):
            while (requests := os.read(self._bell, 64)) and QUIT not in requests:
                if max(requests) != LOOK:
                    _exit(max(requests))
                with suppress(Exception):
                    self._answer()

    def _answer(self) -> None:
        os.close(os.open(self._files.answer, os.O_WRONLY | os.O_CREAT))  # shows at once that Python is running
        answer = {"threads": stacks.other_threads(), "device": None}
        write_json(self._files.answer, answer)  # first, because a sick driver may never return
        try:
            answer["device"] = self._look_at_device()  # type: ignore[assignment]
        except RuntimeError as error:
            answer["device"] = {"fault": str(error)}  # type: ignore[assignment]
        write_json(self._files.answer, answer)


def _is_handled(number: int) -> bool:
    """`signal.getsignal` does not see the handlers of native code."""
    caught = re.search(rb"^SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def _exit(status: int) -> None:
    """No clean-up: it would need the device or the peers. If a flush blocks, the monitor follows with SIGKILL."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)
