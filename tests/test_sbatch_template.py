"""train/slurm.sbatch's decisions, with stand-ins for Slurm's commands. benchmarks/recovery.py runs it on real Slurm."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ranks import REPOSITORY

COMMANDS = {
    "srun": 'shift; "$@" || exit 143',  # as the real one, which returns the status of a rank that it killed
    "python": 'printf "%s\\n" "$@" >arguments; exit "$RANK_STATUS"',
    "squeue": 'echo "$JOB_STATE"',
    "scontrol": 'echo "$@" >scontrol',
}


@pytest.mark.parametrize(
    ("settings", "status", "requeued"),
    [
        ({"RANK_STATUS": "0"}, 0, False),
        ({"RANK_STATUS": "175"}, 143, True),
        ({"RANK_STATUS": "1", "SLURM_RESTART_COUNT": "19"}, 143, True),
        ({"RANK_STATUS": "2"}, 2, False),
        ({"RANK_STATUS": "3"}, 3, False),
        ({"RANK_STATUS": "175", "SLURM_RESTART_COUNT": "20"}, 143, False),
        ({"RANK_STATUS": "175", "MAX_RESTARTS": "0"}, 143, False),
        ({"RANK_STATUS": "143", "JOB_STATE": "COMPLETING"}, 143, False),
    ],
)
def test_only_a_failure_that_a_restart_may_cure_is_requeued(tmp_path, settings, status, requeued):
    (tmp_path / "bin").mkdir()
    for name, body in COMMANDS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "8", "JOB_STATE": "RUNNING"}
    environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"} | job | settings

    result = subprocess.run(["bash", REPOSITORY / "train" / "slurm.sbatch", "name=a b;$c"], env=environment)

    assert result.returncode == status
    assert [path.read_text() for path in Path().glob("scontrol")] == ["requeue 7\n"] * requeued
    assert Path("arguments").read_text().splitlines()[1:] == ["name=a b;$c", "trainer.num_nodes=2", "trainer.devices=8"]
    assert not list(Path().glob(".slurm-*"))


@pytest.mark.parametrize(
    "command",
    [
        ["bash", REPOSITORY / "train" / "slurm.sbatch"],
        ["bash", REPOSITORY / "train" / "torchrun.sh"],
        [sys.executable, "-c", "import os, unstall.nccl.variables as v; v.show_warnings(); os.system('torchrun')"],
    ],
    ids=["sbatch", "torchrun", "training script"],
)
@pytest.mark.parametrize(
    ("settings", "level"), [({}, "WARN"), ({"NCCL_DEBUG": "INFO"}, "INFO"), ({"NCCL_CONF_FILE": "nccl.conf"}, "unset")]
)
def test_nccl_shows_its_warnings_unless_the_user_has_chosen(tmp_path, command, settings, level):
    Path("nccl.conf").write_text("NCCL_DEBUG=INFO\n")
    for launcher in (tmp_path / "srun", tmp_path / "torchrun"):
        launcher.write_text('#!/bin/bash\necho "${NCCL_DEBUG-unset}"\n')
        launcher.chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "8", "HOME": str(tmp_path)}
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(REPOSITORY / "patches")}

    assert subprocess.check_output(command, env=environment | job | settings, text=True) == f"{level}\n"
