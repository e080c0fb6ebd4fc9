"""Making a CUDA context on a GPU waits for that GPU's work. If the work is a peer's collective, which waits for this
rank, neither moves again. torch's legacy profiler did so; `torch.load` without `map_location` and a stray `cuda:0`
still do.

We ask the driver which GPUs have a context of this process, which neither makes one nor waits, and report it.
"""

from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target
from unstall.fixes.lightning import BATCH_END, LIGHTNING, RUN_STAGE
from unstall.messages import warn

_reported: set[int] = set()


def _report(trainer: Any, when: str) -> None:
    mine = trainer.strategy.root_device
    if mine.type != "cuda" or trainer.world_size == 1:
        return
    for device in getattr(trainer.strategy, "parallel_devices", None) or ():
        if device != mine and device.index not in _reported and torch._C._cuda_hasPrimaryContext(device.index):
            _reported.add(device.index)
            warn(
                f"rank {trainer.global_rank} runs on {mine}, but {when} it also made a CUDA context "
                f"on {device}, another rank's GPU. That takes memory there, and can deadlock with that rank's "
                "collectives. Look for torch.load without map_location, a fixed device index, CUDA use before the "
                "device is set or in a new thread, or a profiler that visits every GPU."
            )


def _run_stage(original: Callable[..., Any], trainer: Any) -> Any:
    _report(trainer, "during set-up")
    return original(trainer)


def _on_batch_end(original: Callable[..., None], connector: Any) -> None:
    original(connector)
    _report(connector.trainer, f"by step {connector.trainer.global_step}")


PATCH = Patch(
    name="foreign_context",
    layer="remove_causes",
    why="Nothing reports a rank that makes a CUDA context on another rank's GPU, which can deadlock.",
    does="Warns of a rank with a CUDA context on another rank's GPU.",
    library=LIGHTNING,
    targets=(Target(RUN_STAGE, _run_stage), Target(BATCH_END, _on_batch_end)),
    upstream="https://github.com/pytorch/pytorch/issues/48987",
    drop_when="launchers show each rank only its own GPU",
)
