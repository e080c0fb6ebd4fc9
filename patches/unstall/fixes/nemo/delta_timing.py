"""With `sync_cuda`, DeltaTimingCallback waits for the whole device after each batch, to print the time since the last.

We time the same stretch with events on the current stream, and print the same line a batch later.
"""

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.lazy_torch import torch
from unstall.device.stream_timer import StreamInterval
from unstall.engine import Patch
from unstall.fixes.lightning import logger_queue
from unstall.fixes.nemo import NEMO, SOURCE_2
from unstall.fixes.reviewed import reviewed

_MODULE = "nemo.utils.exp_manager"
_running: WeakKeyDictionary[Any, dict[str, StreamInterval]] = WeakKeyDictionary()


def _on_epoch_start(original: Callable[..., None], callback: Any, name: str, trainer: Any, pl_module: Any) -> None:
    intervals = _running.setdefault(callback, {})
    if callback._sync_cuda and torch.cuda.is_initialized() and logger_queue.is_active(trainer):
        callback.timers[name]["step"] = 0
        intervals[name] = StreamInterval()
    else:
        intervals.pop(name, None)
        original(callback, name, trainer, pl_module)


def _on_batch_end(original: Callable[..., None], callback: Any, name: str, trainer: Any, pl_module: Any) -> None:
    intervals = _running.get(callback, {})
    if name not in intervals:
        return original(callback, name, trainer, pl_module)
    interval, step = intervals[name], callback.timers[name]["step"]
    interval.stop()
    intervals[name], callback.timers[name]["step"] = StreamInterval(), step + 1
    log = sys.modules[_MODULE].logging.info
    logger_queue.print_later(trainer, callback, {}, lambda _: log(f"Step {step}: {name} in s={float(interval)}"))


PATCH = Patch(
    name="delta_timing",
    layer="never_block",
    why="`DeltaTimingCallback` with `sync_cuda` waits for the whole device after each batch.",
    does="Times `DeltaTimingCallback`'s steps with CUDA events.",
    library=NEMO,
    needed_in=">=2.1",
    targets=(
        reviewed(f"{_MODULE}:DeltaTimingCallback._on_epoch_start", _on_epoch_start),
        reviewed(f"{_MODULE}:DeltaTimingCallback._on_batch_end", _on_batch_end),
    ),
    upstream=f"{SOURCE_2}/utils/exp_manager.py#L446",
    drop_when="it uses CUDA events",
    requires=(logger_queue.PATCH,),
)
