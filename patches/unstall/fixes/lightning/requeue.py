"""Under Slurm, Lightning saves a checkpoint inside its handler for the requeue signal. So each rank starts the save's
collectives wherever the signal finds it, and a rank that gets no signal never does.

A signalled rank now only votes. When the vote is carried, every rank runs Lightning's handler after the same step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target
from unstall.fixes.lightning import BATCH_END, LIGHTNING, RUN_STAGE, SOURCE, step_vote
from unstall.fixes.reviewed import reviewed

_CONNECTOR = ".trainer.connectors.signal_connector:_SignalConnector"
_GRANTED = object()  # in place of the frame, which Lightning's handler ignores


@dataclass
class _Request:
    signalled: bool = False
    carried: bool = False
    just_granted: bool = False
    """The vote that is read next was cast before the requeue."""


_requests: WeakKeyDictionary[Any, _Request] = WeakKeyDictionary()


def _register(original: Callable[..., None], connector: Any) -> None:
    trainer = connector.trainer
    if getattr(_cluster(trainer), "auto_requeue", False) and step_vote.spans_several_ranks(trainer):
        _requests[trainer] = _Request()
    original(connector)


def _cluster(trainer: Any) -> Any:
    return trainer._accelerator_connector.cluster_environment


def _on_signal(original: Callable[..., None], connector: Any, signum: int, frame: Any) -> None:
    request = _requests.get(connector.trainer)
    if request is None or frame is _GRANTED:
        return original(connector, signum, frame)
    request.signalled = True


def _on_batch_end(original: Callable[..., None], connector: Any) -> None:
    trainer = connector.trainer
    # Ranks may have unequal numbers of validation batches, so a signal there waits for the next training step.
    if (request := _requests.get(trainer)) and trainer.training:
        if step_vote.can_vote(trainer):
            carried = step_vote.any_rank_said_yes(trainer, request, request.signalled)
        else:
            carried = _vote_now(trainer, request)
        request.carried, request.just_granted = carried and not request.just_granted, False
    original(connector)


def _vote_now(trainer: Any, request: _Request) -> bool:
    """Waits for the result, which is free on the CPU and at the end of a run."""
    tally = torch.tensor([int(request.signalled)], device=trainer.strategy.root_device)
    torch.distributed.all_reduce(tally)
    return bool(tally)


def _on_advance_end(original: Callable[..., None], loop: Any, *args: Any, **kwargs: Any) -> None:
    original(loop, *args, **kwargs)
    if (request := _requests.get(loop.trainer)) and request.carried:
        _grant(loop.trainer, request)


def _run_stage(original: Callable[..., Any], trainer: Any) -> Any:
    result = original(trainer)
    if (request := _requests.get(trainer)) and _vote_now(trainer, request):
        _grant(trainer, request)
    return result


def _grant(trainer: Any, request: _Request) -> None:
    trainer._signal_connector._slurm_sigusr_handler_fn(_cluster(trainer).requeue_signal, _GRANTED)
    request.signalled, request.carried, request.just_granted = False, False, True


PATCH = Patch(
    name="requeue",
    layer="remove_causes",
    why="Slurm's requeue signal starts a checkpoint in mid-step, and only on the ranks that it reaches.",
    library=LIGHTNING,
    targets=(
        reviewed(f"{_CONNECTOR}.register_signal_handlers", _register),
        reviewed(f"{_CONNECTOR}._slurm_sigusr_handler_fn", _on_signal),
        Target(BATCH_END, _on_batch_end),
        Target(".loops.training_epoch_loop:_TrainingEpochLoop.on_advance_end", _on_advance_end),
        Target(RUN_STAGE, _run_stage),
    ),
    upstream=f"{SOURCE}/pytorch/trainer/connectors/signal_connector.py#L69",
    drop_when="Lightning requeues at a step's end",
    requires=(step_vote.PATCH,),
)
