"""Lightning pairs the ranks' logged values by the order of their collectives alone. If the keys differ, the job hangs,
or averages one key with another.

The collectives stay as they are. We tell `unstall.key_guard` which key each one reduces, and it raises on proof.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from unstall.engine import Patch, Target
from unstall.fixes.lightning import LIGHTNING, NEW_ATTEMPT, RUN, SETUP, spans_several_ranks
from unstall.fixes.reviewed import reviewed
from unstall.frames.owner import is_plumbing
from unstall.key_guard.comparison import describe_key
from unstall.key_guard.guard import KeyGuard, Reduction

_METRIC = ".trainer.connectors.logger_connector.result:_ResultMetric"


@dataclass
class _Run:
    """The outermost run on all ranks. Its guard also serves a trainer that runs inside one of its callbacks."""

    guard: KeyGuard
    known: set[tuple[str, str, int | None]] = field(default_factory=set)
    """The hook, name and dataloader of each value that the guard has been told of."""


_current: _Run | None = None


def _run(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    global _current
    outer, failed = _current, True
    try:
        result = original(trainer, *args, **kwargs)
        failed = False
        return result
    finally:
        if _current and _current is not outer:
            ending, _current = _current, outer
            ending.guard.close(failed)


def _call_setup_hook(original: Callable[..., None], trainer: Any) -> None:
    """All ranks have just broadcast `log_dir`, and none of the program's code has run since."""
    global _current
    if _current is None and spans_several_ranks(trainer):
        guard = KeyGuard(lambda: _describe_moment(trainer), uses_cuda=trainer.strategy.root_device.type == "cuda")
        _current = _Run(guard)
    original(trainer)


def _describe_moment(trainer: Any) -> str:
    return f"in {'training' if trainer.training else 'evaluation'} at step {trainer.global_step}"


def _pre_backward(original: Callable[..., None], strategy: Any, *args: Any, **kwargs: Any) -> None:
    """Under manual optimization a backward pass need not reach the model, so it promises no collective."""
    original(strategy, *args, **kwargs)
    model = strategy.model
    if (
        _current
        and getattr(model, "require_backward_grad_sync", False)
        and strategy.lightning_module.automatic_optimization
    ):
        _current.guard.before_gradients(model.process_group)


def _update(original: Callable[..., None], metric: Any, value: Any, batch_size: int) -> None:
    meta = metric.meta
    if _current is None or not _is_reduced(metric):
        return original(metric, value, batch_size)
    if (meta.fx, meta.name, meta.dataloader_idx) not in _current.known:
        _current.known.add((meta.fx, meta.name, meta.dataloader_idx))
        _current.guard.watch(meta.sync.group if metric.is_tensor else value.process_group)
        for level, is_logged in (("step", meta.on_step), ("epoch", meta.on_epoch)):
            if is_logged:
                _current.guard.add_key(_reduction(metric, level).key, _logging_site())
    _current.guard.reduce(_reduction(metric, "step"), original, metric, value, batch_size)


def _compute(original: Callable[..., Any], metric: Any) -> Any:
    if _current is None or not _is_reduced(metric):
        return original(metric)
    return _current.guard.reduce(_reduction(metric, "epoch"), original, metric)


def _is_reduced(metric: Any) -> bool:
    """A torchmetrics object decides that for itself."""
    return not metric.is_tensor or (metric.meta.sync.should and not metric.meta.sync.rank_zero_only)


def _reduction(metric: Any, level: str) -> Reduction:
    meta = metric.meta
    return Reduction(describe_key(meta.name, meta.dataloader_idx, level), meta.sync.op if metric.is_tensor else "")


def _logging_site() -> str:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and is_plumbing(str(frame.f_globals.get("__name__"))):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


PATCH = Patch(
    name="same_keys",
    layer="remove_causes",
    why="`sync_dist` keys that differ between ranks hang the job, or are averaged with each other.",
    does="Raises, with the key and the line, when ranks reduce different `sync_dist` keys.",
    library=LIGHTNING,
    targets=(
        reviewed(f"{_METRIC}.update", _update),
        reviewed(f"{_METRIC}.compute", _compute),
        NEW_ATTEMPT,
        Target(RUN, _run),
        Target(SETUP, _call_setup_hook),
        Target(".strategies.ddp:DDPStrategy.pre_backward", _pre_backward),
    ),
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/20946",
    drop_when="Lightning matches logged values by key",
)
