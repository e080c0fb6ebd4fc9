"""A job that goes wrong on purpose, for record.py to run under torchrun: `faulty_job.py FAULT BACKEND`."""

import faulthandler
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from injecting import faults
from injecting.injector import EVERY_RANK, Injector, Moment, fail_at
from injecting.torch_faults import wedge_the_next_collective

FAULT, BACKEND = sys.argv[1:]
RANK = int(os.environ["RANK"])
FAULTY_STEP = 3


def eight_ones():
    return torch.ones(8, device="cuda" if BACKEND == "nccl" else "cpu")


def broadcast(at):
    dist.broadcast(eight_ones(), 1)


def reduce_twelve(at):
    dist.all_reduce(eight_ones().new_ones(12))


def reduce_and_wait_on_rank_two(at):
    dist.all_reduce(eight_ones())
    if at.rank == 2:
        torch.cuda.synchronize()


FAULTS = {
    **dict.fromkeys(("missing", "chain", "monitored"), fail_at(1, FAULTY_STEP, faults.hang)),
    "operation": fail_at(1, FAULTY_STEP, broadcast),
    "size": fail_at(1, FAULTY_STEP, reduce_twelve),
    "exception": fail_at(1, FAULTY_STEP, faults.raise_an_error),
    "killed": fail_at(1, FAULTY_STEP, faults.kill),
    "wedged": fail_at(1, FAULTY_STEP, wedge_the_next_collective),
    "lightning-data": fail_at(1, FAULTY_STEP, faults.block_on_a_read, place="row"),
    "lightning-wedged": fail_at(EVERY_RANK, FAULTY_STEP, wedge_the_next_collective, reduce_and_wait_on_rank_two),
    "lightning-log-dir": fail_at(0, FAULTY_STEP, lambda at: print(at.trainer.log_dir)),
    "lightning-checkpoint": fail_at(EVERY_RANK, FAULTY_STEP, lambda at: at.trainer.save_checkpoint("model.ckpt")),
}
injector = Injector(FAULTS[FAULT])


def plain_torch():
    if BACKEND == "nccl":
        torch.cuda.set_device(RANK)
    timeout = timedelta(seconds=20)
    dist.init_process_group(BACKEND, timeout=timeout)
    if BACKEND == "gloo" and FAULT == "chain":  # gloo has a flight recorder, but no watchdog to dump it
        dump = torch._C._distributed_c10d._dump_fr_trace
        threading.Timer(12, lambda: Path(f"trace_{RANK}").write_bytes(dump())).start()
    groups = [None]
    if FAULT == "chain":
        layouts = ([0, 1], [2, 3], [0, 2], [1, 3])
        made = [(ranks, dist.new_group(ranks, timeout=timeout)) for ranks in layouts]
        groups = [group for ranks, group in made if RANK in ranks]
    for step in range(5):
        values = eight_ones()
        injector.reach(Moment(RANK, step))
        if FAULT == "monitored":
            dist.monitored_barrier(wait_all_ranks=True)
        for group in groups:
            dist.all_reduce(values, group=group)
        values.sum().item()
    dist.destroy_process_group()


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in range(10):
            injector.reach(Moment(RANK, index), "row")
            yield torch.ones(4)


class SlowToPickle:
    def __reduce__(self):
        time.sleep(600)


def lightning():
    import pytorch_lightning as pl

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, step):
            Path(f"pid{RANK}").write_text(str(os.getpid()))
            injector.reach(Moment(RANK, step, self.trainer))
            self.log("rate", 0.5)
            return self.layer(batch).square().mean()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["extra"] = SlowToPickle()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    faulthandler.register(signal.SIGUSR1, Path(f"faulthandler{RANK}").open("w"))  # noqa: SIM115
    device = "gpu" if BACKEND == "nccl" else "cpu"
    trainer = pl.Trainer(accelerator=device, devices=3, strategy="ddp", logger=False, enable_checkpointing=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(Rows(), num_workers=int(FAULT == "lightning-data")))


lightning() if FAULT.startswith("lightning") else plain_torch()
