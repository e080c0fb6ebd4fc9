import os
import signal

import pytest
from packaging.version import Version

import unstall
from lightning_api import LambdaCallback, pl
from ranks import results
from toys import fit, fit_counting_syncs

pytestmark = pytest.mark.skipif(Version(pl.__version__) < Version("2.5.2"), reason="the broadcast came in 2.5.2")
DDP = {"devices": 2, "strategy": "ddp"}


def waits_with_and_without(rank):
    found = []
    for skip in ("sigterm", ""):
        unstall.apply(skip=skip)
        found.append(fit_counting_syncs(steps=15, warm_up_steps=12, **DDP)[1])  # DDP times its first ten steps
    return found


def test_each_step_waits_only_without_the_patch():
    assert results(waits_with_and_without, 2) == [[{"training_epoch_loop.py"}, set()]] * 2


def signalled(rank, ranks, step, schedule=None):
    def kill(trainer, *_):
        if rank in ranks and trainer.global_step == step:
            os.kill(os.getpid(), signal.SIGTERM)

    def save(trainer, module, error):
        trainer.save_checkpoint("on_exception.ckpt")  # a collective, so every rank must be here
        stopped.append((type(error).__name__, trainer.global_step))

    stopped = []
    unstall.apply()
    try:
        return fit(
            callbacks=[LambdaCallback(on_train_batch_start=kill, on_exception=save)], **DDP, **schedule or {}
        ).received_sigterm
    except SystemExit:
        return stopped


@pytest.mark.parametrize("ranks", [[0], [1], [0, 1]])
def test_a_signal_to_any_rank_stops_all_on_the_same_step(ranks):
    assert results(signalled, 2, ranks, 2) == [[("SIGTERMException", 4)]] * 2


def test_a_signal_just_before_validation_does_not_end_one_rank_alone():
    assert results(signalled, 2, [0], 2, {"validate": True, "val_check_interval": 3}) == [[("SIGTERMException", 4)]] * 2


def test_a_signal_in_the_last_step_lets_the_job_finish_and_is_still_reported():
    assert results(signalled, 2, [1], 5) == [False, True]
