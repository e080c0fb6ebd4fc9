"""Reproduce torch 2.4's `invalid device ordinal` at exit on emulated GPUs, and show it gone with the patches.

Run it with a Python that has torch 2.4.0 to 2.5.1, wrapt, click, packaging and tqdm. Four ranks stand for two nodes of
two GPUs. Ranks 2 and 3 exchange one tensor, unbatched, and torch later takes the 2 for a device index.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from loopback import free_port

REPOSITORY = Path(__file__).resolve().parents[1]
RANKS, GPUS_A_NODE = 4, 2
START_UP_SECONDS, EXIT_SECONDS = 300, 20  # the second counts from rank 0's exit
SYMPTOM = "invalid device ordinal"


def one_rank(rank: int, ending: str) -> None:
    import torch
    import torch.distributed as distributed

    import unstall

    unstall.apply()
    torch.cuda.set_device(rank % GPUS_A_NODE)
    distributed.init_process_group("nccl", rank=rank, world_size=RANKS)
    distributed.barrier()
    tensor = torch.ones(1, device="cuda")
    if rank == 2:
        distributed.send(tensor, 3)
    if rank == 3:
        distributed.recv(tensor, 2)
    distributed.barrier()
    if ending == "destroy_process_group":
        distributed.destroy_process_group()


def job(switch: str, ending: str) -> tuple[list[int | str], list[int]]:
    """Each rank's exit code, and the ranks that printed the symptom."""
    port = free_port()
    settings = {"UNSTALL": switch, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    settings["PYTHONPATH"] = os.pathsep.join([str(REPOSITORY / "patches"), str(REPOSITORY)])
    command = [sys.executable, "-m", "nullgpu", "--devices", str(GPUS_A_NODE), "--", sys.executable, __file__]
    ranks = [
        subprocess.Popen([*command, str(rank), ending], env=os.environ | settings, stderr=subprocess.PIPE, text=True)
        for rank in range(RANKS)
    ]
    try:
        ranks[0].wait(START_UP_SECONDS)
        deadline = time.monotonic() + EXIT_SECONDS
        while time.monotonic() < deadline and any(rank.poll() is None for rank in ranks):
            time.sleep(0.2)
        codes = ["hung" if rank.poll() is None else rank.returncode for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    outputs = [rank.communicate()[1] for rank in ranks]
    return codes, [rank for rank, output in enumerate(outputs) if SYMPTOM in output]


def main() -> None:
    as_expected = True
    for ending in ("plain exit", "destroy_process_group"):
        for label, switch in (("stock", "off"), ("patched", "on")):
            codes, printed = job(switch, ending)
            print(f"{ending:23}{label:9}exit codes {codes}; `{SYMPTOM}` on ranks {printed}", flush=True)
            as_expected &= not any(codes) if switch == "on" else any(codes) and bool(printed)
    sys.exit(0 if as_expected else 1)


if __name__ == "__main__":
    one_rank(int(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
