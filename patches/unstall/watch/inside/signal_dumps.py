"""faulthandler's dumps, which give the stacks of a rank that crashes or whose GIL is held.

We take a signal only while it has its default action, and give it back only while the handler is still ours. So a
handler of the program's, in Python or native code and set at any time, is never replaced.
"""

import ctypes
import faulthandler
import os
import signal
import weakref
from pathlib import Path

# Ignored by default, so it cannot kill a rank whose handlers someone has reset, as Lightning's teardown does.
DUMP_SIGNAL = signal.SIGURG
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)
_native_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
"""The address of a signal's handler, or 0 for the default. `signal.getsignal` does not see native code's."""


class _DumpFile:
    """Only faulthandler holds it. So it lives until the program gives faulthandler a file of its own."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def fileno(self) -> int:
        return self._descriptor


class _Claim:
    """Our hold on the signals that one call of faulthandler has taken."""

    def __init__(self, signals: tuple[int, ...], file: _DumpFile) -> None:
        self._file = weakref.ref(file)
        self._handlers = {number: _native_handler(number) for number in signals}

    def is_held(self) -> bool:
        return self._file() is not None and all(_native_handler(n) == ours for n, ours in self._handlers.items())

    def may_release(self) -> bool:
        """Releasing resets every one of the signals, which would remove a handler that has been set since."""
        return self._file() is not None and all(_native_handler(n) in (0, ours) for n, ours in self._handlers.items())


class SignalDumps:
    """Points faulthandler at the rank's dump file, for each signal that is free."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._on_crash: _Claim | None = None
        self._on_request: _Claim | None = None
        path.touch()

    def arm(self) -> None:
        """Call it again after Lightning's teardown, which resets every signal."""
        self.disarm()
        if not faulthandler.is_enabled() and not any(map(_native_handler, _CRASH_SIGNALS)):
            file = _DumpFile(self._path)
            faulthandler.enable(file)
            self._on_crash = _Claim(_CRASH_SIGNALS, file)
        if not _native_handler(DUMP_SIGNAL):
            file = _DumpFile(self._path)
            faulthandler.register(DUMP_SIGNAL, file)
            self._on_request = _Claim((DUMP_SIGNAL,), file)

    def disarm(self) -> None:
        if self._on_crash and self._on_crash.may_release():
            faulthandler.disable()
        if self._on_request and self._on_request.may_release():
            faulthandler.unregister(DUMP_SIGNAL)

    def dumps_on_request(self) -> bool:
        """Whether DUMP_SIGNAL would reach faulthandler, and not a handler of the program's."""
        return self._on_request is not None and self._on_request.is_held()
