"""Train the tiny config twice on four emulated GPUs, stock and patched, and compare the runs.

Arguments are passed on as Hydra overrides.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from records import RankRecord, read_records

RANKS = 4
Run = list[RankRecord]


def train(label: str, switch: str, folder: Path) -> Run:
    out = folder / label
    out.mkdir()
    log = out / "output.log"
    print(f"Training {label} NeMo at TP=4 (log: {log})", flush=True)
    probe = [sys.executable, str(Path(__file__).with_name("probe.py")), "--config-name", "tiny"]
    command = [sys.executable, "-m", "nullgpu", "--devices", str(RANKS), "--", *probe]
    settings = {"UNSTALL": switch, "PROBE_OUT": str(out), "OMP_NUM_THREADS": "1"}
    with open(log, "w") as output:
        arguments = [f'exp_manager.explicit_log_dir="{out}/results"', *sys.argv[1:]]
        result = subprocess.run([*command, *arguments], env=os.environ | settings, stdout=output, stderr=output)
    if result.returncode:
        sys.exit(f"{log.read_text(errors='replace')[-3000:]}\nThe {label} run failed with code {result.returncode}.")
    return read_records(out, RANKS)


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
    sys.exit(0 if report(stock, patched) else 1)


if __name__ == "__main__":
    main()
