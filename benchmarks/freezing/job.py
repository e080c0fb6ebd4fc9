"""Run the NeMo script on emulated GPUs until it ends or every rank stands still."""

import faulthandler
import gc
import importlib
import json
import multiprocessing
import os
import re
import runpy
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

from tqdm import tqdm

from loopback import free_port
from nullgpu.activate import environment as emulated_gpus
from unstall.nccl import pin

SCRIPT = Path(__file__).resolve().parents[2] / "train" / "megatron_gpt_pretraining.py"
STRUCK = "struck"
"""The file that a fault touches in the job's folder. From then on, the ranks are watched for standing still."""
GIVE_UP_SECONDS = 600
_GPT = "nemo.collections.nlp.models.language_modeling.megatron_gpt_model"
_SMALLEST = [
    *("--config-name", "tiny", "model.num_layers=1", "model.hidden_size=16", "model.ffn_hidden_size=16"),
    *("model.encoder_seq_length=8", "model.micro_batch_size=1", "+trainer.num_sanity_val_steps=0"),
    "trainer.limit_val_batches=1",
]
_EMULATOR = re.compile(r"/nullgpu/\w+\.py|/torch/_ops\.py")


class JobFailed(Exception):
    """For a reason other than the injected fault."""


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.function} ({Path(self.file).name}:{self.line})"


@dataclass(frozen=True)
class Job:
    """One attempt, on two nodes. Jobs in the same parent folder share the sample corpus."""

    folder: Path
    ranks: int
    overrides: Sequence[str]
    callbacks: Callable[[], list[Any]]
    """Called in each rank."""
    still_seconds: float
    """The job hangs if no rank's stack changes for this long."""
    environment: dict[str, str] = field(default_factory=dict)

    def reports(self) -> list[dict[str, Any]]:
        """The watchdog's."""
        return [json.loads(path.read_text()) for path in self.folder.glob("results/unstall_reports/*/report.json")]

    def failure(self, what: str) -> JobFailed:
        return JobFailed(f"{(self.folder / 'job.log').read_text(errors='replace')[-3000:]}\n{self.folder.name} {what}.")


@dataclass(frozen=True)
class Outcome:
    statuses: list[int | None]
    """None for a rank that was still there."""
    stacks: list[list[Frame]]
    """Each rank's, innermost frame first. Empty unless the job hung."""


@contextmanager
def warm_server(environment: dict[str, str]) -> Iterator[Callable[[Job], Outcome]]:
    """Gives a function that runs a job. Its ranks are forked from one process, which imports NeMo in `environment`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("UNSTALL")}
    with mock.patch.dict(os.environ, inherited | environment, clear=True):
        os.environ.update(emulated_gpus(devices=4), OMP_NUM_THREADS="1")
        # A spawned process gets this one's sys.path, which lacks whatever `environment` put on PYTHONPATH.
        paths = os.environ["PYTHONPATH"].split(os.pathsep)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server:
            server.submit(_warm_up, paths).result()
            yield lambda job: server.submit(_run, job).result()


def _warm_up(paths: list[str]) -> None:
    sys.path[:0] = paths
    pin.load()  # as the script does, before torch
    importlib.import_module(_GPT)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which each killed rank would leak
    gc.freeze()  # or each rank's collector would copy every page


def _run(job: Job) -> Outcome:
    job.folder.mkdir(exist_ok=True)
    (job.folder / STRUCK).unlink(missing_ok=True)
    port, context = free_port(), multiprocessing.get_context("fork")
    ranks = [context.Process(target=_run_rank, args=(job, rank, port)) for rank in range(job.ranks)]
    try:
        for rank in ranks:
            rank.start()
        stacks = _wait_for_a_standstill(job, ranks)
        return Outcome([rank.exitcode for rank in ranks], stacks)
    finally:
        for rank in ranks:
            if rank.is_alive():
                rank.kill()
                rank.join()


def _wait_for_a_standstill(job: Job, ranks: Sequence[BaseProcess]) -> list[list[Frame]]:
    """The stacks, or none if the ranks exit."""
    started = changed = time.monotonic()
    seen: list[list[Frame]] = []
    while any(rank.is_alive() for rank in ranks):
        time.sleep(0.3)
        if time.monotonic() - started > GIVE_UP_SECONDS:
            raise job.failure(f"neither ended nor stood still in {GIVE_UP_SECONDS} s")
        if not (job.folder / STRUCK).exists():
            if any(rank.exitcode for rank in ranks):
                raise job.failure("failed before its fault")
            continue
        stacks = _stacks(job, ranks)
        if stacks != seen:
            seen, changed = stacks, time.monotonic()
        elif time.monotonic() - changed > job.still_seconds:
            return stacks
    return []


def _stacks(job: Job, ranks: Sequence[BaseProcess]) -> list[list[Frame]]:
    files = [job.folder / f"rank{number}.stack" for number in range(job.ranks)]
    for rank, file in zip(ranks, files, strict=True):
        os.truncate(file, 0)
        if rank.pid and rank.is_alive():
            os.kill(rank.pid, signal.SIGUSR2)
    time.sleep(0.3)
    dumps = (re.findall(r'File "(.+)", line (\d+) in (.+)', file.read_text()) for file in files)
    return [[Frame(file, int(line), name) for file, line, name in dump if not _EMULATOR.search(file)] for dump in dumps]


def _run_rank(job: Job, rank: int, port: int) -> None:
    from lightning_api import Trainer, pl

    with open(job.folder / "job.log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    stack_file = os.open(job.folder / f"rank{rank}.stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(signal.SIGUSR2, stack_file, all_threads=False)
    each = job.ranks // 2
    place = {"RANK": rank, "LOCAL_RANK": rank % each, "GROUP_RANK": rank // each, "WORLD_SIZE": job.ranks}
    place |= {"LOCAL_WORLD_SIZE": each, "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    os.environ.update(job.environment, GLOO_SOCKET_IFNAME="lo")
    pl.utilities.rank_zero_only.rank = rank  # it was read when the server imported Lightning
    os.chdir(job.folder.parent)
    stock_fit = Trainer.fit

    def fit(trainer: Any, model: Any) -> None:
        trainer.callbacks += job.callbacks()
        stock_fit(trainer, model)

    Trainer.fit = fit
    settings = [f"trainer.devices={each}", "trainer.num_nodes=2", f"model.global_batch_size={job.ranks // 4}"]
    settings.append(f"exp_manager.explicit_log_dir={job.folder}/results")
    sys.argv = [str(SCRIPT), *_SMALLEST, *settings, *job.overrides]
    runpy.run_path(str(SCRIPT), run_name="__main__")
