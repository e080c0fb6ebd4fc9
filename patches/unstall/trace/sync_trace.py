"""`unstall run --trace-syncs`: watch a few of Lightning's steady steps, then list the lines that waited."""

import atexit
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Settings, Target
from unstall.engine.patch_set import PatchSet
from unstall.fixes.lightning import LIGHTNING, RUN_STAGE, SOURCE
from unstall.messages import say
from unstall.trace.advice import usual_fix
from unstall.trace.sync_recorder import SyncRecorder

SWITCH = "UNSTALL_TRACE_SYNCS"
WARM_UP_STEPS = 3
TRACED_STEPS = 10  # NeMo logs every tenth step


class _Trace:
    def __init__(self) -> None:
        self._recorder = SyncRecorder()
        self._steps_seen = 0
        self._over = False

    def advance(self, original: Callable[..., Any], loop: Any, *args: Any, **kwargs: Any) -> Any:
        self._steps_seen += 1
        if self._over or self._steps_seen <= WARM_UP_STEPS or not torch.cuda.is_initialized():
            return original(loop, *args, **kwargs)
        with self._recorder.step():
            result = original(loop, *args, **kwargs)
        if self._recorder.steps == TRACED_STEPS:
            self._report(loop.trainer)
        return result

    def run_stage(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        atexit.unregister(self._report)
        if not self._over:
            atexit.register(self._report, trainer)  # the job may end before the trace does
        return original(trainer, *args, **kwargs)

    def _report(self, trainer: Any) -> None:
        self._over = True
        atexit.unregister(self._report)
        # The first and last pipeline stages differ; thousands of copies would help nobody.
        if trainer.global_rank in (0, trainer.world_size - 1):
            say(_as_text(self._recorder, trainer.global_rank), after_blank=True)


def _as_text(recorder: SyncRecorder, rank: int) -> str:
    if not recorder.steps:
        return f"no syncs were traced. That needs more than {WARM_UP_STEPS} training steps on a GPU."
    total = recorder.counts.total() / recorder.steps
    lines = [f"rank {rank} made {total:.1f} host syncs a step, over {recorder.steps} steady steps."]
    for site, count in recorder.counts.most_common():
        lines += [f"{count / recorder.steps:6.1f}  {site.file}:{site.line} ({site.kind})"]
        lines += [f"        {site.source}", f"        Fix: {usual_fix(site)}"]
    return "\n".join(lines)


def install() -> None:
    """In a patch set of its own, so that it also traces stock under UNSTALL=off."""
    trace = _Trace()
    patch = Patch(
        name="trace_syncs",
        why="Users cannot see which lines wait.",
        library=replace(LIGHTNING, versions=">=2.0"),
        targets=(
            Target(".loops.training_epoch_loop:_TrainingEpochLoop.advance", trace.advance),
            Target(RUN_STAGE, trace.run_stage),
        ),
        upstream=f"{SOURCE}/pytorch/loops/training_epoch_loop.py#L176",
        drop_when="never",
    )
    PatchSet(outermost=True).apply((patch,), Settings())
