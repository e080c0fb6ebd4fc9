"""Records samples with the real tools: `python record.py OUTPUT FAULT[:BACKEND[:NAME=VALUE]]...`.

Run it with the Python of the stack to record, with py-spy and gdb on the path.
"""

import gzip
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parents[3] / "benchmarks"  # which holds the fault injector
TOOLS = {
    "py-spy": "py-spy dump --pid",
    "py-spy-native": "py-spy dump --native --pid",
    "py-spy-json": "py-spy dump --json --pid",
    "py-spy-subprocesses": "py-spy dump --subprocesses --pid",
    "gdb": "gdb -batch -ex thread\tapply\tall\tbt\t40 -p",
}


def scrub(value, folder):
    """Takes this machine's paths and name out of text, or out of a flight-recorder dump."""
    if isinstance(value, dict):
        return {key: scrub(item, folder) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(scrub(item, folder) for item in value)
    if not isinstance(value, str):
        return value
    value = value.replace(sys.prefix, "/opt/venv").replace(str(folder), "/job").replace(str(Path.home()), "/home/user")
    value = value.replace(str(Path(sys.prefix).parents[1]), "/opt/unstall")
    value = re.sub(r"/tmp/python-build[\d.]*", "/build", value)
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "node1", value)


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name(path.name + ".gz").write_bytes(gzip.compress(data, mtime=0))


def take_stacks(job, folder, output):
    import psutil

    while job.poll() is None and len(list(folder.glob("pid?"))) < 3:
        time.sleep(1)
    time.sleep(10)
    for rank in range(3):
        pid = (folder / f"pid{rank}").read_text()
        for tool, command in TOOLS.items():
            words = [word.replace("\t", " ") for word in command.split(" ")]
            text = subprocess.run([*words, pid], capture_output=True, text=True, errors="replace").stdout
            save(output / tool / f"rank{rank}.txt", scrub(text, folder).encode())
        os.kill(int(pid), signal.SIGUSR1)
        time.sleep(0.5)
        text = (folder / f"faulthandler{rank}").read_text()
        save(output / "faulthandler" / f"rank{rank}.txt", scrub(text, folder).encode())
    for process in psutil.Process(job.pid).children(recursive=True):
        process.kill()


def record(output, folder, fault, backend="nccl", setting="NCCL_DEBUG=WARN"):
    shutil.copy(Path(__file__).with_name("faulty_job.py"), folder / "train.py")
    environment = os.environ | dict([setting.split("=")])
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCH_FR_BUFFER_SIZE": "100"}
    environment |= {"TORCH_FR_DUMP_TEMP_FILE": str(folder / "trace_"), "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2000"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(BENCHMARKS)]))
    with_stacks = fault.startswith("lightning")
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port=29671"]
    command += [f"--nproc-per-node={3 if with_stacks else 4}", "train.py", fault, backend]
    if backend == "nccl":
        command = [sys.executable, "-m", "nullgpu", "--devices", "4", "--grace", "8", "--", *command]
    with (folder / "log").open("w") as log:
        job = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        if with_stacks:
            return take_stacks(job, folder, output)
        job.wait(150)
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGTERM)
            job.wait()
        save(output / "job.log", scrub((folder / "log").read_text(errors="replace"), folder).encode())
    for dump in folder.glob("trace_*"):
        save(output / "dumps" / dump.name, pickle.dumps(scrub(pickle.loads(dump.read_bytes()), folder), protocol=2))


if __name__ == "__main__":
    for request in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as scratch:
            name = "-".join(part.split("=")[0].lower() for part in request.split(":"))
            record(Path(sys.argv[1], name), Path(scratch), *request.split(":"))
