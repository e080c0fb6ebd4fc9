"""The fault injector, on which the watchdog's tests and scores rest."""

import pytest
import torch

from injecting.callback import BATCH_PLACES, InjectingCallback
from injecting.injector import EVERY_RANK, Injector, Moment, fail_at


def steps_struck(declare, rank=1, **options):
    struck = []
    injector = Injector(declare(lambda at: struck.append(at.step)), **options)
    for step in (0, 1, 1, 2):
        for place in ("batch_start", "batch_end"):
            injector.reach(Moment(rank, step), place)
    return struck


def test_a_fault_strikes_once_on_its_rank_unless_it_repeats():
    assert steps_struck(lambda fault: fail_at(1, 1, fault)) == [1]
    assert steps_struck(lambda fault: fail_at(0, 1, fault)) == []
    assert steps_struck(lambda fault: fail_at(EVERY_RANK, 2, fault)) == [2]
    assert steps_struck(lambda fault: fail_at(1, 1, fault, repeats=True)) == [1, 1, 2]


def test_a_restarted_job_is_spared_only_if_the_fault_is_remembered(tmp_path):
    for remember, attempts in ((tmp_path, [[1], []]), (None, [[1], [1]])):
        assert [steps_struck(lambda fault: fail_at(1, 1, fault), remember=remember) for _ in range(2)] == attempts


def test_a_trainer_reaches_each_place_of_the_batch_in_the_declared_step():
    from faulting.jobs import Small
    from lightning_api import Trainer

    struck = []
    injections = [
        fail_at(0, 1, lambda at, place=place: struck.append((place, at.trainer.global_step)), place=place)
        for place in reversed(BATCH_PLACES)
    ]
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False)
    trainer = Trainer(accelerator="cpu", max_steps=3, callbacks=[InjectingCallback(*injections)], **quiet)
    trainer.fit(Small(), torch.utils.data.DataLoader(torch.ones(6, 4), batch_size=2))
    assert struck == list(zip(BATCH_PLACES, [1, 1, 1, 1, 2], strict=True))


def test_a_place_that_no_trainer_reaches_is_refused():
    with pytest.raises(ValueError, match="never reaches optimiser"):
        InjectingCallback(fail_at(0, 1, print, place="optimiser"))
