"""Break the NeMo job at TP=2 on emulated GPUs, let its launcher restart it, and compare it with an unbroken run.

    python benchmarks/recovery.py [SCENARIO...]

The launchers are train/torchrun.sh and train/slurm.sbatch, unchanged. The Slurm scenarios run only when named, and
submit to the cluster that `sbatch` finds, which must be this one machine with two GPUs declared.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from nullgpu.activate import environment as emulated_gpus

REPOSITORY = Path(__file__).resolve().parents[1]
TIMEOUT_SECONDS = 1800
STALL_SECONDS = 10
MAX_RESTARTS = 4
GAVE_UP = 3
JOB = [
    *("--config-name", "tiny", "model.tensor_model_parallel_size=2", "exp_manager.resume_if_exists=true"),
    *("trainer.max_steps=12", "trainer.val_check_interval=4"),
    *("model.hidden_dropout=0", "model.attention_dropout=0"),  # NeMo 1.x does not save the random state
    *(f"unstall.stall_after={STALL_SECONDS}", "unstall.give_up_after=2"),
]
Entry = dict[str, Any]


def torchrun(nodes: int, arguments: list[str], folder: Path, environment: dict[str, str]) -> int:
    """The status of the first agent that failed."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        settings = {"NODES": nodes, "GPUS": 2 // nodes, "MASTER_PORT": listener.getsockname()[1]}
    agents = []
    for node in range(nodes):
        variables = {name: str(value) for name, value in (settings | {"NODE_RANK": node}).items()}
        with open(folder / f"node{node}.log", "w") as log:
            command = [str(REPOSITORY / "train" / "torchrun.sh"), *arguments]
            agents.append(subprocess.Popen(command, cwd=folder, env=environment | variables, stdout=log, stderr=log))
    try:
        return next(filter(None, [agent.wait(TIMEOUT_SECONDS) for agent in agents]), 0)
    finally:
        for agent in agents:
            agent.terminate()


def one_node(arguments: list[str], folder: Path, environment: dict[str, str]) -> int:
    return torchrun(1, arguments, folder, environment)


def two_nodes(arguments: list[str], folder: Path, environment: dict[str, str]) -> int:
    return torchrun(2, arguments, folder, environment)


def slurm(arguments: list[str], folder: Path, environment: dict[str, str]) -> int:
    def ask(*command: str) -> str:
        return subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()

    for name in ("train", "patches"):
        (folder / name).symlink_to(REPOSITORY / name)
    size = ("--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=2", "--output=node0.log")
    job = ask("sbatch", "--parsable", *size, "train/slurm.sbatch", *arguments).partition(";")[0]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        while ask("squeue", "--noheader", "--jobs", job) and time.monotonic() < deadline:
            time.sleep(5)
        record = dict(field.split("=", 1) for field in ask("scontrol", "show", "job", job).split() if "=" in field)
    finally:
        ask("scancel", "--quiet", job)
    print(f"  Slurm: {record['JobState']}, requeued {record['Restarts']} times")
    return int(record["ExitCode"].partition(":")[0])


@dataclass(frozen=True)
class Scenario:
    launch: Callable[[list[str], Path, dict[str, str]], int]
    faults: str
    starts: list[int]
    """The step from which each attempt must start."""
    overrides: tuple[str, ...] = ()

    @property
    def is_hopeless(self) -> bool:
        return "always" in self.faults


UNBROKEN = Scenario(one_node, "", [0])
SCENARIOS = {
    # The kill tears step 8's -last checkpoint, just after its top-k one was saved.
    "one-node": Scenario(one_node, "stall@6 kill_in_save@8", [0, 4, 8]),
    # A timed checkpoint is always due here.
    "two-nodes": Scenario(two_nodes, "stall@6 kill_in_save@10", [0, 6, 9], ("unstall.checkpoint_minutes=0.0001",)),
    "give-up": Scenario(one_node, "stall@5 always", [0, 4, 4]),
    "slurm": Scenario(slurm, "stall@6 kill_in_save@8", [0, 4, 8]),
    "slurm-give-up": Scenario(slurm, "stall@5 always", [0, 4, 4]),
}


def run(scenario: Scenario, folder: Path) -> tuple[int, list[Entry]]:
    """The launcher's status, and both ranks' journals."""
    # Lightning adds the callbacks that an installed package names, so the script needs no change.
    package = folder / "plugin" / "faults-0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: faults\nVersion: 0\n")
    entry_point = "[pytorch_lightning.callbacks_factory]\nfaults=recovery_faults:callbacks\n"
    (package / "entry_points.txt").write_text(entry_point)
    environment = os.environ | emulated_gpus(devices=2)
    environment |= {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]]),
        "PYTHONPATH": os.pathsep.join([environment["PYTHONPATH"], str(package.parent), str(REPOSITORY / "benchmarks")]),
        "OMP_NUM_THREADS": "1",
        "MAX_RESTARTS": str(MAX_RESTARTS),
        "RECOVERY_FOLDER": str(folder),
        "RECOVERY_FAULTS": scenario.faults,
    }
    status = scenario.launch([*JOB, *scenario.overrides], folder, environment)
    return status, read_journal(folder, ranks=2)


def read_journal(folder: Path, ranks: int) -> list[Entry]:
    """Every rank's entries, in the order of time."""
    journal = [
        json.loads(line) | {"rank": rank}
        for rank in range(ranks)
        for path in folder.glob(f"rank{rank}.jsonl")
        for line in path.read_text().splitlines()
    ]
    return sorted(journal, key=lambda entry: entry["time"])


def numbers(journal: list[Entry]) -> set[str]:
    """A step that was repeated with other numbers makes a second entry."""
    compared = (entry for entry in journal if entry["event"] in ("step", "validation", "weights"))
    return {repr([entry[key] for key in ("rank", "event", "step", "value")]) for entry in compared}


def judge(scenario: Scenario, folder: Path, unbroken: list[Entry]) -> bool:
    status, journal = run(scenario, folder)
    starts = [entry for entry in journal if entry["event"] == "start" and entry["rank"] == 0]
    for fault in (entry for entry in journal if entry["event"] == "fault"):
        start = next((start for start in starts if start["time"] > fault["time"]), None)
        sequel = (
            f"resumed from step {start['step']}, {start['time'] - fault['time']:.0f} s later" if start else "the end"
        )
        print(f"  {fault['value']} at step {fault['step']}: {sequel}")

    checks = {f"attempts start from steps {scenario.starts}": [start["step"] for start in starts] == scenario.starts}
    if scenario.is_hopeless:
        summary = (folder / "node0.log").read_text(errors="replace")  # torchrun's own status is always 1
        checks[f"gives up with status {GAVE_UP}"] = status == GAVE_UP or f"exitcode  : {GAVE_UP} " in summary
    else:
        checks["ends with status 0"] = status == 0
        checks["losses, samples, validations and weights are the unbroken run's"] = numbers(journal) == numbers(
            unbroken
        )
    for title, passed in checks.items():
        print(f"  {'ok    ' if passed else 'FAILED'} {title}", flush=True)
    return all(checks.values())


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)))
def main(names: tuple[str, ...]) -> None:
    Path("nemo_experiments").mkdir(exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix="recovery-", dir="nemo_experiments")).resolve()
    print(f"The logs are in {os.path.relpath(root)}. The GPUs are emulated.\nunbroken", flush=True)
    status, unbroken = run(UNBROKEN, root / "unbroken")
    if status or not any(entry["event"] == "weights" for entry in unbroken):
        sys.exit("The unbroken run failed. See unbroken/node0.log there.")
    passed = []
    for name in names or [name for name, scenario in SCENARIOS.items() if scenario.launch is not slurm]:
        print(name, flush=True)
        passed.append(judge(SCENARIOS[name], root / name, unbroken))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
