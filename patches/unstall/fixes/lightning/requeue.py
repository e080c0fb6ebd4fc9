"""Under Slurm, Lightning saves a checkpoint inside its handler for the requeue signal. So each rank starts the save's
collectives wherever the signal finds it, and a rank that gets no signal never does.

A signalled rank now only votes. When the vote is carried, every rank runs Lightning's handler after the same step.

Stock has no collective that the vote could stand in for, and ranks may differ in their batches. So the vote directly
follows a reduction of the gradients, which all ranks make together. Under DDP's Join they do not: a rank that has run
out of data only mimics DDP's own collectives. There we do not vote, and the signal acts as in stock.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from unstall.engine import Patch, Target, engine
from unstall.fixes.lightning import BATCH_END, LIGHTNING, NEW_ATTEMPT, RUN_STAGE, SOURCE, spans_several_ranks
from unstall.fixes.reviewed import reviewed
from unstall.ranks.store import Barrier, Store, attempt_store
from unstall.ranks.vote import Vote

_CONNECTOR = ".trainer.connectors.signal_connector:_SignalConnector"
_GRANTED = object()  # in place of the frame, which Lightning's handler ignores
_SECONDS_TO_MEET_AT_THE_END = 5.0


@dataclass
class _Request:
    follows_ddp: bool
    """Whether DDP reduces the gradients. Otherwise the strategy does, in every optimizer step."""
    signalled: bool = False
    carried: bool = False
    last_vote: Vote | None = None


_requests: WeakKeyDictionary[Any, _Request] = WeakKeyDictionary()


def _register(original: Callable[..., None], connector: Any) -> None:
    trainer = connector.trainer
    if getattr(_cluster(trainer), "auto_requeue", False) and spans_several_ranks(trainer):
        _requests[trainer] = _Request(follows_ddp=_ddp_reduces(trainer))
    original(connector)


def _cluster(trainer: Any) -> Any:
    return trainer._accelerator_connector.cluster_environment


def _ddp_reduces(trainer: Any) -> bool:
    return bool(getattr(trainer.strategy.model, "require_backward_grad_sync", False))


def _is_under_join(trainer: Any) -> bool:
    return bool(getattr(getattr(trainer.strategy.model, "_join_config", None), "enable", False))


def _on_signal(original: Callable[..., None], connector: Any, signum: int, frame: Any) -> None:
    request = _requests.get(connector.trainer)
    if request is None or frame is _GRANTED or _is_under_join(connector.trainer):
        return original(connector, signum, frame)
    request.signalled = True


def _backward(original: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(strategy, *args, **kwargs)
    trainer = strategy.lightning_module.trainer
    request = _requests.get(trainer)
    if request and request.follows_ddp and _ddp_reduces(trainer) and not _is_under_join(trainer):
        _vote(trainer, request)
    return result


def _on_batch_end(original: Callable[..., None], connector: Any) -> None:
    trainer = connector.trainer
    request = _requests.get(trainer)
    if request and trainer.training:
        if _is_under_join(trainer):
            request.carried |= request.signalled  # it came before the Join began
        elif not request.follows_ddp and not trainer.fit_loop._should_accumulate():
            _vote(trainer, request)
    original(connector)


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
        Target(".strategies.strategy:Strategy.backward", _backward),
        Target(BATCH_END, _on_batch_end),
        Target(".loops.training_epoch_loop:_TrainingEpochLoop.on_advance_end", _on_advance_end),
        Target(RUN_STAGE, _run_stage),
    ),
    upstream=f"{SOURCE}/pytorch/trainer/connectors/signal_connector.py#L69",
    drop_when="Lightning requeues at a step's end",
)
