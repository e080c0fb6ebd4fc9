"""Stock's syncs also keep the host from running far ahead of the device. With them gone, we need a limit.

Without one, queued collectives would pile up, and the host's step count would say little about the device's.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.run_ahead import RunAheadLimit
from unstall.engine import Patch, Target
from unstall.fixes.lightning import BATCH_END, LIGHTNING, SOURCE

_limits: WeakKeyDictionary[Any, RunAheadLimit] = WeakKeyDictionary()


def _on_batch_end(original: Callable[..., None], connector: Any) -> None:
    original(connector)
    device = connector.trainer.strategy.root_device
    if device.type == "cuda":
        _limits.setdefault(connector, RunAheadLimit()).end_step(device)


PATCH = Patch(
    name="run_ahead",
    layer="never_block",
    why="With no syncs, nothing keeps the host within two steps of the device.",
    library=LIGHTNING,
    targets=(Target(BATCH_END, _on_batch_end),),
    upstream=f"{SOURCE}/pytorch/loops/training_epoch_loop.py#L176",
    drop_when="Lightning bounds its own run-ahead",
)
