"""Tells whether this rank is blocked in a receive or a small group's collective that a given peer has yet to start."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.lazy_torch import torch

_BLOCKED_SECONDS = 1.5
_WAITING_IN = ("/torch/distributed/", "/torch/cuda/", "/unstall/watch/inside/", "/lightning/same_keys.py")
_Lane = int | None
"""The peer's rank in the group, or None for collectives."""


class Traffic:
    """What another thread starts can only release a peer, and never counts as a wait."""

    def __init__(self, rank: int) -> None:
        self._rank, self._thread = rank, threading.get_ident()
        self._groups: WeakKeyDictionary[Any, tuple[Counter[_Lane], Counter[_Lane]]] = WeakKeyDictionary()
        self._calls = 0
        self._still_since = 0, 0.0

    def note(self, group: Any, method: str, args: tuple[Any, ...]) -> None:
        given, wanted = self._groups.get(group) or self._groups.setdefault(group, (Counter(), Counter()))
        lane = args[1] if method in ("send", "recv") and len(args) > 1 else None
        if method != "recv":
            given[lane] += 1
        if method != "send" and threading.get_ident() == self._thread:
            self._calls += 1
            wanted[lane] += 1

    def given(self) -> dict[str, int]:
        """How many collectives this rank has started in each group, and how many sends to each peer."""
        return {
            name if lane is None else f"{name}>{ranks[lane]}": count
            for name, ranks, given, _ in self._named()
            for lane, count in list(given.items())
            if lane is None or lane < len(ranks)
        }

    def waits_for(self, peer: int, given: dict[str, int]) -> bool:
        """For another thread to ask again and again. `given` is the peer's."""
        frame, now = sys._current_frames().get(self._thread), time.monotonic()
        is_waiting = frame is not None and any(part in frame.f_code.co_filename for part in _WAITING_IN)
        is_ahead = any(
            wanted[None] > given.get(name, 0) or wanted[ranks.index(peer)] > given.get(f"{name}>{self._rank}", 0)
            for name, ranks, _, wanted in self._named()
            if peer in ranks
        )
        if not (is_waiting and is_ahead) or self._still_since[0] != self._calls:  # last, since it may have just moved
            self._still_since = self._calls, now
        return now - self._still_since[1] >= _BLOCKED_SECONDS

    def _named(self) -> Iterator[tuple[str, list[int], Counter[_Lane], Counter[_Lane]]]:
        world = torch.distributed.distributed_c10d._world
        for group in filter(None, [reference() for reference in self._groups.keyrefs()]):
            if (name := world.pg_names.get(group)) and (ranks := list(world.pg_group_ranks.get(group, ()))):
                yield f"{name}@{ranks[0]}", ranks, *self._groups[group]
