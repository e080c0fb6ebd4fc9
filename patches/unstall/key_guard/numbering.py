"""Numbers each group's collectives so that calls which pair up have the same number on every rank."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.lazy_torch import torch
from unstall.ranks.methods import NO_OPERATION, POINT_TO_POINT, Method


class Numbering:
    """Create it just after a collective that all ranks have made.

    It starts from torch's sequence number, which unlike our hook sees the calls that start in C++. On some backends
    that number also counts messages, in which ranks differ. So we subtract whatever it gains during those calls.
    """

    def __init__(self) -> None:
        groups = [group for group in list(torch.distributed.distributed_c10d._world.pg_map) if can_number(group)]
        self._subtracted = WeakKeyDictionary({group: group._get_sequence_number_for_group() for group in groups})
        self._paused_at: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._thread, self._lock = threading.get_ident(), threading.Lock()
        self.is_reliable = True
        """False once a message was sent from another thread, or raised: its gain cannot be told from other calls'."""

    def made(self, group: Any) -> int:
        """Return how many collectives this rank has issued in the group. Any thread may ask."""
        with self._lock:
            if group not in self._paused_at:
                return group._get_sequence_number_for_group() - self._subtracted.get(group, 0)
            if threading.get_ident() == self._thread:
                self.is_reliable = False
            return self._paused_at[group]

    def pause(self, args: tuple[Any, ...]) -> Callable[[Any], None]:
        """The hook's listener for the calls that `is_numbered` leaves out."""
        group = args[0]
        made = self._paused_at[group] = self.made(group)
        if threading.get_ident() != self._thread:
            self.is_reliable = False

        def resume(work: Any) -> None:
            with self._lock:
                self._subtracted[group] = group._get_sequence_number_for_group() - made
                self._paused_at.pop(group, None)

        return resume


def can_number(group: Any) -> bool:
    """Other backends keep no sequence number, and a group with two backends has two."""
    backend = torch.distributed.distributed_c10d._world.pg_map.get(group, ("",))[0]
    return isinstance(group, torch.distributed.ProcessGroup) and backend in ("nccl", "gloo") and group.size() > 1


def is_numbered(method: Method) -> bool:
    """gloo makes a monitored barrier out of messages."""
    return method.operation not in (POINT_TO_POINT, NO_OPERATION) and method.name != "monitored_barrier"
