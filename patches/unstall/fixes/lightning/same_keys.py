"""Lightning pairs the ranks' logged values by the order of their collectives alone. If the keys differ, the job hangs,
or averages one key with another.

The collectives stay as they are. Each rank expects to reduce what it did in earlier steps, and if so it goes ahead.
Before it reduces anything else, or passes a place where it expected to, it checks with its peers through the store.
That waits for their hosts, never for a device. A rank that differs thus never joins the collective, so no wrong value
is ever made.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.device.no_compile import keep_from_compiler
from unstall.device.responsive_sync import holds_the_gil, responsive
from unstall.engine import Patch, Target
from unstall.engine.binding import Binding, Slot
from unstall.fixes.lightning import CONNECTOR, LIGHTNING, RUN_STAGE, step_vote
from unstall.fixes.lightning._key_guard import KeyGuard
from unstall.fixes.lightning._roll_call import Members
from unstall.fixes.lightning._sides import name_ranks
from unstall.fixes.lightning._traffic import Traffic
from unstall.fixes.reviewed import reviewed
from unstall.watch.inside.collectives import DROPPED_IF_EMPTY, METHODS, POINT_TO_POINT, replace_methods

_METRIC = ".trainer.connectors.logger_connector.result:_ResultMetric"
# Each runs once a batch, before work whose collectives we cannot see: DDP's own, and those of smaller groups.
_BATCH_HOOKS = {f"on_{stage}_batch_{edge}" for stage in ("train", "validation", "test") for edge in ("start", "end")}
_OPTIMIZER_HOOKS = {"on_before_backward", "on_before_optimizer_step"}
_LIBRARIES = {"unstall", "pytorch_lightning", "lightning", "lightning_utilities", "torchmetrics", "torch"}


@dataclass
class _Run:
    guard: KeyGuard
    world: range
    thread: int = field(default_factory=threading.get_ident)
    sites: dict[tuple[str, str], str] = field(default_factory=dict)
    """By hook and key."""
    members: dict[Any, tuple[Members, str]] = field(default_factory=dict)
    """By process group, with their description."""
    reducing: tuple[Any, str] | None = None
    """The metadata of the logged value whose code is running, and "step" or "epoch"."""


_run: _Run | None = None


def _run_stage(original: Callable[..., Any], trainer: Any) -> Any:
    global _run
    if not step_vote.spans_several_ranks(trainer):
        return original(trainer)
    store = torch.distributed.distributed_c10d._get_default_store()
    prefix = f"unstall/keys/{trainer.strategy.broadcast(os.urandom(8).hex())}"  # a store can outlive a restart
    guard = KeyGuard(trainer, torch.distributed.PrefixStore(prefix, store), store.timeout.total_seconds())
    outer, _run, failed = _run, _Run(guard, range(trainer.world_size)), True
    bindings = [] if outer else _bind_to_torch(trainer)
    try:
        result = original(trainer)
        guard.start_loop(training=False)
        failed = False
        return result
    finally:
        _run = outer
        for binding in bindings:
            binding.undo()
        guard.roll_call.leave(failed)


def _bind_to_torch(trainer: Any) -> list[Binding]:
    bindings = replace_methods(_watched)
    if trainer.strategy.root_device.type == "cuda" and holds_the_gil():
        keep_from_compiler(responsive)
        bindings.append(Binding(Slot(torch.cuda, "synchronize"), Target("synchronize", substitute=responsive)))
    return bindings


def _guard_of(trainer: Any) -> KeyGuard | None:
    return _run.guard if _run and _run.guard.trainer is trainer else None


def _train_epoch(original: Callable[..., None], loop: Any) -> None:
    if guard := _guard_of(loop.trainer):
        guard.start_loop(training=True)
    original(loop)


def _evaluate(original: Callable[..., Any], loop: Any) -> Any:
    if not (guard := _guard_of(loop.trainer)):
        return original(loop)
    guard.start_loop(training=False)
    result = original(loop)
    guard.start_loop(training=loop.trainer.state.fn == "fit")
    return result


def _on_batch_start(original: Callable[..., None], connector: Any, *args: Any, **kwargs: Any) -> None:
    original(connector, *args, **kwargs)
    if guard := _guard_of(connector.trainer):
        guard.start_batch(connector.trainer._results.dataloader_idx or 0)


def _epoch_end_reached(original: Callable[..., None], connector: Any) -> None:
    if guard := _guard_of(connector.trainer):
        guard.end_batches()
    original(connector)


def _evaluation_epoch_end(original: Callable[..., None], connector: Any) -> None:
    if guard := _guard_of(connector.trainer):
        guard.end_dataloaders()
    original(connector)


def _call_hook(original: Callable[..., Any], trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
    result = original(trainer, hook_name, *args, **kwargs)
    if guard := _guard_of(trainer):
        # Under manual optimization ranks may differ in their backward passes, other than those that DDP reduces.
        if hook_name in _BATCH_HOOKS or (
            hook_name in _OPTIMIZER_HOOKS and trainer.lightning_module.automatic_optimization
        ):
            guard.pass_hook()
        if hook_name == "on_before_backward" and getattr(trainer.model, "require_backward_grad_sync", False):
            guard.pass_collective()
    return result


def _update(original: Callable[..., None], metric: Any, value: Any, batch_size: int) -> None:
    meta = metric.meta
    if _run is None or (metric.is_tensor and not meta.sync.should):
        return original(metric, value, batch_size)
    if meta.on_step or (meta.fx, meta.name) not in _run.sites:
        _run.sites[meta.fx, meta.name] = _logging_site()
    _reducing(_run, meta, "step", original, metric, value, batch_size)


def _compute(original: Callable[..., Any], metric: Any) -> Any:
    return original(metric) if _run is None else _reducing(_run, metric.meta, "epoch", original, metric)


def _reducing(run: _Run, meta: Any, level: str, function: Callable[..., Any], *args: Any) -> Any:
    run.reducing = meta, level
    try:
        return function(*args)
    finally:
        run.reducing = None


def _logging_site() -> str:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _watched(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    keep_from_compiler(_watched, _before_collective, Traffic.note)
    is_between_two, may_be_dropped = METHODS[name][0] == POINT_TO_POINT, name in DROPPED_IF_EMPTY

    @functools.wraps(original)
    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        if (run := _run) and not (may_be_dropped and args and args[0].numel() == 0):
            size = group.size()
            if not is_between_two and threading.get_ident() == run.thread:
                _before_collective(run, name, group, size, args)
            if is_between_two or size < len(run.world):
                run.guard.roll_call.traffic.note(group, name, args)
        return original(group, *args, **kwargs)

    return collective


def _before_collective(run: _Run, name: str, group: Any, size: int, args: tuple[Any, ...]) -> None:
    whole_world = size == len(run.world)
    if run.reducing is None or size == 1:
        if whole_world:
            run.guard.pass_collective()
        return
    if not (whole_world or group in run.members):
        ranks = torch.distributed.get_process_group_ranks(group)
        run.members[group] = tuple(ranks), f", among {name_ranks(ranks)}"
    (members, among), (meta, level) = run.members.get(group, (run.world, "")), run.reducing
    how = f"each {level}{among}"
    if name == "allreduce" and args and isinstance(args[0], list):
        how = f"{meta.sync.op} of {args[0][0].dtype}, {how}"
    if name != "barrier":
        run.reducing = None  # ranks that agree on this one agree on the rest
    key = repr(meta.name) + (f" of dataloader {meta.dataloader_idx}" if meta.dataloader_idx is not None else "")
    run.guard.reduce(members, key, how, run.sites.get((meta.fx, meta.name), "an earlier run's line"))
    if whole_world:
        run.guard.pass_collective(reducing=members)


PATCH = Patch(
    name="same_keys",
    layer="remove_causes",
    why="`sync_dist` keys that differ between ranks hang the job, or are averaged with each other.",
    library=LIGHTNING,
    targets=(
        reviewed(f"{_METRIC}.update", _update),
        reviewed(f"{_METRIC}.compute", _compute),
        Target(RUN_STAGE, _run_stage),
        Target(".loops.fit_loop:_FitLoop.advance", _train_epoch),
        Target(".loops.evaluation_loop:_EvaluationLoop.run", _evaluate),
        Target(f"{CONNECTOR}.on_batch_start", _on_batch_start),
        Target(f"{CONNECTOR}.epoch_end_reached", _epoch_end_reached),
        Target(f"{CONNECTOR}._evaluation_epoch_end", _evaluation_epoch_end),
        Target(".trainer.call:_call_lightning_module_hook", _call_hook),
    ),
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/20946",
    drop_when="Lightning matches logged values by key",
)
