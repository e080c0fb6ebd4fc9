"""The writes that some loggers, or a printer, have yet to receive."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from unstall.device.capture import is_capturing
from unstall.device.lazy_torch import torch
from unstall.device.scalars import Download
from unstall.late_writes import access
from unstall.late_writes.user_code import asked_by_user

_behind: set["WriteQueue"] = set()


class WriteQueue:
    """Makes writes later, in order. Using a receiver while it is behind first brings it up to date.

    `library_access` answers in place of that when Lightning or NeMo is asking. It may call `catch_up` itself.
    """

    def __init__(self, library_access: access.Listener = lambda receiver, name, proceed: proceed()) -> None:
        self.failure: Exception | None = None
        """What a write raised. In stock that ended the run, so `drain` raises it from then on."""
        self.used_by_another_thread = False
        """The user's code found a receiver behind, in a thread that cannot catch up. No more writes should wait."""
        self._library_access = library_access
        self._writes: deque[tuple[Download, Callable[[], None]]] = deque()
        self._receivers: list[Any] = []
        self._thread = os.getpid(), threading.get_ident()
        self._answering = False

    def __bool__(self) -> bool:
        return bool(self._writes)

    def add(self, values: Download, write: Callable[[], None], receivers: Iterable[Any]) -> None:
        if self.failure:
            return
        for receiver in receivers:
            listener = access.listener_of(receiver)
            if listener and listener != self._on_access:  # another trainer has the same logger, and wrote first
                listener(receiver, "save", lambda: None)
            if access.listener_of(receiver) is None:
                access.listen(receiver, self._on_access)
                self._receivers.append(receiver)
        self._writes.append((values, write))
        _behind.add(self)

    def drain(self, deadline: float | None = None) -> int:
        """Make every write. Gives up on values that the device has not produced by `deadline`, and counts those."""
        if self.failure:
            raise self.failure
        if not self._writes:
            return 0
        _behind.discard(self)
        while self._receivers:
            access.stop_listening(self._receivers.pop())
        lost = 0
        while self._writes:
            values, write = self._writes.popleft()
            if deadline is not None and not values.finishes_by(deadline):
                lost += 1
                continue
            try:
                write()
            except Exception as error:
                self.failure = error
                self._writes.clear()
                raise
        return lost

    def catch_up(self) -> None:
        """Drain for a caller that did not make these writes, and so must not get their exception.

        Only the trainer's thread does. A logger may be bound to that thread, as an SQLite connection is, or its own
        thread may hold its lock. A fork has no device.
        """
        if self._is_own_thread() and not is_capturing():
            with suppress(Exception):  # it is kept in `failure`
                self.drain()

    def _is_own_thread(self) -> bool:
        """Or autograd's, which runs the hooks of a GPU's backward pass while the trainer's thread waits."""
        process, thread = self._thread
        return process == os.getpid() and (thread == threading.get_ident() or torch._C._current_graph_task_id() >= 0)

    def _on_access(self, receiver: Any, name: str, proceed: Callable[[], Any]) -> Any:
        if not self._is_own_thread():
            self.used_by_another_thread |= asked_by_user()
            return proceed()
        if self._answering:
            return proceed()
        if asked_by_user():
            self.catch_up()
            return proceed()
        self._answering = True  # a property that the library reads may run the user's code
        try:
            return self._library_access(receiver, name, proceed)
        finally:
            self._answering = False


def catch_up_all() -> None:
    """For each of this thread's queues."""
    for queue in list(_behind):
        queue.catch_up()
