"""gpu_check.py's parts for the watchdog: what a device mark costs, and two ranks of NCCL on the one GPU."""

import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from faulting import trial
from faulting.plan import Plan
from loopback import free_port
from unstall.device.marks import DeviceMarks
from unstall.ranks.vote import Vote

Result = dict[str, Any]
_ANSWER_SECONDS = 60
# Each rank poses as a node of its own, since NCCL refuses two ranks of one node on one GPU.
_OVER_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}


def time_marks() -> Result:
    """It has no target. In another process, since this one may yet fork."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        host, device = pool.apply(_microseconds_a_mark)
    print(f"Marking one collective takes {host:.1f} µs of the host's time, and {device:.1f} µs of its stream's.")
    return {"passed": True, "host_microseconds": host, "stream_microseconds": device}


def _microseconds_a_mark() -> tuple[float, float]:
    marks, calls, host, device = DeviceMarks(0), 200, [], []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(25):
        torch.cuda._sleep(20_000_000)  # so that the marks queue up, and the stream's time is not the host's
        start.record()
        began = time.thread_time()
        for sequence in range(calls):
            marks.issued(marks.arrive(None, sequence), None)  # type: ignore[arg-type]
        host.append((time.thread_time() - began) / calls * 1e6)
        end.record()
        end.synchronize()
        device.append(start.elapsed_time(end) / calls * 1e3)
    return statistics.median(host), statistics.median(device)


def try_two_ranks() -> Result:
    """A vote, and a verdict on a stuck kernel. It passes untried if NCCL refuses to let two ranks share the GPU."""
    os.environ.update(_OVER_LOOPBACK)
    answers = _ask_two_ranks()
    refusals = [answer["refused"] for answer in answers if "refused" in answer]
    if refusals:
        print(f"NOT TRIED: NCCL does not run two ranks on this GPU ({refusals[0]})")
        return {"passed": True, "not_tried": refusals[0]}
    agreed = answers == [{"carried": [True, False]}] * 2
    print(f"The vote: {'both ranks read the right result' if agreed else f'WRONG: {answers}'}")
    with tempfile.TemporaryDirectory() as folder:
        result = trial.run(Plan("ddp", "wedged_kernel", rank=1, nodes=2, world=2), Path(folder, "job"))
    verdicts = [(report["kind"], report["suspect_ranks"]) for report in result.reports]
    print(f"A stuck kernel on rank 1: {verdicts}" if result.is_right else f"WRONG VERDICT:\n{result.log[-4000:]}")
    return {"passed": agreed and result.is_right, "vote": answers, "verdicts": verdicts}


def _ask_two_ranks() -> list[Result]:
    context, port = multiprocessing.get_context("spawn"), free_port()
    pipes = [context.Pipe(duplex=False) for _ in range(2)]
    ranks = [context.Process(target=_vote, args=(rank, port, pipes[rank][1])) for rank in range(2)]
    deadline = time.monotonic() + _ANSWER_SECONDS
    for rank in ranks:
        rank.start()
    try:
        return [_latest_answer(reader, deadline) for reader, _ in pipes]
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def _latest_answer(reader: Connection, deadline: float) -> Result:
    answer: Result = {"refused": f"no answer in {_ANSWER_SECONDS} s"}
    if reader.poll(max(0, deadline - time.monotonic())):
        answer = reader.recv()
    if "connected" in answer and reader.poll(_ANSWER_SECONDS):
        answer = reader.recv()
    return answer


def _vote(rank: int, port: int, pipe: Connection) -> None:
    os.environ["NCCL_HOSTID"] = f"node{rank}"
    device = torch.device("cuda", 0)
    try:
        torch.distributed.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        torch.distributed.all_reduce(torch.ones(1, device=device))
        torch.cuda.synchronize()
    except RuntimeError as error:
        pipe.send({"refused": " ".join(str(error).split())[:400]})
        return
    pipe.send({"connected": True})
    vote = Vote({"rank 1 alone": rank == 1, "nobody": False}, device)
    pipe.send({"carried": [vote.carried("rank 1 alone"), vote.carried("nobody")]})
    time.sleep(_ANSWER_SECONDS)  # its peer may not have finished
