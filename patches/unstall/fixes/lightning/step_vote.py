"""Callbacks that may stop or checkpoint a job each broadcast a flag every step, and wait for it.

They put their questions here instead. One all-reduce at the end of the step carries them all, and is read a step
later. The lag is fixed, so every rank acts on the same step.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.lazy_torch import torch
from unstall.device.vote import Vote
from unstall.engine import Patch, Target, engine
from unstall.fixes.lightning import BATCH_END, LIGHTNING, RUN_STAGE, SOURCE


@dataclass
class _Ballot:
    opinions: dict[Hashable, bool] = field(default_factory=dict)
    last_vote: Vote | None = None


_ballots: WeakKeyDictionary[Any, _Ballot] = WeakKeyDictionary()


def can_vote(trainer: Any) -> bool:
    return trainer in _ballots


def spans_several_ranks(trainer: Any) -> bool:
    distributed = torch.distributed
    initialized = distributed.is_available() and distributed.is_initialized()
    return initialized and distributed.get_world_size() == trainer.world_size > 1


def spans_nccl_world(trainer: Any) -> bool:
    distributed = torch.distributed
    if trainer.strategy.root_device.type != "cuda" or not (distributed.is_available() and distributed.is_initialized()):
        return False
    # A single-device trainer may run on just one rank of someone else's process group.
    return distributed.get_backend() == "nccl" and distributed.get_world_size() == trainer.world_size


def any_rank_said_yes(trainer: Any, callback: Any, opinion: bool) -> bool:
    """Give this rank's opinion, and get the result of the last step's vote. Every rank must call it alike."""
    question = id(callback)
    if engine.settings.vote_lag == 0:
        return Vote({question: opinion}, trainer.strategy.root_device).carried(question)
    ballot = _ballots[trainer]
    ballot.opinions[question] = opinion
    return ballot.last_vote is not None and ballot.last_vote.carried(question)


def _cast(original: Callable[..., None], connector: Any) -> None:
    ballot = _ballots.get(connector.trainer)
    if ballot and ballot.opinions:
        ballot.last_vote = Vote(ballot.opinions, connector.trainer.strategy.root_device)
        ballot.opinions = {}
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
    library=LIGHTNING,
    targets=(Target(BATCH_END, _cast), Target(RUN_STAGE, _run_stage)),
    upstream=f"{SOURCE}/pytorch/strategies/ddp.py#L292",
    drop_when="no other patch needs it",
)
