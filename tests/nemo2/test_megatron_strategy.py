"""train/nemo2_gpt_pretraining.py, stock against patched."""

import json
import os
import runpy
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import nullgpu
import probe
import unstall
from comparisons import assert_same_numbers, validation_waiting_files, waiting_files
from lightning_api import Callback
from ranks import REPOSITORY, launch
from records import read_records
from toys import StuckDevice
from unstall.train.corpus import write_sample_corpus

TP2 = ["--tensor-parallel=2"]


def run_example(rank, folder, arguments, skip, callbacks, adjust):
    from nemo.collections import llm

    if skip is not None:
        unstall.apply(skip=skip)
    os.chdir(folder.parent)
    write_sample_corpus(folder.parent / "corpus" / "topics")
    example = runpy.run_path(str(REPOSITORY / "train" / "nemo2_gpt_pretraining.py"))
    job = example["build"](example["parse"](["corpus/topics", f"--results={folder}", "--steps=8", *arguments]))
    job["trainer"].num_sanity_val_steps = 0
    if adjust:
        adjust(job)
    probe.record_next_fit(folder, callbacks)
    llm.train(**job)
    return [getattr(callback, "reached", None) for callback in callbacks]


def attempt(folder, arguments, ranks=2, skip=(), callbacks=(), adjust=None):
    folder.mkdir(exist_ok=True)
    return launch(run_example, ranks, folder, arguments, skip, callbacks, adjust)


def train(folder, arguments, ranks=2, **options):
    outcomes = attempt(folder, arguments, ranks, **options)
    assert [outcome.exit_code for outcome in outcomes] == [0] * ranks, outcomes[0].output[-3000:]
    lines = [line for line in outcomes[0].output.splitlines() if line.startswith("Training epoch")]
    printed = [[cell for cell in line.split(" | ") if "timing" not in cell and "per_sec" not in cell] for line in lines]
    return SimpleNamespace(records=read_records(folder, ranks), reached=[o.value for o in outcomes], printed=printed)


def checkpoints(folder):
    return sorted(path.parent.name for path in folder.glob("*/checkpoints/*/weights") if any(path.iterdir()))


def stuck_device():
    return [StuckDevice(4, 100, nullgpu.finish_queued_work)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nemo2")
    stock, patched = train(folder / "stock", TP2, skip=None), train(folder / "patched", TP2, callbacks=stuck_device())
    return SimpleNamespace(folder=folder, stock=stock, patched=patched)


def test_the_loss_falls_with_stocks_numbers_lines_and_checkpoints(runs):
    losses = runs.patched.records[0].series("reduced_train_loss")
    assert losses[-1] < losses[0] - 0.5
    assert_same_numbers(runs.stock.records, runs.patched.records)
    assert len(runs.stock.printed) == 8
    assert runs.patched.printed == runs.stock.printed
    assert checkpoints(runs.folder / "patched") == checkpoints(runs.folder / "stock") != []


def test_stock_waits_at_every_known_site_and_patched_nowhere(runs):
    lightning = {"module.py", "apply_func.py", "ddp.py"}
    nemo = {"timers.py", "preemption.py", "megatron_parallel.py"}
    megatron = {"clip_grads.py", "utils.py", "rerun_state_machine.py"}
    assert [waiting_files(rank) for rank in runs.stock.records] == [lightning | nemo | megatron] * 2
    assert [waiting_files(rank) | validation_waiting_files(rank) for rank in runs.patched.records] == [set()] * 2
    assert runs.patched.reached == [[[0, 1]]] * 2


@pytest.fixture(scope="module")
def without_printer_patch(runs):
    return train(runs.folder / "printer", TP2, skip=["progress_printer"])


def test_the_logged_rate_belongs_to_its_own_steps_timing(without_printer_patch):
    record = without_printer_patch.records[0]
    pairs = zip(record.series("tokens_per_sec_per_gpu"), record.series("train_step_timing in s"), strict=True)
    assert [rate * seconds for rate, seconds in pairs] == pytest.approx([8 * 64 / 2] * 8)


def test_without_its_patch_the_printer_waits_rather_than_print_stale_values(runs, without_printer_patch):
    job = without_printer_patch
    assert [waiting_files(rank) for rank in job.records] == [{"scalars.py"}, set()]
    assert job.printed == runs.stock.printed


@pytest.mark.slow
def test_each_resumes_from_the_others_checkpoint(runs):
    resumed = [
        train(shutil.copytree(runs.folder / source, runs.folder / f"from_{source}"), [*TP2, "--steps=10"], skip=skip)
        for source, skip in (("patched", None), ("stock", ()))
    ]
    assert resumed[0].records[0].series("global_step") == [8, 9]
    assert_same_numbers(resumed[0].records, resumed[1].records)


class SlowStepOnRankOne(Callback):
    def on_train_batch_start(self, trainer, *args):
        while (trainer.global_rank, trainer.global_step) == (1, 4) and not list(Path().glob("reports/*/report.json")):
            time.sleep(0.1)


def watch_closely(job):
    unstall.apply(stall_after=5, report_dir="reports")


def test_the_printers_empty_gather_on_rank_zero_is_no_mismatch(tmp_path):
    train(tmp_path / "job", [*TP2, "--steps=6"], callbacks=[SlowStepOnRankOne()], adjust=watch_closely)
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("reports/*/re*.json")]
    assert ("missing_rank", [1]) in [(report["kind"], report["suspect_ranks"]) for report in reports]


def unguarded_pipeline(job):
    job["model"].config.batch_p2p_sync = False


@pytest.mark.slow
def test_pipeline_and_data_parallel(runs):
    layout = {"arguments": ["--pipeline-parallel=2"], "ranks": 4}
    stock = train(runs.folder / "pp_stock", skip=None, **layout)
    patched = train(runs.folder / "pp_patched", **layout, adjust=unguarded_pipeline, callbacks=stuck_device())
    assert_same_numbers(stock.records, patched.records)
    assert {"megatron_parallel.py", "p2p_communication.py"} < waiting_files(stock.records[0])
    assert [waiting_files(rank) for rank in patched.records] == [set()] * 4
    assert patched.reached == [[[0, 1]]] * 4


class PoisonOneRank(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, model, *args):
        if (trainer.global_rank, trainer.global_step) == (1, self.step):
            weight = next(p for name, p in model.named_parameters() if "linear_fc1.weight" in name)
            weight.register_hook(lambda gradient: gradient * torch.nan)


def checkpoint_every_step(job):
    job["log"].ckpt._every_n_train_steps, job["log"].ckpt._every_n_epochs = 1, 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "adjust", "last_saved"),
    [(2, None, []), (7, None, []), (2, checkpoint_every_step, ["16.0-last"])],
    ids=["mid_run", "before_validation", "before_a_checkpoint"],
)
def test_a_nan_stops_every_rank_before_a_checkpoint_can_hold_it(runs, tmp_path, step, adjust, last_saved):
    folder = runs.folder / tmp_path.name
    for outcome in attempt(folder, TP2, callbacks=[PoisonOneRank(step)], adjust=adjust):
        assert outcome.exit_code == 1
        assert f"Rank 1, step {step}: found NaN or Inf" in outcome.output, outcome.output[-3000:]
    assert [
        name.partition("consumed_samples=")[2] for name in checkpoints(folder) if name.endswith("-last")
    ] == last_saved


class Preempt(Callback):
    def on_train_batch_start(self, trainer, *args):
        if (trainer.global_rank, trainer.global_step) == (1, 2):
            os.kill(os.getpid(), signal.SIGTERM)


def test_sigterm_to_one_rank_gives_a_checkpoint_and_a_clean_stop(runs):
    outcomes = attempt(runs.folder / "preempted", TP2, callbacks=[Preempt()])
    assert [outcome.exit_code for outcome in outcomes] == [0, 0], outcomes[0].output[-3000:]
    assert [name.partition("consumed_samples=")[2] for name in checkpoints(runs.folder / "preempted")] == ["32.0-last"]
