"""Tells whether this rank is blocked in a receive or a collective that a given peer has yet to start."""

import sys
import threading
import time

from unstall.ranks import hook
from unstall.ranks.hook import Channel

_BLOCKED_SECONDS = 1.5


class DeadlockCheck:
    """Create it in the training thread, just after a collective that all ranks have made. Any thread may ask it."""

    def __init__(self, rank: int) -> None:
        self._rank, self._thread = rank, threading.get_ident()
        self._at_start = {name: channel.calls for name, channel in list(hook.channels.items())}
        self._last_seen: tuple[dict[str, int], float] = {}, 0.0

    def calls_made(self) -> dict[str, int]:
        """Return this rank's calls so far, by the name of their channel."""
        return {name: channel.calls - self._at_start.get(name, 0) for name, channel in list(hook.channels.items())}

    def is_blocked_on(self, peer: int, peers_calls: dict[str, int]) -> bool:
        """Return whether this rank has been blocked on `peer` for a while, with no new call. Poll it to time that."""
        mine, now = self.calls_made(), time.monotonic()
        is_ahead = any(
            self._needs(channel, peer) and mine.get(channel.name, 0) > peers_calls.get(channel.name, 0)
            for channel in self._awaited_channels()
        )
        if not is_ahead:
            return False
        if mine != self._last_seen[0]:
            self._last_seen = mine, now
        return now - self._last_seen[1] >= _BLOCKED_SECONDS

    def _needs(self, channel: Channel, peer: int) -> bool:
        """A send does not count, since the peer may have received it from "any source"."""
        return channel.members == (peer, self._rank) if channel.is_messages else peer in channel.members

    def _awaited_channels(self) -> list[Channel]:
        """A blocking call waits for itself alone. A wait for the device waits for all that is queued."""
        frame = sys._current_frames().get(self._thread)
        module = str(frame.f_globals.get("__name__")) if frame else ""
        if module.startswith("torch.cuda"):
            return list(hook.channels.values())
        return [hook.latest] if module in (hook.__name__, "torch.distributed.distributed_c10d") else []
