"""log_upload and sync_dist, on every way to call self.log."""

import itertools

import numpy
import pytest
import torch

import unstall
from lightning_api import Callback, pl
from ranks import results
from toys import Toy, fit_counting_syncs

WAYS = [
    {"on_step": on_step, "on_epoch": on_epoch, "reduce_fx": reduce_fx, "sync_dist": sync_dist, "prog_bar": True}
    for (on_step, on_epoch), reduce_fx, sync_dist in itertools.product(
        [(True, False), (False, True), (True, True)], ["mean", "sum", "min", "max"], [False, True]
    )
]


def values(module, sync_dist):
    number = (module.global_step + 1) * (module.global_rank + 1) / 7
    kinds = {
        "float": number,
        "int": 2**24 + module.global_step,
        "bool": number > 0.5,
        "numpy": numpy.float64(number),
        "cpu": torch.tensor([number], dtype=torch.float64),
        "device": torch.full((), number, device=module.device, dtype=torch.bfloat16),
    }
    if sync_dist and not pl.__version__.startswith("2.0."):
        del kinds["cpu"]  # it stays on the CPU, where stock cannot reduce it either
    return kinds


def log_every_way(module, loss):
    for index, way in enumerate(WAYS):
        module.log_dict({f"{kind}{index}": value for kind, value in values(module, way["sync_dist"]).items()}, **way)


class LogInHooks(Callback):
    def __init__(self):
        self.seen = []

    def log_some(self, module, hook):
        for kind, value in (values(module, True) | {"nan": float("nan"), "huge": 1e300}).items():
            module.log(f"{hook}_{kind}", value, on_step=True, on_epoch=True, sync_dist=True)

    def on_train_batch_start(self, trainer, module, *args):
        self.log_some(module, "start")

    def on_before_optimizer_step(self, trainer, module, *args):
        self.log_some(module, "optimizer")

    def on_train_batch_end(self, trainer, module, *args):
        self.log_some(module, "end")
        self.seen.append(dict(trainer.callback_metrics))

    def on_train_end(self, trainer, module):
        self.seen.append(dict(trainer.callback_metrics))


class Unwrapped(Toy):
    def training_step(self, batch, batch_idx):
        self.trainer.model.require_backward_grad_sync = False  # DDP's own first steps wait on events
        return super().training_step(batch, batch_idx)


def run_each_setting(rank, ranks):
    found = {}
    for setting in ("stock", "patched", "log_upload", "sync_dist"):
        unstall.revert()
        if setting != "stock":
            unstall.apply(skip=[] if setting == "patched" else [setting])
        hooks = LogInHooks()
        parallel = {"devices": ranks, "strategy": "ddp"}
        model = Unwrapped(log_every_way) if setting in ("stock", "patched") else Unwrapped()
        trainer, files = fit_counting_syncs(model, [hooks], steps=4, warm_up_steps=2, **parallel)
        seen = [{name: (repr(v.item()), v.dtype, v.device, v.shape) for name, v in step.items()} for step in hooks.seen]
        found[setting] = {"files": files, "logged": repr(trainer.logger.writes), "callback_metrics": seen}
    return found


@pytest.fixture(scope="module")
def two_ranks():
    return results(run_each_setting, 2, 2)


def test_no_way_of_logging_waits(two_ranks):
    assert [rank["patched"]["files"] for rank in two_ranks] == [set(), set()]


@pytest.mark.parametrize(("patch", "file"), [("log_upload", "module.py"), ("sync_dist", "distributed.py")])
def test_the_wait_is_back_without_the_patch(two_ranks, patch, file):
    assert [rank[patch]["files"] for rank in two_ranks] == [{file}, {file}]


@pytest.mark.parametrize("view", ["logged", "callback_metrics"])
def test_values_dtypes_and_devices_are_stocks(two_ranks, view):
    assert two_ranks[0]["stock"][view] != two_ranks[1]["stock"][view]
    for rank in two_ranks:
        assert rank["patched"][view] == rank["stock"][view]


def test_logging_many_numbers_at_once_is_still_lightnings_error():
    unstall.apply()
    with pytest.raises(ValueError, match="must have a single element"):
        fit_counting_syncs(Toy(lambda module, loss: module.log("pair", torch.ones(2))))
