"""Run a program's ranks as forks of this process, which has paid for the imports."""

import atexit
import json
import multiprocessing
import os
import select
import tempfile
import threading
import time
from collections.abc import Collection
from pathlib import Path

from composing.outcome import Outcome
from composing.program import Program
from lightning_api import pl
from loopback import free_port
from unstall.watch.record import read_json

HANG_SECONDS = 60


def launch(seed: int, kept_habits: Collection[str]) -> Outcome:
    """Patched if this process is."""
    program = Program.draw(seed, kept_habits)
    context, ports = multiprocessing.get_context("fork"), [free_port() for _ in program.runs]
    reader, writer = os.pipe()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "job").resolve()
        folder.mkdir()
        ranks = [
            context.Process(target=_run_rank, args=(program, rank, ports, folder, writer))
            for rank in range(program.job.ranks)
        ]
        for process in ranks:
            process.start()
        os.close(writer)
        output, all_closed = _read_until_closed(reader)
        statuses = []
        for process in ranks:
            process.join(5 if all_closed else 0)
            statuses.append(process.exitcode)
        for process in ranks:
            process.kill()
            process.join()
        saved = [_notes_file(folder, rank) for rank in range(len(ranks))]
        notes: list[list[str]] = [read_json(path) or [] for path in saved]
        files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
    return Outcome(statuses, notes, files, output, left_a_process=not all_closed)


def _read_until_closed(descriptor: int) -> tuple[str, bool]:
    """The watchdog's monitor holds the pipe too, so its verdict is in before this returns."""
    output, deadline = b"", time.monotonic() + HANG_SECONDS
    with open(descriptor, "rb", buffering=0) as pipe:
        while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]:
            piece = pipe.read(65536)
            if not piece:
                return output.decode(errors="replace"), True
            output += piece
    return output.decode(errors="replace"), False


def _notes_file(folder: Path, rank: int) -> Path:
    return folder.parent / f"notes{rank}.json"


def _launch_variables(program: Program, rank: int) -> dict[str, object]:
    ranks = program.job.ranks
    address = {"MASTER_ADDR": "127.0.0.1"}
    torchrun = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    slurm = {"PROCID": rank, "LOCALID": rank, "NODEID": 0, "NTASKS": ranks, "NTASKS_PER_NODE": ranks, "JOB_ID": 1}
    if program.job.launcher == "torchrun":
        return {**address, **torchrun, "TORCHELASTIC_RUN_ID": "none"}
    if program.job.launcher == "slurm":
        return {**address, **{f"SLURM_{name}": value for name, value in slurm.items()}, "SLURM_JOB_NAME": "job"}
    return {}


def _run_rank(program: Program, rank: int, ports: list[int], folder: Path, output: int) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.chdir(folder)
    os.environ.update({name: str(value) for name, value in _launch_variables(program, rank).items()})
    pl.utilities.rank_zero_only.rank = rank  # it was read on import
    notes: list[str] = []
    atexit._clear()
    try:
        program.execute(rank, ports, notes)
    finally:
        _notes_file(folder, rank).write_text(json.dumps(notes))
    # As Python does at its exit, and multiprocessing does not.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
