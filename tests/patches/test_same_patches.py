import importlib
import os
from datetime import timedelta

import pytest
import torch

import unstall
from lightning_api import Timer
from ranks import launch, results
from toys import fit
from unstall.errors import RanksDisagree
from unstall.ranks import store


def fit_with_an_odd_rank(rank, environment, arguments, skip=()):
    os.environ.update(environment if rank == 1 else {})
    unstall.apply(skip=skip, **arguments if rank == 1 else {})
    fit(callbacks=[Timer(timedelta(days=1))], devices=2, strategy="ddp")


@pytest.mark.parametrize(
    ("environment", "arguments", "named"),
    [
        ({"UNSTALL_SKIP": "time_limit"}, {}, "rank 1 has all but time_limit"),
        ({"UNSTALL": "off"}, {}, "rank 1 has no patches"),
        ({}, {"vote_lag": 0}, "rank 1 has all patches with vote_lag=0"),
    ],
)
def test_a_rank_that_differs_is_an_error_at_start_up(environment, arguments, named):
    outcomes = launch(fit_with_an_odd_rank, 2, environment, arguments)
    assert all(outcome.exit_code for outcome in outcomes)
    assert named in outcomes[0].output


def blamed(rank):
    unstall.apply(skip=["time_limit"] if rank == 0 else [])
    with pytest.raises(RanksDisagree, match=r"rank 0 has all but time_limit.*ranks 1-2 have all patches") as error:
        fit(accelerator="cpu", devices=3, strategy="ddp")
    torch.distributed.barrier()
    return error.value.kind, error.value.suspect_ranks


def test_every_rank_blames_the_minority():
    assert results(blamed, 3) == [("op_mismatch", [0])] * 3


def test_without_the_check_the_ranks_issue_different_collectives():
    outcomes = launch(fit_with_an_odd_rank, 2, {"UNSTALL_SKIP": "time_limit"}, {}, ["same_patches"])
    assert "but rank 1 called Broadcast" in outcomes[0].output  # where NCCL would hang, nullgpu says so


def fit_after_a_failed_attempt(rank):
    """A new process starts with a fresh count of its own runs, but the store is the old one."""
    unstall.apply(skip=["time_limit"] if rank == 0 else [])
    with pytest.raises(RanksDisagree):
        fit(accelerator="cpu", devices=2, strategy="ddp")
    torch.distributed.barrier()
    unstall.revert()
    importlib.reload(store)
    unstall.apply()
    return fit(accelerator="cpu", devices=2, strategy="ddp").global_step


def test_an_earlier_attempts_answer_is_not_met_again():
    assert results(fit_after_a_failed_attempt, 2) == [6, 6]
