"""The last exception that left a trainer in this rank. The program may catch it, so by itself it proves nothing."""

import sys
import threading
import traceback
from typing import Any

from unstall.errors import RanksDisagree
from unstall.frames import capture
from unstall.frames.symptoms import causes, is_own, is_symptom, message_of
from unstall.messages import say


class RaisedError:
    """Describes that exception to the monitor, and prints it if Python cannot get to."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._step = 0
        self._thread = 0
        self._id = 0  # not the error itself, which would keep its tensors alive
        self._is_printed = False

    def note(self, error: BaseException, step: int) -> dict[str, Any]:
        """Remember it, and return it as plain data for the monitor."""
        self._id, self._thread, self._step = id(error), threading.get_ident(), step
        self._is_printed = False
        note = {
            "types": [kind.__name__ for kind in type(error).__mro__],
            "message": message_of(error),
            "frames": capture.frames_of_traceback(error.__traceback__),
            "is_symptom": is_symptom(error),
        }
        if isinstance(error, RanksDisagree):
            note |= {"kind": error.kind, "suspects": error.suspect_ranks}
        return note

    def is_cause_of(self, error: BaseException) -> bool:
        return self._id in map(id, causes(error))

    def being_handled(self) -> BaseException | None:
        """For another thread: the error, while its own thread is in an `except` or `finally` block for it."""
        handled: Any = sys._current_exceptions().get(self._thread)
        if isinstance(handled, tuple):  # before Python 3.12
            handled = handled[1]
        return handled if handled is not None and self.is_cause_of(handled) else None

    def print_if_being_handled(self) -> None:
        """Before the rank is ended, since Python will not get to print it."""
        error = self.being_handled()
        if isinstance(error, Exception) and is_own(error) and not self._is_printed:
            self._is_printed = True
            text = "".join(traceback.format_exception(error)).rstrip()
            say(f"rank {self._rank} raised at step {self._step}:\n{text}")
