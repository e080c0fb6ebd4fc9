"""A job may capture a CUDA graph at any point of a step, and refill the graph's inputs on a side stream."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import unstall
from lightning_api import LearningRateMonitor
from paired import machine
from ranks import results
from toys import Toy, batches, event_calls_while_capturing, fit, occupy
from unstall.device.stream_timer import StreamInterval
from unstall.watch.inside.device_progress import DeviceProgress


def use_the_logger_in_a_capture(rank, patched):
    """In its own process, as are the others: torch does not recover from a spoiled capture."""
    seen = []

    def during_step(module, loss):
        module.log("loss", loss, prog_bar=True)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            loss.detach().clone()
            seen.append(list(module.logger.writes))

    if patched:
        unstall.apply()
    with event_calls_while_capturing() as calls:
        fit(Toy(during_step), [LearningRateMonitor("step")], steps=3)
    return calls, seen


@pytest.mark.portable
def test_code_in_a_capture_finds_the_logger_up_to_date_with_no_event_call():
    ((calls, seen),) = results(use_the_logger_in_a_capture, 1, True)
    assert calls == []
    assert len(seen[-1]) == 5
    assert results(use_the_logger_in_a_capture, 1, False) == [([], seen)]


def time_and_watch_around_a_capture(rank):
    unstall.apply()
    value, progress = torch.ones(2, device="cuda"), DeviceProgress(torch.device("cuda", 0), 0)
    before, into = StreamInterval(), StreamInterval()
    occupy(0.2)
    before.stop()
    progress.end_batch(1, step=1)
    with ThreadPoolExecutor() as watchdog, event_calls_while_capturing() as calls:
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            within, out_of = StreamInterval(), StreamInterval()
            value += 1
            into.stop()
            within.stop()
            readings = [float(before), float(into), float(within)]
            assert not before.finished()
            progress.end_batch(2, step=2)
            looks = [watchdog.submit(progress.look, None).result()]
        out_of.stop()
        looks.append(watchdog.submit(progress.look, None).result())
    assert all(seconds > 0 for seconds in [*readings, float(out_of)])
    assert float(before) > 0.05  # the device's time again
    return calls, looks


@pytest.mark.portable
def test_timers_and_the_watchdog_hold_still_during_a_capture_and_only_then():
    afterwards = {"done": 1, "step": 1, "busy": False, "marks": None}
    assert results(time_and_watch_around_a_capture, 1) == [([], [{}, afterwards])]


class Replaying(Toy):
    """Replays a slow graph that sums its input. It refills that input on a side stream, which may wait for nothing."""

    def __init__(self, waits_for_the_step):
        super().__init__()
        self.automatic_optimization, self.waits_for_the_step = False, waits_for_the_step

    def on_train_start(self):
        self.input, self.graph = torch.zeros(2, 4, device="cuda"), torch.cuda.CUDAGraph()
        self.side_stream = torch.cuda.Stream()
        with torch.cuda.graph(self.graph):
            torch.cuda._sleep(200_000_000)
            self.total = self.input.sum()

    def transfer_batch_to_device(self, batch, *args):
        return batch.pin_memory()

    def training_step(self, batch, batch_idx):
        if self.waits_for_the_step:
            self.side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side_stream):
            self.input.copy_(batch, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self.side_stream)
        self.graph.replay()
        self.log("total", self.total, prog_bar=True)


@pytest.mark.portable
@pytest.mark.skipif(machine.emulated(), reason="nullgpu cannot replay a graph")
@pytest.mark.parametrize(("waits_for_the_step", "run_ahead"), [(True, 1), (False, 0)])
def test_each_replay_reads_its_own_batch(waits_for_the_step, run_ahead):
    unstall.apply(run_ahead=run_ahead)
    logged = [values["total"] for _, values in fit(Replaying(waits_for_the_step), steps=6).logger.writes]
    assert logged == pytest.approx([batch.sum().item() for batch in batches(6)], abs=1e-5)
