"""Stock's syncs also keep the host from running far ahead of the device. With them gone, we need a limit.

Without one, queued collectives would pile up, and the host's step count would say little about the device's.
With `run_ahead=0` the host waits at the end of each step, for code that leaned on those syncs.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.run_ahead import RunAheadLimit, wait_for_device
from unstall.engine import Patch, Target, engine
from unstall.fixes.lightning import BATCH_END, BATCH_END_HOOKS, CALLBACK_HOOKS, LIGHTNING, SOURCE

_limits: WeakKeyDictionary[Any, RunAheadLimit] = WeakKeyDictionary()


def _on_batch_end(original: Callable[..., None], connector: Any) -> None:
    original(connector)
    device = connector.trainer.strategy.root_device
    if device.type != "cuda":
        return
    if engine.settings.run_ahead:
        _limits.setdefault(connector, RunAheadLimit()).end_step(device)
    else:
        wait_for_device(device)


def _call_callback_hooks(original: Callable[..., None], trainer: Any, hook_name: str, *args: Any, **named: Any) -> None:
    """A hook for the batch's end may already reuse the step's buffers."""
    if not engine.settings.run_ahead and hook_name in BATCH_END_HOOKS and trainer.strategy.root_device.type == "cuda":
        wait_for_device(trainer.strategy.root_device)
    original(trainer, hook_name, *args, **named)


PATCH = Patch(
    name="run_ahead",
    layer="never_block",
    why="With no syncs, nothing keeps the host within two steps of the device.",
    does="Keeps the host within two steps of the device.",
    library=LIGHTNING,
    targets=(Target(BATCH_END, _on_batch_end), Target(CALLBACK_HOOKS, _call_callback_hooks)),
    upstream=f"{SOURCE}/pytorch/loops/training_epoch_loop.py#L176",
    drop_when="Lightning bounds its own run-ahead",
)
