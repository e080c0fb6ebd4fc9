"""log_dir, bar_reduction and requeue: Lightning's own code must not start a collective on some ranks only."""

import os
import signal
from contextlib import nullcontext

import pytest
import torch
import torchmetrics
from packaging.version import Version

import stack
import unstall
from lightning_api import pl
from ranks import results
from toys import Toy, batches, fit, fit_counting_syncs
from unstall.fixes.lightning import requeue

DDP = pl.strategies.DDPStrategy
WATCHERS = ["watchdog", "first_error"]
GLOO = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
NCCL = {"devices": 2, "strategy": "ddp"}


def error_of(function):
    try:
        function()
    except RuntimeError as error:
        return str(error)


def read_log_dir(rank, reader):
    def during_step(module, loss):
        if module.global_step == 2 and reader in (rank, "all"):
            read.append(module.trainer.log_dir)

    read = []
    trainer = fit(Toy(during_step), logger=False, default_root_dir=f"/of/rank{rank}", **GLOO)
    return [*read, trainer.log_dir] if reader in (rank, "all") else read


def log_dirs(rank):
    stock = read_log_dir(rank, "all")
    unstall.apply(skip=WATCHERS)
    return stock, read_log_dir(rank, 0) + read_log_dir(rank, 1)


def test_any_rank_alone_can_read_log_dir_and_gets_stocks_value():
    assert results(log_dirs, 2) == [(["/of/rank0"] * 2, ["/of/rank0"] * 2)] * 2


class MovesInSetup(Toy):
    def setup(self, stage):
        self.trainer._default_root_dir += "/moved"


def log_dir_after_setup(rank):
    def run():
        before = torch.distributed.group.WORLD._get_sequence_number_for_group()
        trainer = fit(MovesInSetup(), logger=False, default_root_dir=f"/of/rank{rank}", **GLOO)
        return trainer, torch.distributed.group.WORLD._get_sequence_number_for_group() - before

    torch.distributed.init_process_group("gloo")
    _, stocks_collectives = run()
    unstall.apply(skip=[*WATCHERS, "sync_dist"])
    trainer, collectives = run()
    return trainer.log_dir, collectives - stocks_collectives


def test_a_folder_that_changes_in_setup_reaches_all_ranks_without_a_collective():
    assert results(log_dir_after_setup, 2) == [("/of/rank0/moved", 0)] * 2


def log_dir_on_rank_zero(rank):
    unstall.apply(skip=[*WATCHERS, "log_dir"])
    return error_of(lambda: fit(Toy(lambda module, loss: rank == 0 and module.trainer.log_dir), **NCCL))


def test_without_the_patch_a_lone_read_is_a_lone_broadcast():
    assert "Broadcast" in results(log_dir_on_rank_zero, 2)[1]


class ReducesAtEpochEnd(Toy):
    def on_train_epoch_end(self):
        self.total = self.trainer.strategy.reduce(torch.tensor(100.0), reduce_op="sum").item()


def epoch_with_a_bar(rank):
    def log(module, loss):
        module.log("epoch_sum", 1.0 + rank, on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)

    found = []
    for _ in range(2):
        model = ReducesAtEpochEnd(log)
        found.append((fit(model, steps=2, **GLOO).callback_metrics["epoch_sum"].item(), model.total))
        unstall.apply(skip=WATCHERS)
    return found


def test_the_bar_no_longer_mixes_the_epochs_metrics_with_another_collective():
    assert results(epoch_with_a_bar, 2) == [[(102, 104), (6, 200)], [(104, 102), (6, 200)]]


class ShowsNoMetrics(pl.callbacks.TQDMProgressBar):
    def get_metrics(self, *args):
        return {}


class CountsAtEpochEnd(Toy):
    def __init__(self):
        super().__init__(lambda module, loss: module.log("count", module.count, on_step=False, on_epoch=True))
        self.count = torchmetrics.SumMetric()

    def on_train_epoch_end(self):
        self.count.update(100.0)


def epoch_with_a_bare_bar(rank):
    unstall.apply(skip=WATCHERS)
    return fit(CountsAtEpochEnd(), [ShowsNoMetrics()], steps=2, **GLOO).callback_metrics["count"].item()


def test_a_bar_that_shows_no_metrics_does_not_have_them_reduced_early():
    assert results(epoch_with_a_bare_bar, 2) == [200, 200]


class SavesTogether(pl.Callback):
    """As a sharded checkpoint does. Lightning 2.0's own save has no collective."""

    def __init__(self):
        self.steps = []

    def on_save_checkpoint(self, trainer, *args):
        trainer.strategy.barrier()
        self.steps.append(trainer.global_step)


def under_slurm(rank, folder):
    os.chdir(folder)
    del os.environ["TORCHELASTIC_RUN_ID"]
    place = {
        "JOB_ID": 77,
        "NTASKS": 2,
        "NTASKS_PER_NODE": 2,
        "PROCID": rank,
        "LOCALID": rank,
        "NODEID": 0,
        "JOB_NAME": "job",
    }
    os.environ.update({f"SLURM_{name}": str(value) for name, value in place.items()})
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    unstall.apply(skip=WATCHERS)


def requeues(rank, folder, settings, schedules):
    """For each schedule of signals, the steps at which this rank saved."""

    def during_step(module, loss):
        if schedule.get(rank) == module.global_step:
            os.kill(os.getpid(), signal.SIGUSR1)

    under_slurm(rank, folder)
    saves = []
    for index, schedule in enumerate(schedules):  # noqa: B007
        saves.append(SavesTogether())
        fit(Toy(during_step), saves[-1:], default_root_dir=f"run{index}", **settings)
    return [callback.steps for callback in saves]


@pytest.fixture
def scontrol_calls(tmp_path):
    (tmp_path / "scontrol").write_text(
        f'#!/bin/sh\necho "$@" $(ls {tmp_path}/run*/*.ckpt | wc -l) >>{tmp_path}/calls\n'
    )
    (tmp_path / "scontrol").chmod(0o755)
    return lambda: (tmp_path / "calls").read_text().splitlines()


@pytest.mark.parametrize(
    ("settings", "schedules", "steps"),
    [
        (NCCL, [{1: 2}, {0: 1, 1: 2}, {0: 5}, {}], [[4], [3], [6], []]),
        (GLOO, [{0: 2}, {0: 1, 1: 1}, {1: 5}, {}], [[3], [2], [6], []]),
    ],
    ids=["nccl", "gloo"],
)
def test_a_requeue_signal_to_any_rank_saves_on_all_and_then_requeues_once(
    tmp_path, scontrol_calls, settings, schedules, steps
):
    assert results(requeues, 2, str(tmp_path), settings, schedules) == [steps] * 2
    assert scontrol_calls() == ["requeue 77 1", "requeue 77 2", "requeue 77 3"]  # with the checkpoints there by then
    assert torch.load(tmp_path / "run0" / "hpc_ckpt_1.ckpt", weights_only=False)["global_step"] == steps[0][0]


def requeue_under_nemos_strategy(rank, folder):
    from nemo.collections.nlp.parts.nlp_overrides import NLPDDPStrategy

    class ReducesByItself(NLPDDPStrategy):
        def configure_ddp(self):
            super().configure_ddp()
            self.model.require_backward_grad_sync = False  # as NeMo does for a model-parallel job

    return requeues(rank, folder, {"devices": 2, "strategy": ReducesByItself()}, [{1: 2}])


@pytest.mark.skipif(not stack.NEMO.startswith("1."), reason="needs NeMo 1.x")
def test_a_strategy_that_reduces_by_its_own_means_votes_after_each_step(tmp_path, scontrol_calls):
    assert results(requeue_under_nemos_strategy, 2, str(tmp_path)) == [[[4]]] * 2


def slurm_with_and_without(rank, folder):
    under_slurm(rank, folder)
    trainer, waiting_files = fit_counting_syncs(steps=15, warm_up_steps=12, **NCCL)
    assert trainer.strategy.cluster_environment.auto_requeue
    unstall.apply(skip=[*WATCHERS, "requeue"])
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    signalled = Toy(lambda module, loss: rank == 1 and os.kill(os.getpid(), signal.SIGUSR1))
    return waiting_files, error_of(lambda: fit(signalled, [SavesTogether()], **NCCL))


def test_the_vote_costs_no_sync_and_without_it_the_ranks_part(tmp_path, scontrol_calls):
    for waiting_files, error in results(slurm_with_and_without, 2, str(tmp_path)):
        assert waiting_files == set()
        assert "but rank" in error  # where NCCL would hang, nullgpu names both collectives


class Uneven(Toy):
    """Rank 1 has two more batches."""

    def train_dataloader(self):
        return batches(4 + 2 * self.global_rank)

    def on_train_end(self):
        if self.global_rank == 1:  # pairs with rank 0's, after `fit` has returned there
            torch.distributed.barrier()


class Joins(Uneven):
    def on_train_epoch_start(self):
        self.join = self.trainer.strategy.model.join()
        self.join.__enter__()

    def on_train_epoch_end(self):
        self.join.__exit__(None, None, None)


class SkipsReductions(Uneven):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        with self.trainer.model.no_sync() if batch_idx >= 4 else nullcontext():
            self.manual_backward(self.layer(batch).sum())
        self.optimizers().step()


class TrainsAProbeOnRankZero(SkipsReductions):
    def train_dataloader(self):
        return batches(4)

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        if self.global_rank == 0:
            self.manual_backward(torch.ones((), requires_grad=True) * 2)


class NeverReduces(pl.strategies.DDPStrategy):
    """Each rank trains a member of an ensemble."""

    def configure_ddp(self):
        pass

    def training_step(self, *args):
        return self.lightning_module.training_step(*args)


def uneven_under_slurm(rank, folder, model, strategy):
    def train():
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        layout = GLOO | {"strategy": strategy()}
        trainer = pl.Trainer(max_epochs=2, use_distributed_sampler=False, limit_val_batches=0, **quiet, **layout)
        trainer.fit(module := model())
        if rank == 0:
            torch.distributed.barrier()
        return module.layer.weight.tolist()

    under_slurm(rank, folder)
    requeue._SECONDS_TO_MEET_AT_THE_END = 0.1
    patched = train()
    unstall.revert()
    return patched, train()


@pytest.mark.skipif(Version(pl.__version__) >= Version("2.5.2"), reason="stock broadcasts in every step")
@pytest.mark.parametrize(
    ("model", "strategy"),
    [(Joins, DDP), (SkipsReductions, DDP), (TrainsAProbeOnRankZero, DDP), (Uneven, NeverReduces)],
)
def test_the_vote_never_pairs_with_a_collective_of_a_job_whose_ranks_differ(tmp_path, model, strategy):
    for patched, stock in results(uneven_under_slurm, 2, str(tmp_path), model, strategy):
        assert patched == stock


class ReducesBetweenSteps(Toy):
    """Rank 0 does so at the end of one step, and rank 1 at the start of the next."""

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.reduce_if((self.global_rank, batch_idx) == (0, 2))

    def on_train_batch_start(self, batch, batch_idx):
        self.reduce_if((self.global_rank, batch_idx) == (1, 3))

    def reduce_if(self, is_due):
        if is_due:
            self.total = torch.ones(1, device=self.device)
            torch.distributed.all_reduce(self.total)


def reduce_between_timed_steps(rank):
    unstall.apply(skip=WATCHERS)
    fit(model := ReducesBetweenSteps(), max_time={"days": 1}, **NCCL)
    return model.total.item()


@pytest.mark.skipif(Version(pl.__version__) >= Version("2.5.2"), reason="stock broadcasts between the two hooks")
def test_the_steps_vote_takes_the_place_of_stocks_broadcast_among_the_programs_collectives():
    assert results(reduce_between_timed_steps, 2) == [2, 2]
