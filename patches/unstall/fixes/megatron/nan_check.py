"""`check_for_nan_in_grad` reads two flags back for each gradient bucket during backward, and raises on one rank.

We keep the flags on the device and all-reduce them once a step. Every rank reads the result a step later, and sooner
if a checkpoint or the end of training comes first, so bad weights are never saved.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target
from unstall.engine.fit import exists
from unstall.fixes.lightning import LIGHTNING
from unstall.fixes.megatron import SOURCE
from unstall.fixes.nemo import NEMO, NEMO_2
from unstall.fixes.reviewed import reviewed
from unstall.ranks.vote import Vote

_STRATEGY = "nemo.lightning.pytorch.strategies.megatron_strategy:MegatronStrategy"
_RERUN = "megatron.core.rerun_state_machine"
_GROUP = "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup"
_CHECK, _VALIDATE = f"{_GROUP}.check_grads", f"{_RERUN}:RerunStateMachine.validate_result"
_CHECKS_ONLY_FOR_RERUNS = ("b25ac7ea60c7",)  # in 0.10 and 0.11, a job without reruns neither waits nor raises


class _Checks:
    def __init__(self) -> None:
        self.bucket_norms: list[Any] = []
        self._last: tuple[Vote, int] | None = None  # with its step

    def end_step(self, step: int, device: Any) -> None:
        norms, self.bucket_norms = self.bucket_norms, []
        all_finite = torch.stack([norm.float() for norm in norms] or [torch.zeros((), device=device)]).isfinite().all()
        vote = Vote({"culprit": (~all_finite).int() * (torch.distributed.get_rank() + 1)}, device)
        self.raise_if_failed()  # a failure stays in place, so that a checkpoint on the way out is refused too
        self._last = vote, step

    def raise_if_failed(self) -> None:
        if self._last is None:
            return
        vote, step = self._last
        if vote.carried("culprit"):
            raise RuntimeError(
                f"Rank {vote.highest('culprit') - 1}, step {step}: found NaN or Inf in local grad norm "
                "in backward pass (check_for_nan_in_grad)"
            )


_checks: WeakKeyDictionary[Any, _Checks] = WeakKeyDictionary()
_collecting: _Checks | None = None  # not a context variable: backward runs on other threads


def _can_wait(strategy: Any) -> bool:
    """The same on every rank. The rerun machinery needs its answers at once."""
    config = strategy.ddp_config
    wanted = getattr(config, "check_for_nan_in_grad", False) and not getattr(config, "check_for_large_grads", False)
    rerun = sys.modules.get(_RERUN)  # from megatron-core 0.10
    return wanted and (rerun is None or rerun.get_rerun_state_machine().mode == rerun.RerunMode.DISABLED)


def _optimizer_step(original: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
    global _collecting
    if not _can_wait(strategy):
        return original(strategy, *args, **kwargs)
    step = strategy.trainer.global_step
    checks = _collecting = _checks.setdefault(strategy, _Checks())
    try:
        result = original(strategy, *args, **kwargs)
    finally:
        _collecting = None
    checks.end_step(step, strategy.root_device)
    return result


def _check_grads(original: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    if _collecting is None:
        return original(group, *args, **kwargs)
    _collecting.bucket_norms += [bucket.grad_data.norm(p=2) for bucket in group.buckets]


def _check_for_nan(original: Callable[..., None], group: Any) -> None:
    """megatron-core 0.9 lets an infinite norm pass."""
    if _collecting is None:
        return original(group)
    norms = (bucket.grad_data.norm(p=2) for bucket in group.buckets)
    _collecting.bucket_norms += [norm.nan_to_num(nan=math.nan) for norm in norms]


def _check_now(strategy: Any) -> None:
    if strategy in _checks:
        _checks[strategy].raise_if_failed()


def _save_checkpoint(original: Callable[..., None], strategy: Any, *args: Any, **kwargs: Any) -> None:
    _check_now(strategy)
    original(strategy, *args, **kwargs)


def _before_loop_hook(original: Callable[..., None], loop: Any) -> None:
    _check_now(loop.trainer.strategy)
    original(loop)


def _setup(original: Callable[..., None], strategy: Any, *args: Any, **kwargs: Any) -> None:
    _checks.pop(strategy, None)  # a new fit may have restored good weights
    original(strategy, *args, **kwargs)


def _strategy_uses(tree: str) -> bool:
    """NeMo 2.0 is built on `pytorch_lightning`, and later releases on `lightning.pytorch`."""
    module, _, name = _STRATEGY.partition(":")
    return any(base.__module__.startswith(f"{tree}.") for base in getattr(sys.modules[module], name, object).__mro__)


PATCH = Patch(
    name="nan_check",
    layer="never_block",
    why="`check_for_nan_in_grad` waits twice for each bucket during backward, and raises on one rank only.",
    does="Checks gradients for NaN on the device, and raises on every rank a step later.",
    library=NEMO,
    needed_in=NEMO_2,
    targets=(
        Target(f"{_GROUP}.start_grad_sync"),  # calls whichever of the next two this release has
        reviewed(_CHECK, _check_grads, only_if=lambda: exists(_CHECK)),
        reviewed(f"{_GROUP}.check_for_nan_in_grad", _check_for_nan, only_if=lambda: not exists(_CHECK)),
        reviewed(_VALIDATE, cured=_CHECKS_ONLY_FOR_RERUNS, only_if=lambda: _RERUN in sys.modules),
        Target(f"{_STRATEGY}.setup", _setup),
        Target(f"{_STRATEGY}.optimizer_step", _optimizer_step),
        Target(f"{_STRATEGY}.save_checkpoint", _save_checkpoint),
        *(
            Target(f"{tree}.loops.{hook}", _before_loop_hook, only_if=partial(_strategy_uses, tree))
            for tree in LIGHTNING.packages
            for hook in ("evaluation_loop:_EvaluationLoop.on_run_start", "fit_loop:_FitLoop.on_advance_end")
        ),
    ),
    upstream=f"{SOURCE}/distributed/param_and_grad_buffer.py#L185",
    drop_when="megatron-core checks on the device",
)
