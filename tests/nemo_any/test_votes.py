"""step_vote, time_limit, timed_checkpoint and preemption, on two ranks."""

import multiprocessing
import os
import signal
import subprocess
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from nemo.utils.callbacks.preemption import PreemptionCallback
from nemo.utils.exp_manager import StatelessTimer

import unstall
from lightning_api import LambdaCallback, ModelCheckpoint, Timer
from ranks import results
from toys import fit, fit_counting_syncs

DDP = {"devices": 2, "strategy": "ddp", "enable_checkpointing": True}
DAY = timedelta(days=1)
SETTINGS = {"stock": None, "patched": {}, "at_once": {"vote_lag": 0}, "no_stop_signal": {"skip": ["stop_signal"]}}


def during_third_step(action):
    return LambdaCallback(on_train_batch_start=lambda trainer, *_: action() if trainer.global_step == 2 else None)


def saved_steps(folder):
    torch.distributed.barrier()  # in Lightning 2.0.7, the other ranks do not wait for rank 0 to write
    return sorted(torch.load(path, map_location="cpu")["global_step"] for path in Path(folder).glob("*.ckpt"))


def time_runs_out(rank, folder, timer_class=Timer, on_rank=0):
    timer = timer_class(DAY)
    expire = during_third_step(lambda: setattr(timer, "_offset", 1e6 * (rank == on_rank)))
    return fit(callbacks=[expire, timer, Saver(folder)], steps=8, **DDP).global_step


def time_per_run_runs_out(rank, folder):
    return time_runs_out(rank, folder, StatelessTimer)


def only_rank_ones_clock_runs_out(rank, folder):
    return time_runs_out(rank, folder, on_rank=1)


def checkpoint_falls_due(rank, folder):
    saver = ModelCheckpoint(folder, train_time_interval=DAY, save_top_k=-1)
    age = during_third_step(lambda: setattr(saver, "_last_time_checked", saver._last_time_checked - 1e6))
    fit(callbacks=[age, saver], steps=8, **DDP)
    return saved_steps(folder)


class Saver(ModelCheckpoint):
    """Saves only when asked to."""

    def on_train_epoch_end(self, *args):
        pass


def checkpoint_always_due(rank, folder):
    fit(
        callbacks=[ModelCheckpoint(folder, train_time_interval=timedelta(microseconds=1), save_top_k=-1)],
        steps=4,
        **DDP,
    )
    return saved_steps(folder)


def until_exit(folder, kill, **settings):
    saver = Saver(folder, save_last=True)
    try:
        fit(callbacks=[kill, saver, PreemptionCallback(saver)], steps=8, **DDP, **settings)
    except SystemExit as stop:
        return stop.code, saved_steps(folder)
    return "ignored"


def preempted_in_the_sanity_check(rank, folder):
    kill = LambdaCallback(on_sanity_check_start=lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    return until_exit(folder, kill, validate=True, num_sanity_val_steps=2)


def preempted_with_its_workers(rank, folder):
    def signal_everyone():
        workers = [child.pid for child in multiprocessing.active_children()]
        assert workers
        subprocess.run(["sh", "-c", 'kill "$@"', "sh", *map(str, [*workers, os.getpid()])], check=True)
        time.sleep(1)

    multiprocessing.set_start_method("fork", force=True)
    try:
        return until_exit(folder, during_third_step(signal_everyone), workers=1)
    except RuntimeError as error:
        return "worker died" if "DataLoader worker" in str(error) else error


def preempted(rank, folder, on_rank=0, signals=1):
    kill = during_third_step(lambda: [os.kill(os.getpid(), signal.SIGTERM) for _ in range(signals * (rank == on_rank))])
    return until_exit(folder, kill)


def rank_one_preempted(rank, folder):
    return preempted(rank, folder, on_rank=1)


def preempted_twice(rank, folder):
    return preempted(rank, folder, signals=2)


def under_each(rank, scenario, names):
    found = []
    for name in names:
        unstall.revert()
        if SETTINGS[name] is not None:
            unstall.apply(**SETTINGS[name])
        found.append(scenario(rank, name))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        (time_runs_out, {"stock": 3, "patched": 4, "at_once": 3}),
        (time_per_run_runs_out, {"stock": 3, "patched": 4, "at_once": 3}),
        (only_rank_ones_clock_runs_out, {"stock": 8, "patched": 8}),
        (checkpoint_falls_due, {"stock": [3], "patched": [4], "at_once": [3]}),
        (preempted, {"stock": (0, [3]), "patched": (0, [4]), "at_once": (0, [3])}),
        (rank_one_preempted, {"stock": "ignored", "patched": (0, [4]), "at_once": (0, [3])}),
        (checkpoint_always_due, {"stock": [1, 2, 3, 4], "patched": [2, 3, 4]}),
        (preempted_in_the_sanity_check, {"no_stop_signal": (None, []), "patched": (0, [2])}),
        (preempted_with_its_workers, {"patched": (0, [4]), "no_stop_signal": "worker died"}),
        (preempted_twice, {"patched": (0, [4])}),
    ],
    ids=lambda value: getattr(value, "__name__", "steps"),
)
def test_all_ranks_act_on_the_same_step(scenario, expected):
    assert results(under_each, 2, scenario, list(expected)) == [list(expected.values())] * 2


class EndsItsOwnProgram(torch.utils.data.IterableDataset):
    def __iter__(self):
        program = subprocess.Popen(["sleep", "30"])
        program.terminate()
        yield program.wait()


def use_a_worker_during_fit(rank):
    def look(*_):
        batches = iter(torch.utils.data.DataLoader(EndsItsOwnProgram(), num_workers=1, multiprocessing_context="fork"))
        program_exit_code, (worker,) = next(batches).item(), batches._workers
        worker.terminate()
        worker.join()
        found.append((program_exit_code, worker.exitcode))

    found, saver = [], Saver()
    unstall.apply()
    fit(callbacks=[LambdaCallback(on_train_start=look), saver, PreemptionCallback(saver)], steps=1, **DDP)
    return found


def test_a_shielded_worker_and_its_programs_can_still_be_ended():
    assert results(use_a_worker_during_fit, 2) == [[(-signal.SIGTERM, 0)]] * 2


def syncs_and_collectives(rank):
    found = {}
    for skip in ("", "time_limit", "timed_checkpoint", "preemption", "step_vote"):
        unstall.apply(skip=skip)
        saver, calls = Saver(train_time_interval=DAY), []
        spy = mock.Mock(wraps=torch.distributed.all_reduce)
        count = LambdaCallback(on_train_batch_start=lambda *_, spy=spy, calls=calls: calls.append(spy.call_count))
        with mock.patch("torch.distributed.all_reduce", spy):
            callbacks = [count, Timer(DAY), saver, PreemptionCallback(saver)]
            # DDP times its first ten steps with events, and waits for them.
            _, files = fit_counting_syncs(callbacks=callbacks, steps=15, warm_up_steps=12, **DDP)
        found[skip] = files, calls[-1] - calls[-2]
    return found


def test_three_waiting_broadcasts_become_one_vote():
    expected = {
        "": (set(), 1),
        "time_limit": ({"ddp.py"}, 1),
        "timed_checkpoint": ({"ddp.py"}, 1),
        "preemption": ({"preemption.py"}, 1),
        "step_vote": ({"ddp.py", "preemption.py"}, 0),
    }
    assert results(syncs_and_collectives, 2) == [expected] * 2


class StopFileTimer(Timer):
    def _check_time_remaining(self, trainer):
        trainer.should_stop = trainer.global_step == 2


def stop_by_own_check(rank):
    unstall.apply()
    return fit(callbacks=[StopFileTimer(DAY)], **DDP).global_step


def test_a_timer_with_a_check_of_its_own_still_runs_it():
    assert results(stop_by_own_check, 2) == [2, 2]
