"""A shared file system or a pipe can block for ever, and may be the very reason for the stall."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")


class Bounded:
    """Calls a function in a thread, and stops waiting for it after a time limit."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._thread: threading.Thread | None = None

    def __call__(self, work: Callable[[], Result]) -> Result | None:
        """None if the work fails with an OSError, takes too long, or earlier work is still stuck."""
        if self._thread and self._thread.is_alive():
            return None
        results: list[Result] = []

        def run() -> None:
            with suppress(OSError):
                results.append(work())

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        self._thread.join(self._seconds)
        return results[0] if results else None
