"""How this process is ending. Only its status tells a program that handled an error from one that failed of it."""

import ctypes
import os
import sys
import traceback
from multiprocessing.process import BaseProcess
from pathlib import Path

_OUTERMOST_FUNCTIONS = ("<module>", "_run_module_as_main")


def uncaught_exception() -> Exception | None:
    """The exception that is ending Python. pytest and debuggers set `sys.last_value` for caught ones too."""
    error = getattr(sys, "last_value", None)
    if not isinstance(error, Exception) or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    outermost = error.__traceback__.tb_frame
    return error if outermost.f_back is None and outermost.f_code.co_name in _OUTERMOST_FUNCTIONS else None


def status_of_multiprocessing_child() -> int | None:
    """For an exit function. Such a child has chosen its status by then, and may leave without running C's."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is BaseProcess._bootstrap.__code__:  # type: ignore[attr-defined]
            return frame.f_locals.get("exitcode")
    return None


def write_at_exit(path: Path) -> None:
    """Have the status written as one byte, for a program that reports an error and calls `sys.exit`, as Hydra does.

    Python does not pass the status to exit functions. C's on_exit does, as the first argument, which suits fputc.
    """
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    file = libc.fopen(os.fsencode(path), b"w") if hasattr(libc, "on_exit") else None
    if file:
        libc.setbuf(ctypes.c_void_p(file), None)
        libc.on_exit(libc.fputc, ctypes.c_void_p(file))
