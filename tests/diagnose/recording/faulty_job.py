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

FAULT, BACKEND = sys.argv[1:]
RANK = int(os.environ["RANK"])
FAULTY_STEP = 3


def wedge():
    import nullgpu

    nullgpu.wedge_next_collective()


def tune_something():
    time.sleep(600)


def plain_torch():
    device = torch.device("cuda", RANK) if BACKEND == "nccl" else torch.device("cpu")
    if BACKEND == "nccl":
        torch.cuda.set_device(device)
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
        values = torch.ones(8, device=device)
        fault = FAULT if (step, RANK) == (FAULTY_STEP, 1) else None
        if fault in ("missing", "chain", "monitored"):
            tune_something()
        elif fault == "operation":
            dist.broadcast(values, 1)
        elif fault == "size":
            values = torch.ones(12, device=device)
        elif fault == "exception":
            raise ValueError("label 17 is out of range")
        elif fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "wedged":
            wedge()
        if FAULT == "monitored":
            dist.monitored_barrier(wait_all_ranks=True)
        for group in groups:
            dist.all_reduce(values, group=group)
        values.sum().item()
    dist.destroy_process_group()


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in range(10):
            if (FAULT, RANK, index) == ("lightning-data", 1, FAULTY_STEP):
                os.read(os.pipe()[0], 1)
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
            fault = FAULT if step == FAULTY_STEP else None
            if fault == "lightning-wedged":
                wedge()
                dist.all_reduce(batch)
                if RANK == 2:
                    torch.cuda.synchronize()
            elif fault == "lightning-log-dir" and RANK == 0:
                print(self.trainer.log_dir)
            elif fault == "lightning-checkpoint":
                self.trainer.save_checkpoint("model.ckpt")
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
