"""The script as users start it, in processes of its own. Two ranks each, because every one imports NeMo."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from omegaconf import OmegaConf

from gpt_jobs import load_config
from loopback import free_port
from probe import SCRIPT
from ranks import HANG_SECONDS, REPOSITORY
from unstall.train.corpus import Tokenizer, convert

BIN = Path(sys.executable).parent
SMALL = ["model.tensor_model_parallel_size=2", "trainer.max_steps=2", "trainer.val_check_interval=2"]
ALL_APPLIED = " patches; none skipped"


def start(command, inherited=os.environ, **environment):
    environment = inherited | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
    )


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=HANG_SECONDS)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes), outputs[0][-3000:]
    return outputs[0]


def last_checkpoints():
    return list(Path().rglob("*-step=2-*-last.ckpt"))


def test_torchrun_then_lightnings_launcher_in_the_same_folder():
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    template = [REPOSITORY / "train" / "torchrun.sh", "--config-name", "tiny", *SMALL]
    assert ALL_APPLIED in finish(start(template, GPUS=2, MASTER_PORT=free_port(), PATH=path))
    assert len(last_checkpoints()) == 2
    assert ALL_APPLIED in finish(start([sys.executable, SCRIPT, "--config-name=tiny", "trainer.devices=2", *SMALL]))
    assert len(last_checkpoints()) == 4


def test_sruns_environment_with_a_launcher_made_yaml_and_the_users_own_text(tmp_path):
    convert([REPOSITORY / "LICENSE"] * 20, tmp_path / "corpus", Tokenizer(), "text", "")
    config = load_config("tiny")
    del config.unstall, config.name
    config.run = {"name": "gpt3", "time_limit": "1-00:00:00"}
    config.hydra = {"searchpath": ["file:///opt/NeMo/examples/nlp/language_modeling/conf"]}
    config.exp_manager.explicit_log_dir = "results"
    (tmp_path / "generated").mkdir()
    OmegaConf.save(config, tmp_path / "generated" / "gpt3_hydra.yaml")

    arguments = ["--config-path=generated", "--config-name=gpt3_hydra.yaml", "trainer.devices=2", *SMALL]
    job = {
        "SLURM_JOB_ID": 1,
        "SLURM_JOB_NAME": "gpt3",
        "SLURM_NTASKS": 2,
        "SLURM_NTASKS_PER_NODE": 2,
        "SLURM_NODEID": 0,
    }
    job |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": free_port()}
    tasks = [start([sys.executable, SCRIPT, *arguments], SLURM_PROCID=r, SLURM_LOCALID=r, **job) for r in range(2)]
    assert ALL_APPLIED in finish(*tasks)
    assert len(last_checkpoints()) == 2


def test_unstall_train_from_the_wheel(tmp_path, plain_environment):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPOSITORY, check=True
    )
    (wheel,) = tmp_path.glob("unstall-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    shutil.copy(tmp_path / "site/unstall/conf/tiny.yaml", tmp_path / "site/unstall/conf/only_here.yaml")

    command = [
        BIN / "nullgpu",
        "--",
        BIN / "unstall",
        "train",
        "--config-name",
        "only_here",
        "trainer.devices=2",
        *SMALL,
    ]
    assert ALL_APPLIED in finish(start(command, plain_environment, PYTHONPATH=tmp_path / "site"))
    assert len(last_checkpoints()) == 2
