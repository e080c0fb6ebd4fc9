"""Callbacks that may stop or checkpoint a job each broadcast a flag every step, and wait for it.

They put their questions here instead. One all-reduce carries them all, and is read a step later. The lag is fixed, so
every rank acts on the same step.

The all-reduce is made only where stock would have broadcast: at the step's last question. Anywhere else, a collective
of the program's could come before it on one rank and after it on another.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target, engine
from unstall.fixes.lightning import BATCH_END, LIGHTNING, RUN_STAGE, SOURCE, spans_several_ranks
from unstall.ranks.vote import Vote


@dataclass
class _Ballot:
    """One run's questions. Each is known by the id of the callback that asks it."""

    opinions: dict[Hashable, bool] = field(default_factory=dict)
    """This rank's, since the last all-reduce."""
    votes: dict[Hashable, Vote] = field(default_factory=dict)
    """The latest that carried each question."""
    latest_question: int | None = None
    closing_question: int | None = None
    """The last to be asked in the previous step."""
    is_cast_before_steps: bool = False


_ballots: WeakKeyDictionary[Any, _Ballot] = WeakKeyDictionary()


def can_vote(trainer: Any) -> bool:
    return trainer in _ballots


def spans_nccl_world(trainer: Any) -> bool:
    distributed = torch.distributed
    if trainer.strategy.root_device.type != "cuda" or not (distributed.is_available() and distributed.is_initialized()):
        return False
    # A single-device trainer may run on just one rank of someone else's process group.
    return distributed.get_backend() == "nccl" and distributed.get_world_size() == trainer.world_size


def any_rank_said_yes(trainer: Any, callback: Any, opinion: bool) -> bool:
    """Give this rank's opinion, and get the result of the last step's vote. Every rank must call it alike.

    Where `can_vote` is false, or with `vote_lag=0`, it waits for the result of a vote of its own.
    """
    question = id(callback)
    if not can_vote(trainer) and not spans_several_ranks(trainer):
        return opinion
    if not can_vote(trainer) or engine.settings.vote_lag == 0:
        return Vote({question: opinion}, trainer.strategy.root_device).carried(question)
    ballot = _ballots[trainer]
    last_vote = ballot.votes.get(question)
    ballot.opinions[question], ballot.latest_question = opinion, question
    # A new question may be the step's last, for all that we know, so it is cast at once.
    if not ballot.is_cast_before_steps and (last_vote is None or question == ballot.closing_question):
        _cast(trainer)
    return last_vote is not None and last_vote.carried(question)


def cast_before_step(trainer: Any) -> None:
    """Call before each step, in place of a broadcast that stock makes there. The last step's opinions then go here."""
    _ballots[trainer].is_cast_before_steps = True
    _cast(trainer)


def _cast(trainer: Any) -> None:
    ballot = _ballots[trainer]
    if ballot.opinions:
        ballot.votes |= dict.fromkeys(ballot.opinions, Vote(ballot.opinions, trainer.strategy.root_device))
        ballot.opinions = {}


def _on_batch_end(original: Callable[..., None], connector: Any) -> None:
    ballot = _ballots.get(connector.trainer)
    if ballot:
        ballot.closing_question = ballot.latest_question
    original(connector)


def _run_stage(original: Callable[..., Any], trainer: Any) -> Any:
    if spans_nccl_world(trainer):
        _ballots[trainer] = _Ballot()
    try:
        return original(trainer)
    finally:
        _ballots.pop(trainer, None)


PATCH = Patch(
    name="step_vote",
    layer="never_block",
    why="Each stop or checkpoint decision has a broadcast of its own every step.",
    does="Carries all stop and checkpoint decisions in one all-reduce, read a step later.",
    library=LIGHTNING,
    targets=(Target(BATCH_END, _on_batch_end), Target(RUN_STAGE, _run_stage)),
    upstream=f"{SOURCE}/pytorch/strategies/ddp.py#L292",
    drop_when="no other patch needs it",
)
