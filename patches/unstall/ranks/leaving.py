"""The steps by which a process leaves in good order. None of them changes its exit code."""

import contextlib
import ctypes
import gc
import logging
import os
import sys
from collections.abc import Iterable

from unstall.device.lazy_torch import torch
from unstall.messages import warn


def stop_profilers() -> None:
    """A profiler that is still running writes no trace, and can crash the exit."""
    try:
        if torch.autograd._profiler_enabled():
            for profile in [item for item in gc.get_objects() if issubclass(type(item), torch.profiler.profile)]:
                session = getattr(profile, "profiler", None)
                if session is not None and session.entered and session.kineto_results is None:
                    profile.stop()
        if os.environ.get("CUDA_INJECTION64_PATH") and torch.cuda.is_initialized():  # a tool such as Nsight is attached
            torch.cuda.profiler.stop()
    except Exception as error:  # a trace handler can raise anything, and the exit must go on
        warn(f"a profiler did not stop cleanly: {error}")


def flush_logs() -> None:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
    for stream in (*handlers, sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # absent or closed
            stream.flush()


def keep_alive(objects: Iterable[object]) -> None:
    """Take a reference that is never given back, so that their destructors never run."""
    for item in objects:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


def skip_native_cleanup() -> None:
    """Once Python has finished, leave before the C++ libraries' destructors run.

    Not os._exit from an atexit function: Python does not tell those the exit code, so a failed run would pass for a
    finished one. C's on_exit hands its callback the real code, and the callback is _exit itself.
    """
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    libc["__cxa_atexit"](libc.fflush, None, None)  # registered last, so it runs first
