"""With `sync_cuda`, NeMo's NamedTimer waits for the whole device at every start and stop.

We record an event on the current stream at each. The timer keeps the pair where it would keep a duration, and it
becomes a number when someone reads the timer. Work on other streams is neither awaited nor counted.
"""

from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.device.stream_timer import StreamInterval
from unstall.engine import Patch, Target
from unstall.fixes.nemo import NEMO, SOURCE
from unstall.fixes.reviewed import reviewed

_TIMER = "nemo.utils.timers:NamedTimer"


def begin_interval(timer: Any, name: str) -> None:
    """Time the running measurement on the stream."""
    if torch.cuda.is_initialized():
        timer.timers[name]["interval"] = StreamInterval()


def _without_sync(original: Callable[..., None], timer: Any, name: str) -> None:
    wanted, timer._sync_cuda = timer._sync_cuda, False
    try:
        original(timer, name)
    finally:
        timer._sync_cuda = wanted


def _start(original: Callable[..., None], timer: Any, name: str = "") -> None:
    _without_sync(original, timer, name)
    if timer._sync_cuda:
        begin_interval(timer, name)


def _stop(original: Callable[..., None], timer: Any, name: str = "") -> None:
    interval = timer.timers.get(name, {}).pop("interval", None)
    if interval is None:
        return original(timer, name)  # CUDA started after the timer did, or is not in use
    interval.stop()
    _without_sync(original, timer, name)
    durations = timer.timers[name]["dt"]
    # Finished intervals give up their events, so that a timer which nobody reads does not hoard them.
    durations[:] = [float(d) if isinstance(d, StreamInterval) and d.finished() else d for d in durations[:-1]]
    durations.append(interval)


def _reduction_fn(original: Callable[..., Any], timer: Any) -> Callable[[list[Any]], Any]:
    reduce = original(timer)
    return lambda durations: reduce([float(duration) for duration in durations])


PATCH = Patch(
    name="stream_timers",
    layer="never_block",
    why="A `sync_cuda` timer waits for the whole device at each start and stop.",
    does="Measures `sync_cuda` timers with CUDA events.",
    library=NEMO,
    targets=(
        reviewed(f"{_TIMER}.start", _start),
        reviewed(f"{_TIMER}.stop", _stop),
        Target(f"{_TIMER}._reduction_fn", _reduction_fn),
        reviewed(f"{_TIMER}.get"),
        reviewed(f"{_TIMER}.export"),
    ),
    upstream=f"{SOURCE}/utils/timers.py#L96",
    drop_when="NamedTimer uses CUDA events",
)
