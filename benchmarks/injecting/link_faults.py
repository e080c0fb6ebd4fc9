"""Faults of an InfiniBand connection, decided by the loaded libnccl's own transport over the loopback fabric.

Their tie to the emulated collectives is injected.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ib_connection import LIMIT, CannotProbe, Connection
from injecting.injector import Moment
from nullgpu import control
from unstall.nccl import library


def _connect(fabric: Path) -> Connection:
    nccl = library.loaded()
    if nccl is None:
        raise CannotProbe("this torch has loaded no shared libnccl.")
    return Connection(nccl.path, fabric)


@dataclass(frozen=True)
class NearTheSendLimit:
    """From now on, each collective needs one real send, on a connection that is `sends_left` short of 2^31."""

    fabric: Path
    sends_left: int
    on_send: Callable[[int], object]
    """Is told how many sends have gone through."""

    def __call__(self, at: Moment) -> None:
        connection, stalled = _connect(self.fabric), False
        connection.age(LIMIT - self.sends_left)
        self.on_send(connection.sends)

        def deliver() -> bool:
            nonlocal stalled
            stalled = stalled or not connection.send(1)  # the receive stays posted, as it would for real
            self.on_send(connection.sends)
            return not stalled

        control.set_network(deliver)


@dataclass(frozen=True)
class FailASend:
    """The sender's side of a dead link: NCCL's own warning becomes its last. Cut the ring at the receiver too."""

    fabric: Path

    def __call__(self, at: Moment) -> None:
        connection = _connect(self.fabric)
        if not connection.break_link():
            raise CannotProbe("its transport did not notice the broken link.")
        control.set_nccl_warning(connection.last_warning())
