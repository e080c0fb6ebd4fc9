"""Reads the node's sources in the background: once for a baseline, and then only when the job is checked."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from unstall.watch.machine.addresses import own_addresses
from unstall.watch.machine.infiniband import Ports
from unstall.watch.machine.nvml import Gpus

_WAIT_SECONDS = 0.5  # within the time that the ranks have to answer, so that a node's answer is never late for it
_STUCK_SECONDS = 3.0
_FRESH_SECONDS = 60.0


class _Source:
    """A sick driver may never return. Unlike `Bounded`, this keeps a late reading for the next check."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read
        self._thread: threading.Thread | None = None
        self._began = 0.0
        self._reading: tuple[float, Any] = (0.0, None)

    def begin(self) -> bool:
        """False if the last read is still under way."""
        if self._thread and self._thread.is_alive():
            return False
        self._began = time.monotonic()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        return True

    def result(self) -> Any:
        """Wait a moment for the read under way, and return the latest reading. None if there is no recent one."""
        if self._thread:
            self._thread.join(self._began + _WAIT_SECONDS - time.monotonic())
        read_at, value = self._reading
        return value if time.monotonic() - read_at < _FRESH_SECONDS else None

    @property
    def is_stuck(self) -> bool:
        return bool(self._thread and self._thread.is_alive()) and time.monotonic() - self._began > _STUCK_SECONDS

    def _run(self) -> None:
        with suppress(OSError):
            value = self._read()
            self._reading = (time.monotonic(), value)


class Probe:
    """For a node's monitor. No method waits for more than half a second, whatever the drivers do."""

    def __init__(self, ports: Ports, gpus: Gpus) -> None:
        self._bus_ids: set[str] = set()
        self._has_new_gpus = False
        self._sources = {
            "addresses": _Source(own_addresses),
            "InfiniBand": _Source(ports.look),
            "NVML": _Source(lambda: gpus.look(self._bus_ids) if self._bus_ids else {}),
        }
        self._sources["InfiniBand"].begin()

    def watch_gpus(self, bus_ids: set[str]) -> None:
        """Call it often: a rank can name its GPU only once it has initialised CUDA."""
        self._has_new_gpus |= bus_ids != self._bus_ids
        self._bus_ids = bus_ids
        if self._has_new_gpus and self._sources["NVML"].begin():
            self._has_new_gpus = False

    def begin_look(self) -> None:
        for source in self._sources.values():
            source.begin()

    def finish_look(self) -> dict[str, Any]:
        """Return the readings, as `monitor.machine_evidence` takes them."""
        readings = {name: source.result() for name, source in self._sources.items()}
        readings["stuck"] = [name for name, source in self._sources.items() if source.is_stuck]
        return {name: value for name, value in readings.items() if value}
