"""Three-rank Lightning jobs on gloo, each going wrong as a public report did.

python watched_jobs.py NAME        Lightning then starts the other ranks itself
"""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partialmethod
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset

import nullgpu
from injecting import faults
from injecting.injector import Injector, Moment, fail_at
from lightning_api import LightningModule, OnExceptionCheckpoint, Trainer

LIMIT = 3
FAULT_STEP = 4
LINK_ERROR = "NET/IB : Got completion from peer 127.0.0.1<40511> with error 12, opcode 0, len 0, vendor err 129 (Send)"


class Rows(IterableDataset):
    def __init__(self, count, before_row=None):
        self.count, self.before_row = count, before_row

    def __iter__(self):
        for index in range(self.count):
            if self.before_row:
                self.before_row(index)
            yield torch.full((4,), index / self.count)


class Healthy(LightningModule):
    accelerator = "cpu"
    injections = ()

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.injector = Injector(*self.injections)

    def reach(self, step, place="batch_start"):
        self.injector.reach(Moment(self.global_rank, step, self.trainer), place)

    def run(self, trainer):
        trainer.fit(self)

    def during_step(self, step):
        pass

    def training_step(self, batch, step):
        self.reach(self.global_step)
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
    injections = (fail_at(1, FAULT_STEP, lambda at: wait_for("report.json")),)


class MissingRank(Healthy):
    injections = (fail_at(1, FAULT_STEP, faults.hang),)


class KilledOnRankZero(Healthy):
    injections = (fail_at(0, FAULT_STEP, faults.kill),)


class KilledWhileItsPeerWaits(Healthy):
    injections = (fail_at(1, FAULT_STEP, faults.kill), fail_at(0, FAULT_STEP, faults.hang))


class UnevenBatches(Healthy):
    def train_dataloader(self):
        return DataLoader(Rows(FAULT_STEP if self.global_rank == 2 else 8))


class SavesTogether(OnExceptionCheckpoint):
    def on_exception(self, trainer, *args):
        super().on_exception(trainer, *args)
        trainer.strategy.barrier()  # as saving does by itself from Lightning 2.1


class ExceptionCheckpoint(Healthy):
    injections = (fail_at(1, FAULT_STEP, faults.raise_an_error),)

    def configure_callbacks(self):
        return SavesTogether(".")


def prune(at):
    raise LookupError("this trial is pruned")


def note_the_workers_pid(at):
    Path("worker.pid").write_text(str(os.getpid()))


class WorkerStall(Healthy):
    injections = (fail_at(2, FAULT_STEP, note_the_workers_pid, faults.block_on_a_read, place="row"),)

    def train_dataloader(self):
        rows = Rows(8, lambda index: self.reach(index, "row"))
        return DataLoader(rows, num_workers=1, multiprocessing_context="fork")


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
    injections = (fail_at(1, FAULT_STEP, faults.raise_an_error),)

    def run(self, trainer):
        try:
            trainer.fit(self)
        finally:
            trainer.save_checkpoint("last.ckpt")
            trainer.strategy.barrier()  # as saving does by itself from Lightning 2.1


class SlowValidationThenAKill(Healthy):
    injections = (
        fail_at(0, 0, lambda at: wait_for("report.json"), place="validation_batch"),
        fail_at(0, 1, lambda at: wait_for("recovered.json"), place="validation_batch"),
        fail_at(2, 2, faults.kill, place="validation_batch"),
    )

    def val_dataloader(self):
        return DataLoader(Rows(3))

    def validation_step(self, batch, step):
        if self.trainer.sanity_checking:
            return
        self.reach(step, "validation_batch")
        self.trainer.strategy.barrier()


class SlowTeardown(Healthy):
    def teardown(self, stage):
        if self.global_rank == 0:
            wait_for("report.json")


class KilledAfterTheRun(Healthy):
    accelerator = "gpu"  # on gloo, the others would fail by themselves
    injections = (fail_at(1, 0, faults.kill, place="after_the_run"),)

    def run(self, trainer):
        trainer.fit(self)
        nullgpu.set_grace(1)
        self.reach(0, "after_the_run")
        torch.distributed.barrier()


class SkippedKeyBeforeADeviceSync(Healthy):
    accelerator = "gpu"

    def during_step(self, step):
        if step == FAULT_STEP:
            nullgpu.set_grace(0.1)  # the hosts run on past the reduction, as on a GPU
        if not self.is_at(1):
            self.log("accuracy", 1.0, sync_dist=True)
        torch.cuda.synchronize()


class LinkError(Healthy):
    """Rank 0 has an error that the job outlives. If the folder has a stand-in NVML, rank 2's GPU reports an Xid."""

    accelerator = "gpu"

    def run(self, trainer):
        os.environ.update(LD_LIBRARY_PATH=os.getcwd(), STAND_IN_GPUS=os.getcwd())  # for the monitor
        Path("FFFF:02:00.0").mkdir(exist_ok=True)
        trainer.fit(self)

    def during_step(self, step):
        if (self.global_rank, step) == (0, 1):
            nullgpu.control.set_nccl_warning(LINK_ERROR)
        if self.is_at(1):
            nullgpu.wedge_next_collective()
            threading.Thread(target=self.break_the_link, daemon=True).start()
        torch.distributed.all_reduce(torch.ones(3, device=self.device))

    def break_the_link(self):
        nullgpu.control.set_nccl_warning(LINK_ERROR)
        while Path("libnvidia-ml.so.1").exists():  # again and again, since the monitor may begin to listen late
            with open("FFFF:02:00.0/xids", "a") as xids:
                xids.write("74\n")
            time.sleep(0.1)


class LateLinkError(LinkError):
    def break_the_link(self):
        wait_for("report.json")
        super().break_the_link()


class CrashesInItsSecondRun(Healthy):
    injections = (fail_at(1, FAULT_STEP, faults.segfault),)

    def run(self, trainer):
        trainer.validate(self, DataLoader(Rows(1)), verbose=False)
        trainer.fit(self)

    def validation_step(self, batch, step):
        pass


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


class DetachedLoss(Healthy):
    def training_step(self, batch, step):
        if self.is_at(1):
            return torch.zeros((), device=self.device, requires_grad=True)
        return super().training_step(batch, step)


class DetachedLossBeforeALoggedValue(DetachedLoss):
    def on_train_batch_start(self, batch, step):
        self.log("step", float(step), sync_dist=True)


class SpinsOnOwnGroup(Healthy):
    def setup(self, stage):
        self.own = [torch.distributed.new_group([rank]) for rank in range(3)][self.global_rank]

    def during_step(self, step):
        while self.is_at(1):
            torch.distributed.all_reduce(torch.ones(1), group=self.own)


def fail_inside_nccl(at):
    raise RuntimeError("NCCL error in: NCCLUtils.cpp:92, unhandled system error\nncclSystemError: System call failed")


class NcclErrorOnOneRank(Healthy):
    injections = (fail_at(1, FAULT_STEP, fail_inside_nccl),)


class RaisesOnOneRank(Healthy):
    injections = (fail_at(1, FAULT_STEP, faults.raise_an_error),)


class CatchesAndLeavesItsPeers(RaisesOnOneRank):
    accelerator = "gpu"  # on gloo, the others would fail by themselves

    def run(self, trainer):
        with suppress(ValueError):
            trainer.fit(self)


class PrunedLateOnRankZero(Healthy):
    """The others raise, and wait in the callback's save, well before rank 0 raises too."""

    def configure_callbacks(self):
        return SavesTogether(".")

    def on_train_epoch_end(self):
        if self.global_rank == 0:
            time.sleep(LIMIT + 3)
        prune(None)


class PrunedAndCaught(PrunedLateOnRankZero):
    def run(self, trainer):
        with suppress(LookupError):
            trainer.fit(self)


class CaughtUploadError(Healthy):
    def on_fit_end(self):
        if self.global_rank == 0:
            raise ConnectionError("the upload failed")

    def run(self, trainer):
        try:
            trainer.fit(self)
        except ConnectionError:
            time.sleep(LIMIT + 3)  # retrying, while the others wait
        torch.distributed.barrier()


class EndsByOsExit(Healthy):
    """A common way round a teardown that hangs."""

    def on_train_end(self):
        if self.global_rank == 0:
            time.sleep(LIMIT)
        os._exit(0)


class SamplesOnRankZero(Healthy):
    def during_step(self, step):
        if self.is_at(0):
            with ThreadPoolExecutor() as pool:
                pool.submit(wait_for_a_line).result()  # the line that is slow


class GeneratesInAPair(Healthy):
    """Ranks 0 and 1 keep reducing, for twice the limit after the watchdog's line, while rank 2 waits."""

    def setup(self, stage):
        self.pair = torch.distributed.new_group([0, 1])

    def during_step(self, step):
        tokens_left = torch.tensor(20 * LIMIT)
        while step == FAULT_STEP and self.global_rank < 2 and tokens_left:
            tokens_left -= int(has_printed("unstall: waiting"))
            torch.distributed.all_reduce(tokens_left, torch.distributed.ReduceOp.MAX, self.pair)
            time.sleep(0.1)


def wait_for_a_line():
    while not has_printed("unstall: waiting"):
        time.sleep(0.1)


def has_printed(text):
    """Whether any rank that `launch` started has, or their monitor."""
    return any(text in log.read_text() for log in Path(os.readlink("/proc/self/fd/2")).parent.glob("*.log"))


def wait_for(report):
    while not list(Path("reports").glob(f"*/{report}")):
        time.sleep(0.1)


def poll_children_every(seconds):
    """Newer Lightning's launcher looks every 5 s, and kills the job if one has failed. That of 2.0.7 never looks."""
    for package in ("lightning.fabric", "lightning_fabric"):
        launcher = sys.modules.get(f"{package}.strategies.launchers.subprocess_script")
        if observer := getattr(launcher, "_ChildProcessObserver", None):
            observer.__init__ = partialmethod(observer.__init__, sleep_period=seconds)


def fit(name, ranks=3):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False)
    job = globals()[name]()
    job.run(Trainer(accelerator=job.accelerator, devices=ranks, strategy="ddp", max_epochs=1, **quiet))


if __name__ == "__main__":
    fit(sys.argv[1])
