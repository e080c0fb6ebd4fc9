"""From 2.5.2, Lightning starts each step by broadcasting rank 0's SIGTERM flag and waiting for it. Its signal handler
broadcasts too, wherever the rank happens to be.

A signalled rank now only votes. When the vote is carried every rank sets the flag, and Lightning's own check ends the
job on all of them after the same step.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from unstall.engine import Patch, Target
from unstall.fixes.lightning import BATCH_END, LIGHTNING, SOURCE, step_vote
from unstall.fixes.reviewed import reviewed

_signalled: WeakSet[Any] = WeakSet()


def _votes(trainer: Any) -> bool:
    return trainer.world_size > 1 and trainer.state.fn == "fit" and step_vote.can_vote(trainer)


def _broadcast(original: Callable[..., None], loop: Any) -> None:
    if not _votes(loop.trainer):
        return original(loop)
    step_vote.cast_before_step(loop.trainer)


def _on_signal(original: Callable[..., None], connector: Any, signum: int, frame: Any) -> None:
    trainer = connector.trainer
    if not _votes(trainer):
        return original(connector, signum, frame)
    if trainer not in _signalled:
        _signalled.add(trainer)
        if trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signum)  # pass it on to the ranks that this one started


def _on_batch_end(original: Callable[..., None], connector: Any) -> None:
    trainer = connector.trainer
    # Ranks may have unequal numbers of validation batches, so a signal there waits for the next training step.
    if _votes(trainer) and trainer.training:
        signals = trainer._signal_connector
        signals.received_sigterm |= step_vote.any_rank_said_yes(trainer, signals, trainer in _signalled)
    original(connector)


def _teardown(original: Callable[..., None], connector: Any) -> None:
    # A signal in the last step is never voted on, but the program can still ask about it.
    connector.received_sigterm |= connector.trainer in _signalled
    _signalled.discard(connector.trainer)
    original(connector)


PATCH = Patch(
    name="sigterm",
    layer="never_block",
    why="Every step of a multi-rank job waits for a broadcast of the SIGTERM flag.",
    does="Agrees on SIGTERM through the step's vote.",
    library=LIGHTNING,
    needed_in=">=2.5.2",
    targets=(
        reviewed(".loops.training_epoch_loop:_TrainingEpochLoop._broadcast_sigterm_tensor", _broadcast),
        reviewed(".loops.training_epoch_loop:_TrainingEpochLoop.on_advance_end"),
        reviewed(".trainer.connectors.signal_connector:_SignalConnector._sigterm_notifier_fn", _on_signal),
        Target(".trainer.connectors.signal_connector:_SignalConnector.teardown", _teardown),
        Target(BATCH_END, _on_batch_end),
    ),
    upstream=f"{SOURCE.replace('2.0.7', '2.6.6')}/pytorch/loops/training_epoch_loop.py#L259",
    drop_when="Lightning agrees on SIGTERM without blocking",
    requires=(step_vote.PATCH,),
)
