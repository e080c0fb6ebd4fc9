"""Keep a stock job and a patched job alive together, and let each train a few steps at a time.

So both meet the same load, and each starts as a user's would. A meter is a generator that runs inside every rank:
it gets the LightningModule, each `yield` lets one step pass, and what it returns comes back here.
"""

import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

import nullgpu
from lightning_api import Callback, Trainer, pl
from loopback import free_port
from paired import machine
from paired.jobs import Job

Steps = Generator[None, None, Any]
Meter = Callable[[Any], Steps]
SIDES = ("stock", "patched")
HANG_SECONDS = 900


class JobFailed(Exception):
    pass


class RunningJob:
    def __init__(self, job: Job, side: str, folder: Path) -> None:
        self._side, self._folder = side, folder
        context: Any = multiprocessing.get_context("fork" if machine.emulated() else "spawn")
        port = free_port()
        self._pipes, self._ranks = [], []
        for rank in range(job.ranks):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._ranks.append(context.Process(target=_run_rank, args=(job, side, folder, rank, port, theirs)))
            self._ranks[-1].start()

    def run(self, meter: Meter) -> list[Any]:
        """Each rank's result."""
        self.start(meter)
        return self.results()

    def start(self, meter: Meter | None) -> None:
        try:
            for pipe in self._pipes:
                pipe.send(meter)
        except OSError:
            raise self._failure() from None

    def results(self) -> list[Any]:
        for pipe in self._pipes:
            if pipe not in wait([pipe, *(rank.sentinel for rank in self._ranks)], HANG_SECONDS):
                raise self._failure()
        try:
            return [pipe.recv() for pipe in self._pipes]
        except (EOFError, OSError):
            raise self._failure() from None

    def finish(self) -> None:
        self.start(None)
        for rank in self._ranks:
            rank.join(HANG_SECONDS)
            if rank.exitcode != 0:
                raise self._failure()

    def kill(self) -> None:
        for rank in self._ranks:
            rank.kill()
            rank.join()

    def _failure(self) -> JobFailed:
        ended = wait([rank.sentinel for rank in self._ranks], 5)
        number = next((number for number, rank in enumerate(self._ranks) if rank.sentinel in ended), 0)
        log = (self._folder / f"rank{number}.log").read_text(errors="replace")
        return JobFailed(f"{log[-4000:]}\nRank {number} of the {self._side} job {'ended' if ended else 'hung'}.")


@contextmanager
def both_sides(job: Job) -> Iterator[dict[str, RunningJob]]:
    """The two jobs, warmed up."""
    if machine.emulated():
        for name in job.imports:
            importlib.import_module(name)
    with ExitStack() as cleanup:
        sides = {}
        for side in SIDES:
            sides[side] = RunningJob(job, side, Path(cleanup.enter_context(tempfile.TemporaryDirectory())))
            cleanup.callback(sides[side].kill)
            sides[side].run(partial(skip, job.warm_up_steps))
        yield sides
        for side in reversed(SIDES):
            sides[side].finish()


def alternate(sides: dict[str, RunningJob], meter: Meter, pairs: int) -> list[dict[str, list[Any]]]:
    """Stock, patched, patched, stock and so on, so that neither always goes first."""
    return [_pair(sides, meter, SIDES[:: -1 if pair % 2 else 1]) for pair in range(pairs)]


def _pair(sides: dict[str, RunningJob], meter: Meter, order: tuple[str, ...]) -> dict[str, list[Any]]:
    if not machine.emulated():
        return {side: sides[side].run(meter) for side in order}
    # With no GPU to share, and only CPU time to count, the scheduler can interleave the two far more finely.
    for side in order:
        sides[side].start(meter)
    return {side: sides[side].results() for side in order}


def skip(steps: int, module: Any = None) -> Steps:
    for _ in range(steps):
        yield


class _TakeTurns(Callback):
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._parent = pipe, os.getppid()
        self._running: Steps | None = None

    def on_train_batch_start(self, trainer: Trainer, module: Any, *args: Any) -> None:
        while self._running or self._start_next_meter(trainer, module):
            try:
                return next(self._running)  # type: ignore[arg-type]
            except StopIteration as end:
                torch.cuda.synchronize()  # the other job gets an idle device
                self._running = None
                self._pipe.send(end.value)

    def _start_next_meter(self, trainer: Trainer, module: Any) -> bool:
        while not self._pipe.poll(5):
            if os.getppid() != self._parent:
                os._exit(1)
        meter = self._pipe.recv()
        self._running = meter and meter(module)
        trainer.should_stop = meter is None
        return meter is not None


def _run_rank(job: Job, side: str, folder: Path, rank: int, port: int, pipe: Connection) -> None:
    os.chdir(folder)
    with open(f"rank{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]  # Lightning would take an allocation's one task for the whole job
    as_torchrun = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": job.ranks}
    as_torchrun |= {"LOCAL_WORLD_SIZE": job.ranks, "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": port}
    os.environ.update({name: str(value) for name, value in as_torchrun.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", UNSTALL="on" if side == "patched" else "off", WANDB_MODE="disabled")
    os.environ["UNSTALL_STALL_AFTER"] = str(HANG_SECONDS)  # the watchdog runs, but waiting for a turn is no stall
    pl.utilities.rank_zero_only.rank = rank  # it was read on import
    if machine.emulated():
        nullgpu.set_values(False)
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})  # with its twin: a shared machine's cores differ in speed
        torch.cuda._is_in_bad_fork = lambda: False  # importing NeMo 2 starts CUDA; an emulated device survives a fork
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    stock_fit = Trainer.fit

    def fit(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        trainer.callbacks.insert(0, _TakeTurns(pipe))
        trainer.num_sanity_val_steps = 0
        stock_fit(trainer, *args, **kwargs)

    Trainer.fit = fit
    _with_room_for_frames(job.train)


def _with_room_for_frames(function: Callable[[], object]) -> None:
    """Python 3.11 keeps frames in 16 KB chunks, and maps a new one whenever a call crosses the edge of the last.

    Which calls do is chance, and moves a job's CPU time by several percent. A frame this large gets a chunk with no
    edge in reach.
    """
    function()


_with_room_for_frames.__code__ = _with_room_for_frames.__code__.replace(co_stacksize=1 << 16)
