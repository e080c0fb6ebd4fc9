"""Time and peak memory of `unstall diagnose` on synthetic logs of 4,096 ranks, each with one wrong operation."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

RANKS = 4096
STORY = "the model wrote this short story about a world in which every error is finished by night"
LIMIT_SECONDS_PER_GB, LIMIT_MB = 30, 300


def steps(chance: random.Random, rank: int, step: int) -> str:
    return (
        f"{rank:4}: Epoch 0:  41%|\u2588\u2588  | {step}/900000 [1:10:44<1:41:58, {chance.random():.2f}it/s, "
        f"reduced_train_loss={chance.uniform(1, 9):.3f}, global_step={step}]\n"
    )


def addresses(chance: random.Random, rank: int, step: int) -> str:
    """NCCL_DEBUG=INFO with addresses, so that no two lines differ only in their digits."""
    return (
        f"{rank:4}: node{rank // 8}:{rank + 900}:{rank + 900} [{rank % 8}] NCCL INFO AllReduce: opCount {step:x} "
        f"sendbuff {chance.getrandbits(48):#x} recvbuff {chance.getrandbits(48):#x} count 6553600 datatype 7\n"
    )


def warnings(chance: random.Random, rank: int, step: int) -> str:
    return (
        f"{rank:4}: node{rank // 8}:{rank + 900}:{step} [{rank % 8}] transport/net_ib.cc:93 NCCL WARN NET/IB : "
        "Got async event : client reregistration\n"
    )


def prose(chance: random.Random, rank: int, step: int) -> str:
    """Generated text, in which every line is new."""
    return f"{rank:4}: sample: {' '.join(chance.choices(STORY.split(), k=20))}\n"


def one_line(chance: random.Random, rank: int, step: int) -> str:
    return steps(chance, 0, step)[6:].replace("\n", "\r")


def ending(rank: int, operation: str) -> str:
    """A timeout, and the rank's stack as faulthandler prints it on the abort."""
    lines = [
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:523] [Rank {rank}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum=77, OpType={operation}, NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600031 "
        "milliseconds before timing out.",
        "Thread 0x00007f0000000740 (most recent call first):",
        '  File "/opt/venv/site-packages/torch/cuda/__init__.py", line 783 in synchronize',
        *(f'  File "/job/model.py", line {depth} in layer_{depth}' for depth in range(28)),
        '  File "/job/train.py", line 9 in <module>',
    ]
    return "".join(f"{rank:4}: {line}\n" for line in lines)


def write_log(path: Path, size: int, chatter: Callable[[random.Random, int, int], str]) -> int:
    chance = random.Random(size)
    culprit, step = chance.randrange(RANKS), 0
    with path.open("wb") as log:
        for rank in range(RANKS):
            log.write(f"{rank:4}: Initializing distributed: GLOBAL_RANK: {rank}, MEMBER: {rank + 1}/{RANKS}\n".encode())
        while log.tell() < size:
            log.write("".join(chatter(chance, rank, step) for rank in range(RANKS)).encode())
            step += 1
        log.write(b"\n")
        for rank in range(RANKS):
            log.write(ending(rank, "BROADCAST" if rank == culprit else "ALLREDUCE").encode())
    return culprit


def measure(path: Path) -> tuple[dict, float, float, float]:
    """The report, wall seconds, CPU seconds and peak MB."""
    command = [sys.executable, "-c", "from unstall.cli import main; main()", "diagnose", "--json", str(path)]
    output, began = path.with_suffix(".json"), time.monotonic()
    with output.open("wb") as stdout:
        _, _, usage = os.wait4(subprocess.Popen(command, stdout=stdout).pid, 0)
    wall = time.monotonic() - began
    return json.loads(output.read_bytes()), wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    chatters = {chatter.__name__: chatter for chatter in (steps, addresses, warnings, prose, one_line)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[250, 1000])
    parser.add_argument("--content", choices=chatters, nargs="+", default=list(chatters))
    options, failed = parser.parse_args(), False
    print("| Content | MB | Wall s | CPU s | Peak MB | Verdict |\n|---|---|---|---|---|---|")
    for name in options.content:
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "job.log")
                culprit = write_log(path, megabytes * 10**6, chatters[name])
                report, wall, cpu, peak = measure(path)
            right = (report["kind"], report["suspect_ranks"]) == ("op_mismatch", [culprit])
            print(f"| {name} | {megabytes} | {wall:.1f} | {cpu:.1f} | {peak:.0f} | {'right' if right else 'WRONG'} |")
            failed |= not right or peak > LIMIT_MB or wall > LIMIT_SECONDS_PER_GB * max(1, megabytes / 1000)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
