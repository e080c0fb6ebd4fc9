"""The chains of wrappers on real Lightning."""

import json
import subprocess
import sys
import traceback

import pytest

import unstall
from lightning_api import Trainer, pl
from unstall.engine.binding import drop_wrapper_frames

# Prints the stack under the wrappers of a batch's end: with `apply` before the import, as the start-up hook has it,
# and then with `apply` after it. The fork saves importing torch twice.
JOB = f"""
import inspect, json, os, sys, traceback
import torch, unstall

if os.fork():
    os.wait()
else:
    unstall.apply()
import {pl.__name__} as pl
unstall.apply()

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def on_train_batch_end(self, *args):
        sys.setprofile(print_stack_in_stock)

    def training_step(self, batch):
        return self.layer(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def print_stack_in_stock(frame, event, argument):
    if frame.f_code is inspect.unwrap(type(trainer._logger_connector).on_batch_end).__code__:
        sys.setprofile(None)
        print(json.dumps([each.f_globals["__name__"] for each, _ in traceback.walk_stack(frame)][::-1]), flush=True)

trainer = pl.Trainer(accelerator="cpu", max_steps=1, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(1, 4)))
"""


def test_the_order_is_the_same_with_apply_before_and_after_the_import(plain_environment):
    printed = subprocess.check_output([sys.executable, "-c", JOB], env=plain_environment, text=True)
    before, after = map(json.loads, printed.splitlines())
    assert before == after
    outermost_first = [module.rpartition(".")[2] for module in before if module.startswith("unstall.fixes.")]
    assert outermost_first[:2] == ["first_error", "watchdog"]
    around_batch_end = outermost_first[-outermost_first[::-1].index("watchdog") - 1 :]
    expected = ["watchdog", "run_ahead", "step_vote"]
    assert [name for name in around_batch_end if name in expected] == expected


class Failing(pl.LightningModule):
    def forward(self, batch):
        raise LookupError


def test_a_traceback_loses_the_wrappers_that_only_passed_the_call_on():
    def functions_in_traceback(trim):
        with pytest.raises(LookupError) as raised:
            Trainer(accelerator="cpu", barebones=True).predict(Failing(), [0])
        trim(raised.value)
        return [(frame.filename, frame.name) for frame in traceback.extract_tb(raised.value.__traceback__)]

    stock = functions_in_traceback(drop_wrapper_frames)
    unstall.apply(only=["foreign_context", "watchdog"])
    assert len(functions_in_traceback(lambda error: None)) > len(stock)
    assert functions_in_traceback(drop_wrapper_frames) == stock
