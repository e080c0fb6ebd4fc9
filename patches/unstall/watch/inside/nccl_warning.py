"""Notes when NCCL's last warning changes. The text alone does not say whether it is a second old or a day."""

from collections.abc import Callable
from typing import Any

from unstall.nccl.last_warning import completion_error
from unstall.ranks import hook

_LONGEST = 400


class NcclWarningWatch:
    def __init__(self, read: Callable[[], bytes | None]) -> None:
        self._read = read
        self._first_seen: tuple[bytes | None, int, dict[str, int]] = (b"", 0, {})

    def sample(self, batches_begun: int) -> None:
        """Call it whenever a batch or a phase begins or ends."""
        text = self._read()
        if text != self._first_seen[0]:
            self._first_seen = (text, batches_begun, _calls_by_group())

    def look(self, batches_begun: int) -> dict[str, Any] | None:
        """For the responder: the warning, with the batches begun and collectives issued when it was first seen."""
        self.sample(batches_begun)
        raw, batches, calls = self._first_seen
        text = (raw or b"").decode(errors="replace").strip()[:_LONGEST]
        return {"text": text, "batches": batches, "calls": calls if completion_error(text) else {}} if text else None


def _calls_by_group() -> dict[str, int]:
    return {channel.name: channel.calls for channel in list(hook.channels.values())}
