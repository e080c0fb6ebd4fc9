"""Train the tiny config twice on four emulated GPUs, stock and patched, and compare the runs. Then hang a third.

Arguments are passed on as Hydra overrides.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from records import RankRecord, read_records
from unstall.watch.settings import STALLED_STATUS

RANKS = 4
HANGING_RANK, HANGING_STEP = 2, 4
STALL_AFTER = "10s"
Run = list[RankRecord]


def run_job(title: str, script: str, out: Path, expected_status: int = 0, **variables: str) -> str:
    """Returns the job's output."""
    out.mkdir()
    log = out / "output.log"
    print(f"{title} (log: {log})", flush=True)
    job = [sys.executable, str(Path(__file__).with_name(script)), "--config-name", "tiny"]
    command = [sys.executable, "-m", "nullgpu", "--devices", str(RANKS), "--", *job]
    variables |= {"PROBE_OUT": str(out), "OMP_NUM_THREADS": "1"}
    with open(log, "w") as output:
        arguments = [f'exp_manager.explicit_log_dir="{out}/results"', *sys.argv[1:]]
        result = subprocess.run([*command, *arguments], env=os.environ | variables, stdout=output, stderr=output)
    text = log.read_text(errors="replace")
    if result.returncode != expected_status:
        sys.exit(f"{text[-3000:]}\nThe {out.name} run ended with code {result.returncode}, not {expected_status}.")
    return text


def train(label: str, switch: str, folder: Path) -> Run:
    run_job(f"Training {label} NeMo at TP=4", "probe.py", folder / label, UNSTALL=switch)
    return read_records(folder / label, RANKS)


def show_a_hang(folder: Path) -> bool:
    """Print what the watchdog says in the job's log. Returns whether it blamed the right rank."""
    title = f"\nNow rank {HANGING_RANK} hangs after {HANGING_STEP} steps, with the watchdog's limit at {STALL_AFTER}"
    variables = {"UNSTALL": "on", "UNSTALL_STALL_AFTER": STALL_AFTER, "UNSTALL_ON_STALL": "exit"}
    reports = folder / "hang" / "reports"
    log = run_job(title, "demo_hang.py", folder / "hang", STALLED_STATUS, UNSTALL_REPORT_DIR=str(reports), **variables)
    start = log.index("unstall: no progress")
    print(f"\n{log[start : log.index('unstall: ending the job', start)].rstrip()}")
    print(f"\nThe watchdog then ended the job with status {STALLED_STATUS}, for a launcher to restart it.")
    return [json.loads(path.read_text())["suspect_ranks"] for path in reports.glob("*/report.json")] == [[HANGING_RANK]]


def first_and_last(run: Run, name: str) -> str:
    values = run[0].series(name)
    return f"{values[0]:.4f} -> {values[-1]:.4f}" if values else "none logged"


def report(stock: Run, patched: Run) -> bool:
    rows: dict[str, Callable[[Run], str]] = {
        "Host syncs a step, rank 0": lambda run: f"{run[0].syncs_per_step():.1f}",
        "Host syncs a step, ranks 1-3": lambda run: " ".join(f"{rank.syncs_per_step():.1f}" for rank in run[1:]),
        "Training loss": lambda run: first_and_last(run, "reduced_train_loss"),
        "Validation loss": lambda run: first_and_last(run, "val_loss"),
    }
    print(f"\n{'':32}{'stock':20}patched")
    for title, cell in rows.items():
        print(f"{title:32}{cell(stock):20}{cell(patched)}")

    pairs = list(zip(stock, patched, strict=True))
    verdicts = {
        "Logged values, timings aside": all(a.logged_without_timings() == b.logged_without_timings() for a, b in pairs),
        "Final weights": all(a.weights == b.weights for a, b in pairs),
    }
    for title, same in verdicts.items():
        print(f"{title:32}{'the same, bit for bit, on every rank' if same else 'DIFFERENT'}")
    print(f"\nSyncs are the mean of {len(stock[0].syncs)} steps, leaving out warm-up and validation. Each step logs.")
    print("The GPUs are emulated by nullgpu. The counts come from PyTorch's real CUDA host code; no speed is measured.")
    return all(verdicts.values())


def main() -> None:
    Path("nemo_experiments").mkdir(exist_ok=True)
    folder = Path(os.path.relpath(tempfile.mkdtemp(prefix=time.strftime("demo-%Y%m%d-%H%M-"), dir="nemo_experiments")))
    stock, patched = train("stock", "off", folder), train("patched", "on", folder)
    for checkpoint in sorted(folder.glob("patched/results/checkpoints/*00/*-last.ckpt")):
        print(f"Checkpoint (rank 0's part): {checkpoint}")
    is_same = report(stock, patched)
    sys.exit(0 if show_a_hang(folder) and is_same else 1)


if __name__ == "__main__":
    main()
