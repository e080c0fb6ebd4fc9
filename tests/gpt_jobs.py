"""Run the real training script on the tiny config, and keep what each rank did."""

import importlib
import os
import sys

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import probe
from ranks import launch, results
from records import read_records
from unstall.train.pretrain import config_folder

SHORT = ["trainer.max_steps=8", "trainer.val_check_interval=8", "trainer.limit_val_batches=1"]


def load_config(name):
    importlib.import_module("nemo.core.config")  # registers the multiply resolver
    with initialize_config_dir(str(config_folder()), version_base=None):
        config = compose(name, ["model.data.data_prefix=[corpus]"])
    return OmegaConf.create(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def run_script(rank, folder, overrides, environment, callbacks):
    os.environ.update(environment)
    os.chdir(folder.parent)  # runs in one folder share the sample corpus
    place = f"exp_manager.explicit_log_dir={folder}/results"
    sys.argv = [str(probe.SCRIPT), "--config-name", "tiny", place, *overrides]
    probe.run_script(folder, callbacks)
    return [getattr(callback, "reached", None) for callback in callbacks]


def train(folder, overrides=(), *, ranks=4, callbacks=(), **environment):
    """Each rank's record, and what each of its callbacks reached."""
    folder.mkdir(exist_ok=True)
    reached = results(run_script, ranks, folder, [f"trainer.devices={ranks}", *overrides], environment, callbacks)
    return read_records(folder, ranks), reached


def attempt(folder, overrides=(), *, ranks=4, callbacks=(), **environment):
    """Each rank's Outcome, for a job that may end early."""
    folder.mkdir(exist_ok=True)
    return launch(run_script, ranks, folder, overrides, environment, callbacks)


def checkpoints(folder, pattern="*.ckpt"):
    root = folder / "results" / "checkpoints"
    return sorted(str(path.relative_to(root)) for path in root.rglob(pattern))
