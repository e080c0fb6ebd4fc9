"""Our threads inside a rank, which the program's `threading` module does not list.

A program may join every thread in `threading.enumerate()`, or wait until `active_count()` is 1. A thread of ours that
lasts as long as the process would hang it.
"""

import _thread
import threading
from collections.abc import Callable


class UnlistedThread:
    """A daemon thread that starts at once.

    Its function must not call `threading.current_thread`, as `logging` and `Thread.join` do: that would list it.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        self.native_id = 0
        self._started, self._finished = threading.Event(), threading.Event()
        _thread.start_new_thread(self._bootstrap, (function,))
        self._started.wait()

    def is_alive(self) -> bool:
        return not self._finished.is_set()

    def join(self, timeout: float) -> None:
        self._finished.wait(timeout)

    def _bootstrap(self, function: Callable[[], object]) -> None:
        """Named as `threading`'s outermost frame, by which `frames.training_thread` tells it from autograd's."""
        self.native_id = threading.get_native_id()
        self._started.set()
        try:
            function()
        finally:
            self._finished.set()
