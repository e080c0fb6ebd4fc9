"""whole_saves and whole_resume in the real job. A copy of the folder at some moment is what a kill then would leave."""

import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import unstall
from gpt_jobs import attempt, checkpoints, train
from injecting.callback import InjectingCallback
from injecting.faults import kill, tear_the_file
from injecting.injector import fail_at
from lightning_api import Callback, Trainer

JOB = [
    *(
        "model.tensor_model_parallel_size=2",
        "model.num_layers=1",
        "model.hidden_dropout=0",
        "model.attention_dropout=0",
    ),
    *("trainer.val_check_interval=2", "trainer.limit_val_batches=1", "+trainer.num_sanity_val_steps=0"),
    *("exp_manager.resume_if_exists=true", "+model.optim.sched.max_steps=8"),
]
LAYOUTS = {"rank_folders": [], "distributed": ["model.mcore_gpt=true", "model.gradient_accumulation_fusion=true"]}


def listing(folder):
    return {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


class CopyBeforeEachChange(Callback):
    def __init__(self, copies):
        self.copies, self.busy, self.seen = copies, False, None

    def on_train_start(self, trainer, *args):
        self.trainer, self.folder = trainer, Path(trainer.checkpoint_callback.dirpath)
        sys.addaudithook(self.before)

    def before(self, event, arguments):
        if (
            self.busy
            or self.trainer.global_step > 4
            or event not in ("open", "os.rename", "os.remove", "shutil.rmtree")
        ):
            return
        path = str(arguments[0])
        if path.endswith(("common.pt", "metadata.json", "unfinished", ".ckpt")) or event == "shutil.rmtree":
            self.busy = True
            while not self.copy():
                pass
            self.busy = False

    def copy(self):
        """False if the other rank changed the folder meanwhile."""
        copy = self.copies / str(self.trainer.global_rank) / str(time.monotonic_ns())
        with suppress(OSError):
            if (files := listing(self.folder)) == self.seen or not files:
                return True
            for path in sorted(self.folder.rglob("*"), key=lambda path: path.stat().st_mtime):  # the order matters
                twin = copy / "results" / "checkpoints" / path.relative_to(self.folder)
                (twin if path.is_dir() else twin.parent).mkdir(parents=True, exist_ok=True)
                if path.is_file():
                    shutil.copyfile(path, twin)
            if listing(self.folder) == files == listing(copy / "results" / "checkpoints"):
                self.seen = files
                return True
        shutil.rmtree(copy, ignore_errors=True)
        return False


def choice(job):
    from nemo.utils import exp_manager

    trainer = Trainer(accelerator="cpu", logger=False)
    exp_manager.check_resume(trainer, job / "results", resume_if_exists=True, resume_ignore_no_checkpoint=True)
    return trainer.ckpt_path and Path(trainer.ckpt_path)


def whole_steps(job, shards):
    """By name, and by loading: nothing here uses the patches' own judgement."""
    folder, steps = job / "results" / "checkpoints", {}
    for path in folder.glob("*step=*"):
        if listing(path).keys() == shards:
            steps[path.name] = torch.load(path / "common.pt", map_location="cpu")["global_step"]
    for path in folder.glob("mp_rank_00/*.ckpt"):
        with suppress(FileNotFoundError, RuntimeError, EOFError):
            parts = [torch.load(folder / f"mp_rank_0{rank}" / path.name, map_location="cpu") for rank in range(2)]
            (steps[path.name],) = {part["global_step"] for part in parts}
    return steps


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_kill_at_any_moment_resumes_from_the_newest_whole_checkpoint(tmp_path, layout):
    job, copies = [*JOB, *LAYOUTS[layout]], tmp_path / "copies"
    unbroken, _ = train(
        tmp_path / "job", [*job, "trainer.max_steps=6"], ranks=2, callbacks=[CopyBeforeEachChange(copies)]
    )
    shards = listing(choice(tmp_path / "job")).keys()

    unstall.apply()
    between_top_k_and_last = []
    for rank in "01":
        reached = []
        for copy in sorted((copies / rank).iterdir()):
            whole, chosen = whole_steps(copy, shards), choice(copy)
            reached.append(whole[chosen.name] if chosen else 0)
            assert reached[-1] == max(whole.values(), default=0), listing(copy)
            if reached[-1] == 4 and "last" not in chosen.name:
                between_top_k_and_last.append(copy)
        assert reached == sorted(reached)
        assert set(reached) == {0, 2, 4}

    # The new top-k checkpoint is in place, and the one that it displaces is not yet removed.
    killed = shutil.move(between_top_k_and_last[0], tmp_path / "killed")
    resumed, _ = train(killed, [*job, "trainer.max_steps=6"], ranks=2)
    for name in ("reduced_train_loss", "consumed_samples"):
        assert resumed[0].series(name) == unbroken[0].series(name)[4:]
    assert [rank.weights for rank in resumed] == [rank.weights for rank in unbroken]
    assert not list(killed.rglob("*unfinished"))


def test_stock_resumes_from_a_timed_checkpoint_as_if_nothing_had_happened(tmp_path):
    job = [*JOB, "model.tensor_model_parallel_size=1", "model.sequence_parallel=false", "trainer.devices=1"]
    job += ["trainer.val_check_interval=5", "trainer.max_steps=6", "unstall.checkpoint_minutes=0.00001"]
    (unbroken,), _ = train(tmp_path / "unbroken", job, ranks=1)
    attempt(tmp_path / "job", job, ranks=1, callbacks=[InjectingCallback(fail_at(0, 4, kill, place="optimizer"))])
    (resumed,), _ = train(tmp_path / "job", job, ranks=1, UNSTALL="off")
    assert resumed.series("consumed_samples") == [32, 40, 48]  # no save between step 3 and the validation
    assert resumed.logged_without_timings() == unbroken.logged_without_timings()[3:]
    assert resumed.weights == unbroken.weights


def wait_for_rank_zeros_part(at):
    previous, deadline = Path(at.path).parents[1] / "mp_rank_00", time.monotonic() + 60
    while any(previous.glob("*step=2*-last.ckpt")) and time.monotonic() < deadline:
        time.sleep(0.05)


def test_we_resume_from_what_a_kill_left_of_stock_and_stock_resumes_from_us(tmp_path):
    job = tmp_path / "job"
    torn = fail_at(1, 4, tear_the_file, wait_for_rank_zeros_part, kill, place="last_checkpoint_written")
    outcomes = attempt(job, [*JOB, "trainer.devices=2"], ranks=2, callbacks=[InjectingCallback(torn)], UNSTALL="off")
    assert outcomes[1].exit_code == -signal.SIGKILL
    ((name, step),) = whole_steps(job, None).items()
    assert (step, "last" in name) == (4, False)  # stock has lost both -last checkpoints

    resumed, _ = train(job, [*JOB, "trainer.max_steps=6"], ranks=2)
    assert resumed[0].series("consumed_samples") == [40, 48]
    assert (len(checkpoints(job, "*-last.ckpt")), len(checkpoints(job, "*.set_aside"))) == (2, 3)

    by_stock, _ = train(job, [*JOB, "trainer.max_steps=7"], ranks=2, UNSTALL="off")
    assert by_stock[0].series("consumed_samples") == [56]
