"""Under Slurm, Lightning saves a checkpoint inside its handler for the requeue signal. So each rank starts the save's
collectives wherever the signal finds it, and a rank that gets no signal never does.

A signalled rank now only votes. When the vote is carried, every rank runs Lightning's handler after the same step.

Stock has no collective that the vote could stand in for, and ranks may differ in their batches and backward passes. So
the vote directly follows a reduction of the gradients that all ranks make together. Where there is none, we do not vote
and the signal acts as in stock: under DDP's Join, in which a rank that has run out of data only mimics DDP's own
collectives, with DDP on a subgroup, and with a strategy of the user's that we cannot tell to reduce at all.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target, engine
from unstall.fixes.lightning import CALLBACK_HOOKS, LIGHTNING, NEW_ATTEMPT, RUN_STAGE, SOURCE, spans_several_ranks
from unstall.fixes.reviewed import reviewed
from unstall.key_guard.numbering import can_number
from unstall.late_writes.user_code import is_users
from unstall.ranks.store import Barrier, Store, attempt_store
from unstall.ranks.vote import Vote

_CONNECTOR = ".trainer.connectors.signal_connector:_SignalConnector"
_GRANTED = object()  # in place of the frame, which Lightning's handler ignores
_SECONDS_TO_MEET_AT_THE_END = 5.0
_HOOKS = ("on_before_backward", "on_after_backward", "on_train_batch_end")


@dataclass
class _Request:
    """One run's requeue signal, from its arrival until all ranks act on it."""

    votes_after: Literal["backward", "optimizer_step"] | None
    """Where all ranks reduce their gradients together."""
    signalled: bool = False
    carried: bool = False
    last_vote: Vote | None = None
    calls_at_last_hook: int = 0


_requests: WeakKeyDictionary[Any, _Request] = WeakKeyDictionary()


def _register(original: Callable[..., None], connector: Any) -> None:
    trainer = connector.trainer
    if getattr(_cluster(trainer), "auto_requeue", False) and spans_several_ranks(trainer):
        _requests[trainer] = _Request(_where_ranks_meet(trainer.strategy))
    original(connector)


def _cluster(trainer: Any) -> Any:
    return trainer._accelerator_connector.cluster_environment


def _where_ranks_meet(strategy: Any) -> Literal["backward", "optimizer_step"] | None:
    is_ddp = isinstance(strategy.model, torch.nn.parallel.DistributedDataParallel)
    if is_ddp and strategy.model.require_backward_grad_sync:  # NeMo 1.x wraps its model, and switches that off
        group = strategy.model.process_group
        return "backward" if group.size() == strategy.world_size and can_number(group) else None
    # FSDP's, DeepSpeed's and NeMo's reduce by their own means. These two have no other means than DDP.
    built_on = next(cls for cls in type(strategy).__mro__ if not is_users(cls))
    return None if built_on.__name__ in ("DDPStrategy", "ParallelStrategy") else "optimizer_step"


def _can_vote(trainer: Any, request: _Request) -> bool:
    return request.votes_after is not None and not _is_under_join(trainer)


def _is_under_join(trainer: Any) -> bool:
    return bool(getattr(getattr(trainer.strategy.model, "_join_config", None), "enable", False))


def _on_signal(original: Callable[..., None], connector: Any, signum: int, frame: Any) -> None:
    request = _requests.get(connector.trainer)
    if request is None or frame is _GRANTED or not _can_vote(connector.trainer, request):
        return original(connector, signum, frame)
    request.signalled = True


def _call_callback_hooks(original: Callable[..., None], trainer: Any, hook_name: str, *args: Any, **named: Any) -> None:
    """The vote comes before the hooks that follow a reduction, since the program may make collectives in those."""
    request = _requests.get(trainer) if _requests and hook_name in _HOOKS else None
    if request and _is_under_join(trainer):
        request.carried |= request.signalled  # it came before the Join began
    elif request and _follows_a_reduction(trainer, request, hook_name):
        _vote(trainer, request)
    original(trainer, hook_name, *args, **named)


def _follows_a_reduction(trainer: Any, request: _Request, hook_name: str) -> bool:
    if request.votes_after == "optimizer_step":
        return hook_name == "on_train_batch_end" and not trainer.fit_loop._should_accumulate()
    if request.votes_after is None:
        return False
    # A backward pass that does not reach the model reduces nothing. torch's count of the group's calls shows that.
    model, before = trainer.strategy.model, request.calls_at_last_hook
    request.calls_at_last_hook = model.process_group._get_sequence_number_for_group()
    return hook_name == "on_after_backward" and model.require_backward_grad_sync and request.calls_at_last_hook > before


def _vote(trainer: Any, request: _Request) -> None:
    """On a GPU the result is read at the next vote, when it costs no wait."""
    device = trainer.strategy.root_device
    vote: Vote | None = Vote({"requeue": request.signalled}, device)
    if device.type == "cuda" and engine.settings.vote_lag:
        vote, request.last_vote = request.last_vote, vote
    request.carried |= vote is not None and vote.carried("requeue")


def _on_advance_end(original: Callable[..., None], loop: Any, *args: Any, **kwargs: Any) -> None:
    original(loop, *args, **kwargs)
    request = _requests.get(loop.trainer)
    if request and request.carried:
        _grant(loop.trainer, request)


def _run_stage(original: Callable[..., Any], trainer: Any) -> Any:
    request = _requests.get(trainer)
    if request is None:
        return original(trainer)
    store = attempt_store("requeue")  # now, since a trainer inside a callback would change the namespace
    result = original(trainer)
    if _any_was_signalled(trainer, request.signalled, store):
        _grant(trainer, request)
    del _requests[trainer]  # no vote follows, so a later signal acts as in stock
    return result


def _any_was_signalled(trainer: Any, signalled: bool, store: Store) -> bool:
    """Ask through the store, since a rank may end its run long before the rest. Then each answers for itself."""
    if trainer.state.fn == "predict":  # nothing keeps its ranks together, and the store's host may have gone
        return signalled
    with suppress(RuntimeError):
        store.increment("signalled", int(signalled))
        if Barrier(store, trainer.world_size).arrive(_SECONDS_TO_MEET_AT_THE_END):
            return store.count("signalled") > 0
    return signalled


def _grant(trainer: Any, request: _Request) -> None:
    trainer._signal_connector._slurm_sigusr_handler_fn(_cluster(trainer).requeue_signal, _GRANTED)
    request.signalled, request.carried, request.last_vote = False, False, None


PATCH = Patch(
    name="requeue",
    layer="remove_causes",
    why="Slurm's requeue signal starts a checkpoint in mid-step, and only on the ranks that it reaches.",
    does="Has all ranks act on Slurm's requeue signal after the same step.",
    library=LIGHTNING,
    targets=(
        reviewed(f"{_CONNECTOR}.register_signal_handlers", _register),
        reviewed(f"{_CONNECTOR}._slurm_sigusr_handler_fn", _on_signal),
        NEW_ATTEMPT,
        Target(CALLBACK_HOOKS, _call_callback_hooks),
        Target(".loops.training_epoch_loop:_TrainingEpochLoop.on_advance_end", _on_advance_end),
        Target(RUN_STAGE, _run_stage),
    ),
    upstream=f"{SOURCE}/pytorch/trainer/connectors/signal_connector.py#L69",
    drop_when="Lightning requeues at a step's end",
)
