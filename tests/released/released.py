"""What the tests of version 0.1.0's public names and formats share.

The samples were written by that version. Never regenerate them, and change these tests only to add to them. They use
public names and command lines alone, so they hold however the package is laid out inside.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from ranks import HANG_SECONDS, REPOSITORY

SAMPLES = Path(__file__).resolve().parent / "samples"
BOOT_FOLDER = REPOSITORY / "patches" / "unstall" / "startup" / "boot"
STATE_AFTER_A_TRIGGER = """
import importlib.util
importlib.util.find_spec("torch")  # the hook acts on this, and torch need not load
import unstall
print({patch.name: patch.state for patch in unstall.status()}["log_upload"])
"""


def sample(name):
    return json.loads((SAMPLES / name).read_text())


def run(environment, program, *arguments, **variables):
    """Run one of this environment's programs: `python`, `unstall` or `nullgpu`."""
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    environment = environment | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=HANG_SECONDS)


def lost_keys(stored, current, free=(), path=""):
    """The keys of stored JSON that current JSON lacks or gives another type. Keys under those in `free` are data."""
    if stored is None or current is None:
        return []
    if _json_type(stored) != _json_type(current):
        return [f"{path} (type)"]
    if isinstance(stored, list) and stored and current:
        return lost_keys(stored[0], current[0], free, f"{path}[]")
    if not isinstance(stored, dict):
        return []
    lost = [f"{path}.{key}" for key in stored if key not in current]
    for key in (stored.keys() & current.keys()) - set(free):
        lost += lost_keys(stored[key], current[key], free, f"{path}.{key}")
    return lost


def _json_type(value):
    return float if type(value) is int else type(value)


def stalled_job(rank, folder, fault, arguments, variables):
    """Two ranks on gloo. At step 2, rank 1 sleeps or is stopped by a signal."""
    import torch

    import unstall
    from lightning_api import LightningModule, Trainer

    class Stalls(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, step):
            if (rank, step) == (1, 2):
                if fault == "stop":
                    os.kill(os.getpid(), signal.SIGSTOP)
                time.sleep(1000)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    os.chdir(folder)
    os.environ.update(variables)
    sys.argv = ["job.py"]  # attempt.json holds a hash of the command line
    unstall.apply(**arguments)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False)
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Stalls(), torch.utils.data.DataLoader(torch.ones(16, 4)))
