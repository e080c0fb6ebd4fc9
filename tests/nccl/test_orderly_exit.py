"""In processes of their own, since the subject is how Python exits. NCCL's hang at teardown is injected."""

import os
import subprocess
import sys
import time

import pytest
import torch

import nullgpu.control
import unstall
from fake_nccl import python
from loopback import free_port
from ranks import join_world, launch

JOB = """
import sys, torch, unstall, nullgpu.control
unstall.apply()
torch.distributed.init_process_group("nccl")
torch.distributed.barrier()
nullgpu.control.wedge_teardown()
print("finished", flush=True)
"""
DESTROY = "torch.distributed.destroy_process_group()"


def one_rank():
    place = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return os.environ | place | {"UNSTALL_TEARDOWN_SECONDS": "2"}


def test_without_the_patch_the_finished_job_never_exits():
    environment = one_rank() | {"UNSTALL_SKIP": "orderly_exit"}
    with subprocess.Popen([sys.executable, "-c", JOB + DESTROY], env=environment, stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline() == b"finished\n"
            with pytest.raises(subprocess.TimeoutExpired):
                job.wait(5)
        finally:
            job.kill()


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (DESTROY, 0),
        (f"{DESTROY}; raise SystemExit(3)", 3),
        ("import atexit; atexit.register(torch.distributed.destroy_process_group); 1 / 0", 1),
    ],
)
def test_the_exit_is_bounded_and_keeps_its_code(ending, code):
    result = python(one_rank(), "-c", JOB + ending)
    assert (result.returncode, result.stdout) == (code, "finished\n"), result.stderr


def test_a_running_profiler_writes_its_trace(tmp_path):
    ending = """
cpu = [torch.profiler.ProfilerActivity.CPU]
profile = torch.profiler.profile(activities=cpu, on_trace_ready=lambda done: done.export_chrome_trace("trace.json"))
profile.start()
torch.ones(2).sum()
"""
    result = python(one_rank(), "-c", JOB + ending)
    assert result.returncode == 0, result.stderr
    assert "aten::sum" in (tmp_path / "trace.json").read_text()


def leave_before_a_busy_peer(rank, folder):
    os.environ["UNSTALL_TEARDOWN_SECONDS"] = "0.1"
    unstall.apply()
    join_world(rank)
    if rank == 0:
        nullgpu.control.wedge_teardown()
    else:
        time.sleep(3)
        (folder / "peer done").touch()
    torch.distributed.destroy_process_group()
    return (folder / "peer done").exists()


def test_the_clock_waits_for_a_peer_that_is_still_working(tmp_path):
    first, second = launch(leave_before_a_busy_peer, 2, tmp_path)
    assert (first.exit_code, second.exit_code, first.value) == (0, 0, True), first.output


def train_twice(rank, second_port):
    unstall.apply()
    sums = []
    for port in (os.environ["MASTER_PORT"], str(second_port)):
        os.environ["MASTER_PORT"] = port
        join_world(rank)
        total = torch.ones(1, device="cuda")
        torch.distributed.all_reduce(total)
        torch.distributed.destroy_process_group()
        sums.append(total.item())
    return sums, torch.distributed.is_initialized()


def test_a_healthy_teardown_is_silent_and_a_new_group_can_follow():
    for outcome in launch(train_twice, 2, free_port()):
        assert (outcome.exit_code, outcome.value) == (0, ([2, 2], False)), outcome.output
        assert "unstall:" not in outcome.output
