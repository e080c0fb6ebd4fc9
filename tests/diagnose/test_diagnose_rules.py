"""Each kind of verdict, and the look-alikes in which blame would fall on an innocent rank. All logs are synthetic."""

import pytest
from hang_logs import (
    ABORT,
    BACKWARD,
    BARRIER,
    C10D,
    FINISHED,
    LOADER,
    LOOP,
    SELF_LOG,
    answer,
    dump_signal,
    prefixed,
    py_spy,
    report_on,
    start,
    steps,
    timeout,
    timeouts,
    traceback,
)

from unstall.nccl import defects

LOG_DIR = [f"broadcast_object_list ({C10D}:2603)", "log_dir (pytorch_lightning/trainer/trainer.py:1189)", *LOOP]
SYNC_DIST = [f"barrier ({C10D}:3696)", "update (lightning/pytorch/trainer/connectors/logger_connector/result.py:220)"]
SAVE = ["save_checkpoint (pytorch_lightning/trainer/trainer.py:1316)", *LOOP]
WRITING = ["_save (torch/serialization.py:853)", *SAVE]
HANDLER = ["_slurm_sigusr_handler_fn (pytorch_lightning/trainer/connectors/signal_connector.py:75)", *LOOP]
TEARDOWN = [f"destroy_process_group ({C10D}:1721)", "<module> (train.py:12)"]
PORT_ERROR = "node1:44:47 [0] transport/net_ib.cc:93 NCCL WARN NET/IB : Got async event : port error\n"
RETRIES = "node1:44:47 [0] net_ib.cc:1295 NCCL WARN NET/IB : Got completion from peer 192.0.2.1<1> with status=12\n"
LOST = "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.1]:1"
INDEX = (
    "[NeMo I 2023-11-07 02:10:31 gpt_dataset:585]  > WARNING: could not find index map files, building the indices\n"
)
SRUN_END = "srun: launch/slurm: _step_signal: Terminating StepId=7.0\n"


def pairs(operation_of=lambda rank: "ALLREDUCE", size=4, **fields):
    """Eight ranks in two groups of neighbours, at different sequence numbers."""
    return "".join(timeout(r, 9 + r // size, operation_of(r), within=r % size, **fields) for r in range(8))


VERDICTS = {
    "rank_crashed_first": {
        "under srun": (start(4) + traceback("KeyError: 'x'", "2: ") + timeouts([0, 1, 3]), [2]),
        "an exception of the user's own": (traceback("data.BadShard: 7", "[rank3]: ") + timeouts([0, 1]), [3]),
        "peers lose it first": (traceback(LOST, "[rank0]: ") + "srun: error: n1: task 3: Out Of Memory\n", [3]),
        "a traceback with no rank, and one silent rank": (
            start(4) + traceback("ValueError: x") + timeouts([0, 1, 3], old=True) + ABORT,
            [2],
        ),
        "a traceback with no rank": (traceback("ValueError: x"), []),
        "a segfault under mpirun": (
            "mpirun noticed that process rank 5 with PID 1 on node n1 exited on signal 11 (Segmentation fault).",
            [5],
        ),
        "a task that is a node is no rank": (
            "1: [WARNING] Sending process 7 closing signal SIGTERM\n" + traceback("ValueError: x", "1: "),
            [],
        ),
        "a local rank on one of two nodes is no rank": (
            "0: [default0]:world_size=16\n" + traceback("ValueError: x", "1: [default2]:"),
            [],
        ),
        "a local rank that has said who it is": (
            "1: [default2]:Initializing distributed: GLOBAL_RANK: 10, MEMBER: 11/16\n"
            + traceback("ValueError: x", "1: [default2]:"),
            [10],
        ),
        "then it hangs in its own handler": (traceback("ValueError: x", "[rank1]: ") + timeouts(range(3)), [1]),
        "a GPU fault in the watchdog": (
            "[rank2]:[E ProcessGroupNCCL.cpp:1414] [PG 1 Rank 0] Process group watchdog thread terminated with "
            "exception: CUDA error: uncorrectable ECC error encountered\n" + timeouts([0, 1]),
            [2],
        ),
    },
    "preemption_signal": {
        "two of four": (
            start(4) + "2: [rank: 0] Received SIGTERM: 15\n3: [rank: 1] Received SIGTERM: 15\n" + timeouts([0, 1]),
            [2, 3],
        ),
        "it saves alone": (
            start(3) + "[rank: 1] Received SIGTERM: 15\n" + timeouts([0, 2]) + timeout(1, operation="BROADCAST"),
            [1],
        ),
        "rank 0's notice, and it is out of step": (
            start(3) + "0: Handling auto-requeue signal: 10\n" + timeouts([1, 2]) + timeout(0, size=1),
            [0],
        ),
        "in Slurm's handler": (py_spy(BACKWARD, [*BARRIER[:1], *SAVE[:1], *HANDLER], BACKWARD), [1]),
    },
    "dataloader_stall": {
        "the others are in backward": (py_spy(BACKWARD, LOADER, LOADER, BACKWARD), [1, 2]),
        "nobody waits": (py_spy(LOADER, LOADER), []),
        "titles in prose": ("Ranks 0-2:\n" + "\n".join(SELF_LOG) + "\n\nAnd on rank 3:\n" + "\n".join(LOADER), [3]),
        "one dump, and the others' timeouts": (py_spy(LOADER) + timeouts([1, 2]), [0]),
    },
    "checkpoint_stall": {
        "the others wait in the save's barrier": (py_spy(WRITING, *[[BARRIER[0], *SAVE]] * 2), [0]),
        "from the log": (
            start(4) + "0: saving checkpoint at iteration 500 to /ckpt\n" + timeouts([1, 2, 3], size=1) + ABORT,
            [0],
        ),
    },
    "dataset_index_build": {
        "NeMo's message, with no prefix": (INDEX + timeouts([1, 2, 3], old=True), [0]),
        "from stacks": (py_spy(["_build_index_mappings (nemo/gpt_dataset.py:640)", *LOOP], BARRIER), [0]),
    },
    "rank_divergent_logging": {
        "log_dir on rank 0": (py_spy(LOG_DIR, BACKWARD, BACKWARD), [0]),
        "an extra key": (py_spy(BACKWARD, SYNC_DIST + LOOP, BACKWARD), [1]),
        "a key that one rank skips": (py_spy(SYNC_DIST + LOOP, SYNC_DIST + LOOP, BARRIER), [2]),
        "two ranks are a tie": (py_spy(LOG_DIR, BACKWARD), []),
        "with the watchdog's lines": (
            py_spy(LOG_DIR) + timeout(0, operation="BROADCAST") + timeouts([1, 2]),
            [0],
        ),
    },
    "op_mismatch": {
        "in the second group": (pairs(lambda rank: "BROADCAST" if rank == 6 else "ALLREDUCE"), [6]),
        "in strided groups": (
            "".join(timeout(r, 9, "BROADCAST" if r in (2, 5) else "ALLREDUCE", within=r // 2) for r in range(8)),
            [2, 5],
        ),
        "a tie": (timeouts([0, 1]) + timeouts([2, 3], operation="BROADCAST"), []),
        "a group rank is not a global one": (
            "tensor_model_parallel_size: 4\nworld_size=16\n"
            + timeouts([0, 1, 2], old=True)
            + timeout(3, operation="BROADCAST", old=True),
            [],
        ),
        "from stacks": (py_spy(BARRIER, *[[f"all_reduce ({C10D}:2050)", *LOOP]] * 2), [0]),
    },
    "size_mismatch": {"a cleared history": (timeout(0, size=10) + timeouts([1, 2, 3], size=11), [0])},
    "sequence_mismatch": {
        "one ahead": (start(4) + timeouts([0, 1, 3]) + timeout(2, 10), [2]),
        "one behind, in a named group": (timeouts([0, 1, 3], sequence=900, group=5) + timeout(2, 9, group=5), [2]),
    },
    "missing_rank": {
        "its own count shows it": (timeouts([0, 1], group=0) + dump_signal(2, 8), [2]),
        "a whole node, in a whole log": (start(16) + timeouts(range(12)) + ABORT + SRUN_END, [12, 13, 14, 15]),
        "behind a chain of waits": (
            start(4) + timeout(0, group=1) + timeout(2, within=1, group=3) + timeout(3, within=1, group=4) + ABORT,
            [1],
        ),
        "monitored_barrier": ("RuntimeError: [Rank 0]: Ranks 4, 5 failed to pass monitoredBarrier in 9 ms", [4, 5]),
        "in a network call": (py_spy(SELF_LOG, ["readinto (socket.py:705)", *LOOP], SELF_LOG), [1]),
        "asleep while the others are in a barrier": (py_spy(BARRIER, BARRIER, LOOP, state="idle"), [2]),
        "it left early": (py_spy(BACKWARD, BACKWARD, TEARDOWN), [2]),
        "the index build had ended": (
            start(4) + INDEX + " > loading doc-idx mapping from x\n" + timeouts([1, 2, 3]) + ABORT,
            [0],
        ),
        "the save was long ago": (start(4) + "0: Saving checkpoint\n" + steps(0, 5) + timeouts([1, 2, 3]) + ABORT, [0]),
    },
    "network_or_nccl": {
        "retries ran out": (RETRIES + timeouts([0, 1]), []),
        "a silent rank on a failed fabric": (start(4) + PORT_ERROR + timeouts([0, 1, 2]) + ABORT, []),
        "the error reaches Python": (RETRIES + traceback("RuntimeError: NCCL error: remote process exited"), []),
    },
    "teardown_hang": {
        "from stacks": (py_spy(TEARDOWN, TEARDOWN), []),
        "a timeout after the end": (start(2) + FINISHED + timeouts([0, 1]), []),
        "a segfault at exit": (FINISHED + "srun: error: n1: task 1: Segmentation fault\n", []),
    },
    "device_stall_cause_unknown": {
        "all in one collective": (start(4) + timeouts(range(4)), []),
        "two groups at different numbers": (start(8) + pairs(), []),
        "two groups in different operations": (
            start(8) + "".join(timeout(r, 9, "BROADCAST" if r > 3 else "ALLREDUCE", within=r % 4) for r in range(8)),
            [],
        ),
        "groups that have no names": (start(8) + pairs(old=True), []),
        "all-to-all sizes may differ": (
            start(3) + "".join(timeout(r, operation="ALLTOALL_BASE", size=5 + (r == 1)) for r in range(3)),
            [],
        ),
        "a send and its receive": (start(3) + timeouts([0, 1], operation="RECV") + timeout(2, operation="SEND"), []),
        "user code may be in .item()": (py_spy(SELF_LOG, LOOP, SELF_LOG), []),
        "user code spins while the others are in a barrier": (py_spy(BARRIER, LOOP, BARRIER), []),
        "sync_dist, while the others read a value": (py_spy(SELF_LOG, SYNC_DIST + LOOP, SELF_LOG), []),
        "a save that copies from the GPU": (py_spy(["cpu (torch/storage.py:120)", *WRITING], SELF_LOG), []),
        "a host that ran ahead into the loader": (py_spy(LOADER) + start(2) + timeouts([0, 1]), []),
        "an error after the timeouts": (start(2) + timeouts([0, 1]) + traceback("ValueError: x", "[rank1]: "), []),
        "an error that the job outlived": (
            start(2) + traceback("OSError: retrying", "[rank1]: ") + steps(0, 5) + timeouts([0, 1]),
            [],
        ),
        "a script that exits with 0 all the same": (start(2) + timeouts([0, 1]) + "Job ended, exit code 0\n", []),
        "SIGTERM after the timeouts": (start(2) + timeouts([0, 1]) + "[rank: 1] Received SIGTERM: 15\n", []),
        "a transfer that fails after them": (start(2) + timeouts([0, 1]) + RETRIES, []),
        "a port error long before": (start(2) + PORT_ERROR + steps(0, 5) + timeouts([0, 1]), []),
    },
    "healthy": {
        "a timeout that was retried": ("retrying after Socket Timeout\n" + steps(0, 5) + FINISHED, []),
        "a peer that exits first": (
            FINISHED + "0: NCCL WARN socketProgress: Connection closed by remote peer n1\n",
            [],
        ),
        "a handled error": (traceback("ConnectionError: wandb", "[rank0]: ") + steps(0, 5) + FINISHED, []),
        "an error in a destructor": (FINISHED + "Exception ignored in: <f>\n" + traceback("OSError: closed"), []),
        "a slow step, dumped by a timer": (
            'Timeout (0:01:00)!\nThread 0x01 (most recent call first):\n  File "torch/cuda/__init__.py", line 7 in '
            "synchronize\n" + FINISHED,
            [],
        ),
    },
    "insufficient_evidence": {
        "a log that just stops": (start(2) + steps(0, 5), []),
        "one timeout": (timeout(3), []),
        "ranks absent from a paste": (timeouts([0, 1, 3]) + ABORT, []),
        "most ranks were ended before they spoke": (start(8) + timeouts([0, 1, 3]) + ABORT + SRUN_END, []),
        "a paste with a gap": (start(4) + timeouts([0, 1]) + "[...]\n" + timeout(3) + ABORT, []),
        "Ray hides repeats": (start(4) + timeouts([0, 1, 3])[:-1] + " [repeated 2x across cluster]\n" + ABORT, []),
        "its count shows that it entered": (start(4) + timeouts([0, 1, 3], group=0) + dump_signal(2, 9) + ABORT, []),
        "only the peers' errors": (
            traceback(LOST, "[rank0]: ") + "srun: error: n1: task 0: Exited with exit code 1",
            [],
        ),
    },
}
ROWS = [pytest.param(kind, *row, id=f"{kind}: {name}") for kind in VERDICTS for name, row in VERDICTS[kind].items()]


@pytest.mark.parametrize(("kind", "text", "suspects"), ROWS)
def test_verdict(kind, text, suspects):
    assert answer(text) == (kind, suspects)


def gdb(*functions):
    return "".join(f"#{n}  0x00007f01 in {name} () from /lib/libx.so\n" for n, name in enumerate(functions))


ALL_WAIT = start(2) + timeouts([0, 1])
ORDINAL = "Exception thrown when waitng for future ProcessGroup abort: CUDA error: invalid device ordinal\n"
PROFILER = ["__enter__ (torch/autograd/profiler.py:422)", *LOOP]
UNKNOWN = "device_stall_cause_unknown"
KNOWN_FAILURES = {
    "send counter": ("NCCL version 2.18.3+cuda12.1\n" + ALL_WAIT, UNKNOWN, [], "fixed in 2.18.5"),
    "from torch's version": ("PyTorch version: 2.1.2\n" + ALL_WAIT, UNKNOWN, [], "NCCL 2.18.1, which PyPI's torch"),
    "plugin": ("n1:1:1 [0] NCCL INFO Using network IBext\n" + ALL_WAIT, UNKNOWN, [], "Use 2.4 or later"),
    "aarch64": ("NCCL version 2.28.9+cuda13.0\n" + ALL_WAIT, UNKNOWN, [], "fixed in 2.29.3"),
    "every run": (ALL_WAIT + ALL_WAIT, "network_or_nccl", [], "2.18.5 or later"),
    "launch blocking": (
        "CUDA_LAUNCH_BLOCKING=1\nNCCL version 2.14.3+cuda11.7\n" + ALL_WAIT,
        "network_or_nccl",
        [],
        "2.17.1 or later",
    ),
    "launch blocking, in gdb": (
        "export CUDA_LAUNCH_BLOCKING=1\n" + gdb("cudaLaunchKernel", "ncclLaunchKernel", "ncclGroupEnd"),
        "network_or_nccl",
        [],
        "2.17.1 or later",
    ),
    "legacy profiler": (py_spy(PROFILER, SELF_LOG, SELF_LOG), "network_or_nccl", [0], "use_cuda=False"),
    "device ordinal": (prefixed(ORDINAL, "[rank4]:"), "teardown_hang", [], "2.6.0 fixes it"),
    "device ordinal, raised": (
        traceback("RuntimeError: CUDA error: invalid device ordinal", "[rank4]: ", C10D, "destroy_process_group"),
        "teardown_hang",
        [],
        "2.6.0 fixes it",
    ),
    "device ordinal, while the others wait": (
        start(4) + prefixed(ORDINAL, "[rank3]:") + timeouts(range(3)) + ABORT,
        "teardown_hang",
        [],
        "2.6.0 fixes it",
    ),
    "device ordinal at start": (
        traceback("RuntimeError: CUDA error: invalid device ordinal", "[rank4]: "),
        "rank_crashed_first",
        [4],
        "more ranks than visible GPUs",
    ),
    "abort": (gdb("commFree", "ncclCommAbort", "start_thread"), "network_or_nccl", [], "ERROR_HANDLING=3"),
    "lazy loading": (gdb("cuModuleLoadData", "cudaLaunchKernel"), "network_or_nccl", [], "LOADING=EAGER"),
    "empty_cache": (py_spy(["empty_cache (torch/cuda/memory.py:159)", *LOOP]), UNKNOWN, [], "whole GPU"),
    "blocked watchdog": (ALL_WAIT + "Heartbeat monitor timed out!\n", UNKNOWN, [], "itself blocked"),
    "timeout not passed on": (
        "[NeMo I] tensor_model_parallel_size: 2\n" + ALL_WAIT,
        UNKNOWN,
        [],
        "does not reach Megatron",
    ),
}


@pytest.mark.parametrize("name", KNOWN_FAILURES)
def test_a_known_failure_comes_with_its_fix(name):
    text, kind, suspects, fix = KNOWN_FAILURES[name]
    report = report_on(text)
    assert (report.verdict.kind, report.suspect_ranks) == (kind, suspects)
    assert fix in " ".join(report.advice)


def test_the_current_profiler_is_not_taken_for_the_legacy_one():
    native = ["cudaDeviceSynchronize (libcudart.so.12)", "torch::autograd::profiler::enableProfiler (libtorch_cpu.so)"]
    starting = [*native, "_start_trace (torch/autograd/profiler.py:285)", *PROFILER]
    assert answer(py_spy(starting, SELF_LOG, SELF_LOG)) == (UNKNOWN, [])


def test_a_fixed_nccl_is_not_accused():
    report = report_on("CUDA_LAUNCH_BLOCKING=1\nNCCL version 2.21.5+cuda12.4\n" + ALL_WAIT + ALL_WAIT)
    assert report.verdict.kind == UNKNOWN
    assert "fixed in 2.18.5" not in " ".join(report.advice)
    assert "LAUNCH_BLOCKING" not in " ".join(report.advice)


def test_the_runs_of_a_restarted_job_are_kept_apart():
    first = start(4) + traceback("ValueError: x", "[rank2]: ")
    assert answer(first + start(4) + timeouts([0, 1, 2]) + timeout(3, size=1)) == ("size_mismatch", [3])
    report = report_on(first + start(4) + steps(0, 5))
    assert report.suspect_ranks == [2]
    assert "earlier one" in report.evidence.notes[0]


def test_every_defect_that_the_doctor_knows_is_a_candidate():
    assert set(defects.CHECKED.values()) < set(defects.DEFECTS)
