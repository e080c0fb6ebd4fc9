"""Our part of torch's key-value store: one namespace for each attempt, and named operations on it.

The store needs no collective, so it still works when the ranks disagree about those. Any operation raises
RuntimeError once the process that hosts the store has gone.
"""

import itertools
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unstall.device.lazy_torch import torch

_ATTEMPTS = "unstall/attempts"
_GIVEN_UP = 1 << 32  # more than any number of ranks
_LONGEST_PAUSE = 0.25

_namespaces: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()  # by world group
_worlds = itertools.count()


class Store:
    """Notes and counters under one prefix. No operation waits for another rank, unless its name says so."""

    def __init__(self, torch_store: Any, prefix: str) -> None:
        self._store, self._prefix = torch_store, prefix

    def part(self, name: str) -> "Store":
        return Store(self._store, f"{self._prefix}/{name}")

    def post(self, key: str, text: str) -> None:
        # torch's `get` waits for a missing key, torch 2.1 has no `check`, and its `compare_set` makes its result
        # without holding the GIL. So a counter beside the note, written after it, says that the note is there.
        self._store.set(f"{self._prefix}/{key}", text)
        self.increment(f"{key}?")

    def peek(self, key: str) -> str:
        """Return the note, or "" if none is posted."""
        return self.wait_for(key) if self.count(f"{key}?") else ""

    def wait_for(self, key: str) -> str:
        return str(self._store.get(f"{self._prefix}/{key}").decode())

    def discard_note(self, key: str) -> None:
        """Only for the note's last reader: another could see the counter, and then wait for ever for the note."""
        self.discard_counter(f"{key}?")
        self.discard_counter(key)

    def increment(self, key: str, by: int = 1) -> int:
        """Return the new count. It is atomic, so exactly one rank gets each value."""
        return int(self._store.add(f"{self._prefix}/{key}", by))

    def count(self, key: str) -> int:
        return self.increment(key, 0)

    def discard_counter(self, key: str) -> None:
        self._store.delete_key(f"{self._prefix}/{key}")


class Barrier:
    """A meeting of `size` ranks, for one use. Either all of them learn that everyone came, or none does.

    The race: one rank's time runs out just as the last rank arrives. If the first merely stopped waiting, the last
    would see a full count and go on to a collective alone. So giving up is an atomic addition to the same counter, and
    the barrier is complete only if the last arrival came before any such addition.
    """

    def __init__(self, store: Store, size: int) -> None:
        self._store, self._size = store, size

    def arrive(self, timeout: float) -> bool:
        """Return whether all ranks came before any gave up, waiting at most `timeout` seconds."""
        self.announce()
        for _ in polls(timeout, self._size):
            if self.is_complete():
                return True
            if self._store.count("arrivals") >= _GIVEN_UP:
                break
        # The count that this addition returns settles it, unless another rank gave up first.
        gave_up, arrived = divmod(self._store.increment("arrivals", _GIVEN_UP), _GIVEN_UP)
        if gave_up == 1:
            self._store.post("outcome", "complete" if arrived == self._size else "broken")
        return self._store.wait_for("outcome") == "complete"

    def announce(self) -> None:
        """Arrive without waiting."""
        self._store.increment("arrivals")

    def is_complete(self) -> bool:
        return self._store.count("arrivals") == self._size


def polls(seconds: float, ranks: int) -> Iterator[float]:
    """Yield the time waited until it reaches `seconds`, pausing longer as it grows and the more `ranks` poll."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        yield waited
        time.sleep(min(poll_period(ranks), max(ranks * 5e-5, waited / 8)))


def poll_period(ranks: int) -> float:
    """Seconds between looks at the store, such that all ranks together look at most 512 times a second."""
    return max(_LONGEST_PAUSE, ranks / 512)


@contextmanager
def new_attempt() -> Iterator[None]:
    """Give all ranks a namespace that nobody has written to. The body must hold a broadcast from rank 0.

    A store can outlive an attempt, as torchrun's does. Its restart count will not do as a name, since each node counts
    only its own failures. So rank 0 draws the next number before the broadcast, and every rank reads it afterwards.
    """
    distributed = torch.distributed
    torch_store = distributed.distributed_c10d._get_default_store()
    if distributed.get_rank() == 0:
        torch_store.add(_ATTEMPTS, 1)
    yield
    _namespaces[distributed.group.WORLD] = f"attempt{torch_store.add(_ATTEMPTS, 0)}"


def attempt_store(part: str) -> Store:
    """Return one user's part of the current namespace. Before any `new_attempt`, the restart count must serve."""
    world = torch.distributed.group.WORLD
    if world not in _namespaces:
        _namespaces[world] = f"restart{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}.{next(_worlds)}"
    return Store(torch.distributed.distributed_c10d._get_default_store(), f"unstall/{_namespaces[world]}/{part}")
