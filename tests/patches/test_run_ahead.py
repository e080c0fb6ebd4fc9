import subprocess
import sys
from pathlib import Path

import pytest
import torch

import unstall
from lightning_api import LambdaCallback
from probe import RecordingLogger
from toys import StuckDevice, Toy, fit, occupy


def optimizer_steps_reached(**settings):
    stuck = StuckDevice(step=2, seconds=2)
    fit(callbacks=[stuck], **settings)
    return stuck.reached


@pytest.mark.portable
def test_stock_never_leaves_the_stuck_step():
    assert optimizer_steps_reached() == [0]


@pytest.mark.portable
def test_patched_reaches_the_next_optimizer_step_and_no_further():
    unstall.apply()
    assert optimizer_steps_reached() == [0, 1]


@pytest.mark.portable
@pytest.mark.parametrize(("skip", "reached"), [(["run_ahead"], [0, 1, 2, 3]), ([], [0, 1])])
def test_with_no_logger_only_the_limit_holds_the_host_back(skip, reached):
    unstall.apply(skip=skip)
    assert optimizer_steps_reached(logger=False) == reached


@pytest.mark.portable
@pytest.mark.parametrize(("run_ahead", "idle"), [(1, False), (0, True)])
def test_with_no_run_ahead_every_stream_is_idle_at_a_steps_end_and_at_the_next_ones_start(run_ahead, idle):
    side_stream, work, found_idle = torch.cuda.Stream(), [], []

    def look_then_work(*_):
        if work:
            found_idle.append(work[-1].query())
        with torch.cuda.stream(side_stream):
            work.append(occupy(0.3))

    unstall.apply(run_ahead=run_ahead)
    hooks = LambdaCallback(on_train_batch_start=look_then_work, on_train_batch_end=look_then_work)
    fit(Toy(), [hooks], steps=2, logger=False)
    torch.cuda.synchronize()
    assert len(found_idle) == 3
    assert all(found_idle) == idle


def test_with_no_run_ahead_the_loggers_are_never_behind(monkeypatch):
    monkeypatch.setenv("UNSTALL_RUN_AHEAD", "0")
    logger, counts = RecordingLogger(), []
    writes = logger.writes  # so that we do not ask the logger
    unstall.apply()
    fit(callbacks=[LambdaCallback(on_train_batch_start=lambda *_: counts.append(len(writes)))], logger=logger, steps=3)
    assert counts == [0, 1, 2]


def test_the_flag_reaches_the_job_and_a_bad_value_is_refused(plain_environment):
    def run(value):
        code = "import unstall.engine; unstall.apply(run_ahead=1); print(unstall.engine.engine.settings.run_ahead)"
        command = [
            Path(sys.executable).with_name("unstall"),
            "run",
            "--run-ahead",
            value,
            "--",
            sys.executable,
            "-c",
            code,
        ]
        return subprocess.run(command, env=plain_environment, capture_output=True, text=True)

    assert run("0").stdout == "0\n"
    assert "--run-ahead is '2'. Use 1" in run("2").stderr
