"""Run a function on several ranks, each forked from a server that has paid for the imports once."""

import importlib
import multiprocessing
import os
import pickle
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from loopback import free_port

REPOSITORY = Path(__file__).resolve().parents[1]
HANG_SECONDS = 300

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload"])


@dataclass
class Outcome:
    exit_code: int
    output: str
    value: object


def launch(function, ranks, *args):
    """Each rank's Outcome of `function(rank, *args)`, in torchrun's environment. A hang fails the test."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        stems = [Path(folder, str(rank)) for rank in range(ranks)]
        processes = [
            _context.Process(target=_run_rank, args=(function, args, rank, ranks, port, stem))
            for rank, stem in enumerate(stems)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + HANG_SECONDS
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        outcomes = [_outcome(process, stem) for process, stem in zip(processes, stems, strict=True)]
    assert not hung, f"ranks {hung} hung\n{_tails(outcomes)}"
    return outcomes


def results(function, ranks, *args):
    """What `function(rank, *args)` returns on each rank. Every rank must succeed."""
    outcomes = launch(function, ranks, *args)
    assert [outcome.exit_code for outcome in outcomes] == [0] * ranks, _tails(outcomes)
    return [outcome.value for outcome in outcomes]


def join_world(rank):
    import torch

    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl")
    torch.distributed.barrier()


def _run_rank(function, args, rank, ranks, port, stem):
    with open(stem.with_suffix(".log"), "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
    os.environ.update({name: str(value) for name, value in place.items()})
    importlib.import_module(
        "lightning_api"
    ).pl.utilities.rank_zero_only.rank = rank  # it was read when the server imported
    stem.with_suffix(".value").write_bytes(pickle.dumps(function(rank, *args)))


def _outcome(process, stem):
    value = stem.with_suffix(".value")
    output = stem.with_suffix(".log").read_text(errors="replace")
    return Outcome(process.exitcode, output, pickle.loads(value.read_bytes()) if value.exists() else None)


def _tails(outcomes):
    return "\n".join(f"--- rank {rank}, exit {o.exit_code}\n{o.output[-2500:]}" for rank, o in enumerate(outcomes))
