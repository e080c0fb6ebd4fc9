"""A small Lightning job, and ways to watch it."""

from contextlib import ExitStack, closing, contextmanager

import pytest
import torch

import nullgpu
import stack
from lightning_api import Callback, LightningModule, Trainer
from probe import RecordingLogger, SyncCounter
from unstall.trace.sync_recorder import SyncRecorder


class Toy(LightningModule):
    """`during_step(module, loss)` runs inside the optimizer closure."""

    def __init__(self, during_step=lambda module, loss: module.log("loss", loss, prog_bar=True)):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)
        self.during_step = during_step

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch).square().mean()
        self.during_step(self, loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.layer(batch).square().mean(), on_step=True, on_epoch=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def batches(count, workers=0):
    data = torch.randn(count, 2, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(data, batch_size=None, num_workers=workers)


def fit(model=None, callbacks=(), steps=6, validate=False, workers=0, **settings):
    defaults = {
        "accelerator": "gpu",
        "devices": 1,
        "max_epochs": 1,
        "log_every_n_steps": 1,
        "num_sanity_val_steps": 0,
        "logger": RecordingLogger(),
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
    }
    trainer = Trainer(callbacks=list(callbacks), **defaults | settings)
    trainer.fit(model or Toy(), batches(steps, workers), batches(2) if validate else None)
    return trainer


class SyncsSeenByTorch(Callback):
    """SyncCounter's twin for a physical GPU."""

    def __init__(self, warm_up_steps):
        self.steady_steps, self._warm_up_steps = [], warm_up_steps
        self._recorder, self._step = None, ExitStack()

    def on_train_batch_start(self, *args):
        if self._recorder:
            self.steady_steps.append([f"{site.file}:{site.line}" for site in self._recorder.counts])
        self.close()
        self._warm_up_steps -= 1
        if self._warm_up_steps < 0:
            self._recorder = SyncRecorder()
            self._step.enter_context(self._recorder.step())

    def close(self, *args):
        self._recorder = None
        self._step.close()

    on_validation_start = on_train_epoch_end = close


def fit_counting_syncs(model=None, callbacks=(), warm_up_steps=1, **settings):
    """The trainer, and the files in which steady steps waited for their own work."""
    with ExitStack() as counting:
        if stack.on_real_gpu():
            counter = counting.enter_context(closing(SyncsSeenByTorch(warm_up_steps)))
        else:
            counter = SyncCounter(counting.enter_context(nullgpu.record_waits()), warm_up_steps)
        trainer = fit(model, [counter, *callbacks], **settings)
    assert counter.steady_steps
    return trainer, {site.rpartition("/")[2].partition(":")[0] for step in counter.steady_steps for site in step}


def occupy(seconds):
    """Keep the current stream busy. Returns an event that passes when it is free again."""
    torch.cuda._sleep(int(seconds * 1e9))
    return torch.cuda.current_stream().record_event()


class StuckDevice(Callback):
    """Sticks the device at the start of one step, and notes the optimizer steps that the host then reaches."""

    def __init__(self, step, seconds, release=None):
        self.step, self.seconds, self.release = step, seconds, release
        self.freed = None
        self.reached = []

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.step:
            self.freed = occupy(self.seconds)

    def on_before_optimizer_step(self, trainer, *args):
        if self.freed and not self.freed.query():
            self.reached.append(trainer.global_step - self.step)
        if self.release and trainer.global_step == self.step + 1:
            self.release()


@contextmanager
def event_calls_while_capturing():
    """Lists the calls that Python code makes on a CUDA event while its stream is being captured."""
    calls = []

    def noted(name, original):
        def call(*args, **kwargs):
            if torch.cuda.is_current_stream_capturing():
                calls.append(name)
            return original(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("record", "wait", "query", "synchronize", "elapsed_time"):
            patch.setattr(torch.cuda.Event, name, noted(name, getattr(torch.cuda.Event, name)))
        yield calls
