"""Three-rank Lightning jobs on gloo, each going wrong as a public report did, and a way to run them watched.

python watched_jobs.py NAME        Lightning then starts the other ranks itself
"""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset

import nullgpu
import unstall
from lightning_api import LightningModule, OnExceptionCheckpoint, Trainer
from ranks import launch

LIMIT = 3
FAULT_STEP = 4


class Rows(IterableDataset):
    def __init__(self, count, blocks=False):
        self.count, self.blocks = count, blocks

    def __iter__(self):
        for index in range(self.count):
            if self.blocks and index == FAULT_STEP:
                Path("worker.pid").write_text(str(os.getpid()))
                os.read(os.pipe()[0], 1)
            yield torch.full((4,), index / self.count)


class Healthy(LightningModule):
    accelerator = "cpu"

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def run(self, trainer):
        trainer.fit(self)

    def during_step(self, step):
        pass

    def training_step(self, batch, step):
        self.during_step(step)
        return self.layer(batch).square().mean()

    def is_at(self, rank):
        return (self.global_rank, self.global_step) == (rank, FAULT_STEP)

    def train_dataloader(self):
        return DataLoader(Rows(8))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class SlowEverywhereButInAStep(Healthy):
    def setup(self, stage):
        self.dawdle()

    def on_train_batch_end(self, outputs, batch, step):
        if step == 2:
            self.trainer.save_checkpoint("slow.ckpt")
        if step == 3:
            self.trainer.strategy.checkpoint_io.remove_checkpoint = lambda path: self.dawdle()
            self.trainer.strategy.remove_checkpoint("slow.ckpt")
        if step == FAULT_STEP and self.global_rank == 0:
            torch.save(SlowToPickle(), "by_hand.pt")

    def on_save_checkpoint(self, checkpoint):
        self.dawdle()

    def on_train_epoch_end(self):
        self.dawdle()

    def dawdle(self):
        if self.global_rank == 0:
            time.sleep(LIMIT + 1.5)


class SlowToPickle:
    def __reduce__(self):
        time.sleep(LIMIT + 1.5)
        return int, ()


class PassingStall(Healthy):
    def during_step(self, step):
        if self.is_at(1):
            wait_for("report.json")


class MissingRank(Healthy):
    def during_step(self, step):
        if self.is_at(1):
            time.sleep(1000)  # the line to blame


class UnevenBatches(Healthy):
    def train_dataloader(self):
        return DataLoader(Rows(FAULT_STEP if self.global_rank == 2 else 8))


class SavesTogether(OnExceptionCheckpoint):
    def on_exception(self, trainer, *args):
        super().on_exception(trainer, *args)
        trainer.strategy.barrier()  # as saving does by itself from Lightning 2.1


class ExceptionCheckpoint(Healthy):
    def configure_callbacks(self):
        return SavesTogether(".")

    def during_step(self, step):
        if self.is_at(1):
            raise ValueError("label 17 is out of range")


class AllRaise(ExceptionCheckpoint):
    def during_step(self, step):
        if step == FAULT_STEP:
            raise LookupError("this trial is pruned")


class WorkerStall(Healthy):
    def train_dataloader(self):
        return DataLoader(Rows(8, self.global_rank == 2), num_workers=1, multiprocessing_context="fork")


class HistoryClearedOnRankZero(Healthy):
    def during_step(self, step):
        history = torch.ones(1 if self.is_at(0) else 1 + step)
        torch.distributed.all_reduce(history)  # the line of the mismatch


class ExtraKey(Healthy):
    def during_step(self, step):
        self.log("loss", 1.0, sync_dist=True)
        if self.is_at(1):
            self.log("rare_class_accuracy", 0.5, sync_dist=True)


class BarrierOnRankZeroAtTheEnd(Healthy):
    def on_fit_end(self):
        if self.global_rank == 0:
            self.trainer.strategy.barrier()


class DiesBeforeTheTrainer(Healthy):
    def __init__(self):
        super().__init__()
        if os.environ.get("LOCAL_RANK") == "1":
            raise MemoryError("the model does not fit")


class NoDataset(Healthy):
    def configure_callbacks(self):  # before the ranks meet, as prepare_data is on Lightning 2.0
        Path("child.pid").write_text(str(self.trainer.strategy.launcher.procs[0].pid))
        raise FileNotFoundError("no dataset")


class SavesAfterItsError(Healthy):
    def during_step(self, step):
        if self.is_at(1):
            raise ValueError("label 17 is out of range")

    def run(self, trainer):
        try:
            trainer.fit(self)
        finally:
            trainer.save_checkpoint("last.ckpt")
            trainer.strategy.barrier()  # as saving does by itself from Lightning 2.1


class SlowValidationThenAKill(Healthy):
    def val_dataloader(self):
        return DataLoader(Rows(3))

    def validation_step(self, batch, step):
        if self.trainer.sanity_checking:
            return
        if self.global_rank == 0 and step < 2:
            wait_for(["report.json", "recovered.json"][step])
        if (self.global_rank, step) == (2, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        self.trainer.strategy.barrier()


class SlowTeardown(Healthy):
    def teardown(self, stage):
        if self.global_rank == 0:
            wait_for("report.json")


class KilledAfterTheRun(Healthy):
    accelerator = "gpu"  # on gloo, the others would fail by themselves

    def run(self, trainer):
        trainer.fit(self)
        nullgpu.set_grace(1)
        if self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        torch.distributed.barrier()


class SkippedKeyBeforeADeviceSync(Healthy):
    accelerator = "gpu"

    def during_step(self, step):
        if step == FAULT_STEP:
            nullgpu.set_grace(0.1)  # the hosts run on past the reduction, as on a GPU
        if not self.is_at(1):
            self.log("accuracy", 1.0, sync_dist=True)
        torch.cuda.synchronize()


class CrashesInItsSecondRun(Healthy):
    def run(self, trainer):
        trainer.validate(self, DataLoader(Rows(1)), verbose=False)
        trainer.fit(self)

    def validation_step(self, batch, step):
        pass

    def during_step(self, step):
        if self.is_at(1):
            ctypes.string_at(0)  # the line that crashes


class OddCallThatHostsRunPast(Healthy):
    accelerator = "gpu"

    def on_train_start(self):
        self.pair = torch.distributed.new_group([0, 1])
        torch.distributed.all_reduce(torch.ones(1, device=self.device), group=self.pair)

    def during_step(self, step):
        if self.is_at(1):
            nullgpu.set_grace(0.1)
            torch.distributed.all_reduce(torch.ones(3, device=self.device), group=self.pair)
            nullgpu.set_grace(1000)


class SkippedKeyBeforeAPairsCall(OddCallThatHostsRunPast):
    def during_step(self, step):
        if not self.is_at(1):
            self.log("accuracy", 1.0, sync_dist=True)
        if self.global_rank < 2:
            torch.distributed.all_reduce(torch.ones(3, device=self.device), group=self.pair)


class MonitoredBarrier(MissingRank):
    def during_step(self, step):
        super().during_step(step)
        if step == FAULT_STEP:
            torch.distributed.monitored_barrier(timeout=timedelta(seconds=2), wait_all_ranks=True)


class OddModelOnRankZero(Healthy):
    def setup(self, stage):
        self.head = torch.nn.Linear(4, 10 if self.global_rank else 9)


class AnotherThreadHoldsTheGil(Healthy):
    def during_step(self, step):
        if self.is_at(1):
            threading.Thread(target=self.upload, args=[threading.get_ident()], daemon=True).start()
        while self.is_at(0) and not Path("holding").exists():
            time.sleep(0.05)
        torch.distributed.barrier()

    def upload(self, trains):
        while sys._current_frames()[trains].f_code.co_name != "barrier":
            time.sleep(0.05)
        time.sleep(0.2)
        Path("holding").touch()
        while True:
            sum(range(10**15))  # the line that holds the GIL


def wait_for(report):
    while not list(Path("reports").glob(f"*/{report}")):
        time.sleep(0.1)


def fit(name, ranks=3):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False)
    job = globals()[name]()
    job.run(Trainer(accelerator=job.accelerator, devices=ranks, strategy="ddp", max_epochs=1, **quiet))


def _rank(rank, name, folder, settings):
    os.chdir(folder)
    unstall.apply(**{"stall_after": LIMIT, "on_stall": "exit", "report_dir": "reports"} | settings)
    try:
        fit(name)
    except LookupError:
        return "handled"


@dataclass
class Watched:
    outcomes: list
    reports: list

    @property
    def statuses(self):
        return [outcome.exit_code for outcome in self.outcomes]

    @property
    def output(self):
        return "".join(outcome.output for outcome in self.outcomes)

    @property
    def verdict(self):
        (report,) = self.reports
        return report["kind"], report["suspect_ranks"]


def reports_under(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).rglob("report.json"))]


def watch(name, folder, **settings):
    return Watched(launch(_rank, 3, name, folder, settings), reports_under(folder))


def line_of(comment):
    lines = Path(__file__).read_text().splitlines()
    return f"watched_jobs.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {comment}'))}"


if __name__ == "__main__":
    fit(sys.argv[1])
