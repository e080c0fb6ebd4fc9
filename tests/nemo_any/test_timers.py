"""stream_timers and step_timing."""

import pytest
import torch
from nemo.utils import exp_manager
from nemo.utils.exp_manager import TimingCallback
from nemo.utils.timers import NamedTimer

import stack
import unstall
from lightning_api import LambdaCallback
from toys import Toy, fit, fit_counting_syncs, occupy

METRIC = "train_step_timing in s"


def time_beside_a_busy_stream():
    """Whether the other stream outlasted the timer, and the reading."""
    timer = NamedTimer(sync_cuda=True)
    torch.cuda.synchronize()
    timer.start("work")
    with torch.cuda.stream(torch.cuda.Stream()):
        other_stream_freed = occupy(3)
    occupy(0.1)
    timer.stop("work")
    seconds = timer["work"]
    outlasted = not other_stream_freed.query()
    torch.cuda.synchronize()
    return outlasted, seconds


@pytest.mark.portable
def test_another_stream_blocks_and_inflates_only_the_stock_timer():
    stock_outlasted, stock_seconds = time_beside_a_busy_stream()
    unstall.apply()
    outlasted, seconds = time_beside_a_busy_stream()
    assert (stock_outlasted, outlasted) == (False, True)
    assert 0.04 < seconds < stock_seconds / 2  # a physical GPU's clock is faster than 1 GHz


def test_the_timer_keeps_its_window_reductions_and_errors():
    unstall.apply()
    timer = NamedTimer(reduction="none", sync_cuda=True, buffer_size=2)
    freed = occupy(0.5)
    for seconds in (0.01, 0.02, 0.03):
        timer.start()
        occupy(seconds)
        timer.stop()
    assert not freed.query()
    assert timer.export() == {"": pytest.approx([0.02, 0.03])}
    assert timer.active_timers() == []
    with pytest.raises(RuntimeError, match="not active"):
        timer.stop()


@pytest.mark.parametrize(
    ("skip", "files"), [(["stream_timers"], {"timers.py"}), (["step_timing"], {"stream_timer.py"}), ([], set())]
)
def test_timing_a_step_waits_only_without_the_patches(skip, files):
    unstall.apply(skip=skip)
    assert fit_counting_syncs(callbacks=[TimingCallback(timer_kwargs={"sync_cuda": True})])[1] == files


@pytest.mark.parametrize("sync_cuda", [True, False])
def test_loggers_get_each_steps_own_device_time_while_callbacks_see_it_late(sync_cuda):
    durations, seen = [0.5, 0.3, 0.6, 0.4], []
    reader = LambdaCallback(on_train_batch_end=lambda trainer, *_: seen.append(trainer.callback_metrics[METRIC]))
    unstall.apply()
    model = Toy(lambda module, loss: occupy(durations[module.global_step]))
    trainer = fit(model, [TimingCallback(timer_kwargs={"sync_cuda": sync_cuda}), reader], steps=len(durations))
    logged = [values[METRIC] for _, values in trainer.logger.writes]
    assert logged[1:] == pytest.approx(durations[1:], abs=0.04)  # the first also holds the host's start-up
    assert [value.item() for value in seen[2:]] == logged[:2]
    assert {(value.dtype, value.device.type) for value in seen} == {
        (torch.float64, "cuda" if stack.NEMO < "2" else "cpu")
    }


@pytest.mark.skipif(stack.NEMO < "2", reason="NeMo 1 has no DeltaTimingCallback")
@pytest.mark.parametrize(("skip", "files"), [(["delta_timing"], {"exp_manager.py"}), ([], set())])
def test_delta_timing_prints_every_steps_time_and_waits_only_without_the_patch(monkeypatch, skip, files):
    durations, lines = [0.5, 0.3, 0.6], []
    monkeypatch.setattr(exp_manager.logging, "info", lines.append)
    unstall.apply(skip=skip)
    model = Toy(lambda module, loss: occupy(durations[module.global_step]))
    assert fit_counting_syncs(model, [exp_manager.DeltaTimingCallback({"sync_cuda": True})], steps=3)[1] == files
    labels, seconds = zip(*(line.split("=") for line in lines), strict=True)
    assert labels == tuple(f"Step {step}: {METRIC} in s" for step in range(3))
    assert all(float(measured) >= wanted - 0.01 for measured, wanted in zip(seconds, durations, strict=True))
