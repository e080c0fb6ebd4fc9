"""The main job, stock against patched. Most tests share one pair of runs."""

import os
import shutil
import signal
import zipfile
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nullgpu
from comparisons import assert_same_numbers, validation_waiting_files, waiting_files
from gpt_jobs import SHORT, attempt, checkpoints, train
from lightning_api import Callback
from toys import StuckDevice


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    stock, stock_reached = train(folder / "stock", callbacks=[StuckDevice(11, 5)], UNSTALL="off")
    patched, reached = train(folder / "patched", callbacks=[StuckDevice(11, 100, nullgpu.finish_queued_work)])
    return SimpleNamespace(folder=folder, stock=stock, patched=patched, stock_reached=stock_reached, reached=reached)


def test_the_loss_falls_and_validation_runs(runs):
    training, validation = runs.patched[0].series("reduced_train_loss"), runs.patched[0].series("val_loss")
    assert (len(training), len(validation)) == (16, 2)
    assert training[-1] < training[0] - 1
    assert validation[1] < validation[0] < training[0]


def test_numbers_are_stocks(runs):
    assert_same_numbers(runs.stock, runs.patched)


def test_stock_waits_at_every_known_site_and_patched_nowhere(runs):
    known = {"module.py", "apply_func.py", "timers.py", "ddp.py", "preemption.py", "clip_grads.py"}
    assert [waiting_files(rank) for rank in runs.stock] == [known] * 4
    assert [rank.syncs_per_step() for rank in runs.patched] == [0] * 4


def test_validation_batches_do_not_wait_either(runs):
    assert all("timers.py" in validation_waiting_files(rank) for rank in runs.stock)
    assert [validation_waiting_files(rank) for rank in runs.patched] == [set()] * 4


def test_with_the_device_stuck_every_host_reaches_the_next_optimizer_step(runs):
    assert runs.stock_reached == [[[]]] * 4
    assert runs.reached == [[[0, 1]]] * 4


def test_tensorboard_has_every_value_under_its_own_step(runs):
    events = EventAccumulator(str(runs.folder / "patched" / "results")).Reload()
    for name in ("reduced_train_loss", "lr", "consumed_samples", "grad_norm", "train_step_timing in s"):
        assert [event.step for event in events.Scalars(name)] == list(range(16))
    assert [event.value for event in events.Scalars("reduced_train_loss")] == runs.stock[0].series("reduced_train_loss")


def test_checkpoints_have_stocks_names_and_nothing_of_ours(runs):
    names = checkpoints(runs.folder / "patched")
    assert len(names) == 8
    assert names == checkpoints(runs.folder / "stock")
    with zipfile.ZipFile(runs.folder / "patched" / "results" / "checkpoints" / names[0]) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    assert b"optimizer_states" in pickled
    assert b"unstall" not in pickled.replace(os.fsencode(runs.folder), b"")


def test_each_resumes_from_the_others_checkpoint(runs):
    resumed = []
    for source, switch in (("patched", "off"), ("stock", "on")):
        folder = shutil.copytree(runs.folder / source, runs.folder / f"from_{source}")
        overrides = ["exp_manager.resume_if_exists=true", "trainer.max_steps=19"]
        resumed.append(train(folder, overrides, UNSTALL=switch)[0])
    assert resumed[0][0].series("consumed_samples") == [136, 144, 152]
    assert_same_numbers(*resumed)


class Preempt(Callback):
    def on_train_batch_start(self, trainer, *args):
        if (trainer.global_rank, trainer.global_step) == (2, 2):
            os.kill(os.getpid(), signal.SIGTERM)


def test_sigterm_to_one_rank_gives_a_checkpoint_and_a_clean_stop(tmp_path):
    outcomes = attempt(tmp_path / "job", SHORT, callbacks=[Preempt()])
    assert [outcome.exit_code for outcome in outcomes] == [0] * 4
    assert len(checkpoints(tmp_path / "job", "*-step=4-consumed_samples=32.0-last.ckpt")) == 4


@pytest.mark.slow
def test_max_time_per_run_stops_the_job_with_a_checkpoint(tmp_path):
    limit = ["trainer.max_time=null", "+exp_manager.max_time_per_run=00:00:00:01"]
    records, _ = train(tmp_path / "job", limit, callbacks=[StuckDevice(0, 1.5)])
    (steps,) = {len(rank.series("lr")) for rank in records}
    assert steps < 8
    assert len(checkpoints(tmp_path / "job", "*-last.ckpt")) == 4
