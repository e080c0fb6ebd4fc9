"""NeMo's CUDAGraphCallback, with the callback that times each step."""

import pytest
import torch
from nemo.utils.exp_manager import TimingCallback

import stack
import unstall
from paired import machine
from ranks import results
from toys import Toy, event_calls_while_capturing, fit, occupy

cuda_graph = pytest.importorskip("nemo.utils.callbacks.cuda_graph", reason="it came with NeMo 1.23")
CAPTURE_STEP = 12  # the earliest that NeMo allows


@pytest.mark.portable
@pytest.mark.parametrize(("skip", "in_order"), [(["graph_inputs"], False), ([], True)])
def test_each_refill_follows_the_previous_steps_end(skip, in_order):
    unstall.apply(skip=skip)
    loader = cuda_graph.StaticBufferLoader([torch.ones(2).pin_memory()] * 2)
    refill_starts, step_ends = [], []

    def mark(stream):
        return stream.record_event(torch.cuda.Event(enable_timing=True))

    def refill(*args, original=cuda_graph.struct_copy_two):
        refill_starts.append(mark(torch.cuda.current_stream()))
        original(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_graph, "struct_copy_two", refill)
        for _epoch in range(2):
            for _ in loader:
                occupy(0.5)
                step_ends.append(mark(torch.cuda.current_stream()))
    assert not step_ends[-1].query()  # the host did not wait
    torch.cuda.synchronize()
    gaps = [end.elapsed_time(start) for end, start in zip(step_ends[:-1], refill_starts[1:], strict=True)]
    assert [gap >= 0 for gap in gaps] == [in_order] * 3


class Graphed(Toy):
    def training_step(self, batch, batch_idx=None):
        torch.cuda._sleep(20_000_000)  # so that a refill which does not wait gets there first
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, prog_bar=True, batch_size=2)
        return loss

    def on_after_backward(self):
        self.captured = getattr(self, "captured", False) or torch.cuda.is_current_stream_capturing()


def train_through_a_capture(rank, patched):
    steps = CAPTURE_STEP + 6
    if machine.emulated():  # nullgpu runs a step as it captures it, and cannot replay it
        torch.cuda.CUDAGraph.replay, steps = lambda graph: None, CAPTURE_STEP + 2
    model, callbacks = Graphed(), [cuda_graph.CUDAGraphCallback(CAPTURE_STEP)]
    if patched:  # stock NeMo 1.23 cannot log a timing in a capture: the upload waits
        unstall.apply()
        callbacks.append(TimingCallback(timer_kwargs={"buffer_size": 5}))
    with event_calls_while_capturing() as calls:
        writes = fit(model, callbacks, steps=steps).logger.writes
    assert model.captured
    assert not patched or writes[CAPTURE_STEP][1]["train_backward_timing in s"] > 0
    return calls, [(step, values["loss"]) for step, values in writes], model.layer.weight.tolist()


@pytest.mark.portable
@pytest.mark.skipif(stack.NEMO < "2" and not machine.emulated(), reason="NeMo 1.23 never uses its buffers")
def test_the_job_makes_no_event_call_in_the_capture_and_has_stocks_numbers():
    stock = results(train_through_a_capture, 1, False)
    assert stock[0][0] == []
    assert results(train_through_a_capture, 1, True) == stock
