"""A real Slurm for the test cluster. Its daemons are the nodes' commands, and keep their files in the job's folder."""

import secrets
import shlex
import shutil
from pathlib import Path

from clustering.network import host_name

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun")
_START = """
export SLURM_CONF=$PWD/slurm.conf
munged --force --key-file="$PWD/munge.key" --socket=/dev/shm/munge \\
    --pid-file=/dev/shm/munge.pid --log-file=/dev/shm/munge.log --seed-file=/dev/shm/munge.seed
"""
COMPUTE_NODE = ["bash", "-c", f"{_START} slurmd -D; exit"]  # the shell stays, to reap orphans


def why_unavailable() -> str | None:
    missing = [program for program in _PROGRAMS if not shutil.which(program)]
    return f"it needs {', '.join(missing)}" if missing else None


def configure(folder: Path, compute_nodes: int, cpus: int) -> None:
    """The controller is the node after the last compute node. Each of those declares one GPU, which nothing uses."""
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": host_name(compute_nodes),
        "SlurmUser": "root",
        "AuthInfo": "socket=/dev/shm/munge,cred_expire=5",  # a requeued job waits that long
        "StateSaveLocation": folder / "slurm-state",
        "SlurmdSpoolDir": folder / "slurm-%n",
        "SlurmctldPidFile": "/dev/shm/slurmctld.pid",
        "SlurmdPidFile": "/dev/shm/slurmd.pid",
        "ProctrackType": "proctrack/linuxproc",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "GresTypes": "gpu",
        "SchedulerParameters": "sched_interval=2",
        "SlurmdParameters": "config_overrides",
        "NodeName": f"{','.join(map(host_name, range(compute_nodes)))} CPUs={cpus} RealMemory=8000 Gres=gpu:1",
        "PartitionName": "all Nodes=ALL Default=YES",
    }
    (folder / "slurm.conf").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(64))


def controller(*sbatch_arguments: str) -> list[str]:
    """It submits one job once every node is up, and ends with that job's status."""
    script = f"""{_START}
        slurmctld -D &
        until [[ $(sinfo --noheader --format %t) == idle ]]; do sleep 1; done
        sbatch --wait --gpus-per-node=1 {shlex.join(sbatch_arguments)}"""
    return ["bash", "-c", script]
