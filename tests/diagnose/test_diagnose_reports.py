"""Shapes that public bug reports have. The logs are synthetic, and their answers are model-labelled."""

import functools
import json
import pickle
import re
from pathlib import Path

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
    outcome,
    prefixed,
    py_spy,
    report_on,
    start,
    steps,
    timeout,
    timeouts,
    traceback,
)

from unstall.diagnose import Report, gather, gathering
from unstall.diagnose.readers import sieve

TIMER = ["synchronize (torch/cuda/__init__.py:783)", "stop (nemo/utils/timers.py:115)", *LOOP[1:]]
GDB_WAIT = "#0  0x00007f01 in ?? () from /lib/libcuda.so.1\n#1  0x00007f02 in cudaStreamSynchronize () from /lib/c.so\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2024 DUE TO TIME LIMIT ***\n"
ROOT_CAUSE = "[ERROR] failed (exitcode: 1) local_rank: 0 (pid: 50) of binary: python\n"
SPAWN = "torch/multiprocessing/spawn.py"


def pasted(frames):
    return "```\n" + "".join(f"    {frame}\n" for frame in frames) + "```\n"


def bar(done, total):
    return f"Epoch 0:  10%|#  | {done}/{total} [00:01<00:09,  1.00it/s]\n"


def mismatch(own, other):
    return (
        f"RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running collective: "
        f"CollectiveFingerPrint(SequenceNumber=7, {own}), but Rank 0 is running collective: "
        f"CollectiveFingerPrint(SequenceNumber={other}).\n"
    )


def no_id(within):
    return (
        f"torch.distributed.DistBackendError: [{within}] is setting up NCCL communicator and retrieving ncclUniqueId "
        "from [0] via c10d key-value store by key '0', but store->get('0') got error: Socket Timeout"
    )


def store_barrier(what, joined):
    return f"{what} process group in store based barrier on rank: 0 (world_size=2, worker_count={joined}, timeout=9)\n"


REPORTS = {
    "rank_crashed_first": {
        "spawn, by a signal": (
            traceback("torch.ProcessExitedException: process 2 terminated with signal SIGSEGV", "", SPAWN, "join"),
            [2],
        ),
        "spawn, by an error": ("-- Process 3 terminated with the following error:\n" + traceback("KeyError: 1"), [3]),
        "DeepSpeed prints its last command": ("[ERROR] ['python', '--local_rank=7'] exits with return code = -9", []),
        "the memory killer speaks as task 0": ("0: slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n", []),
        "torchrun's lines, run together": (
            "Sending process 51 closing signal SIGTERM      " + ROOT_CAUSE.replace("1)", "-9)"),
            [0],
        ),
        "behind a logger": (traceback("ValueError: x", "(Worker rank=3 pid=9) ERROR 01-02 03:04:05 [a.py:6] "), [3]),
        "a rank in the default group": (
            "what():  [PG ID 0 PG GUID 0(default_pg) Rank 2] watchdog thread terminated with exception: CUDA error: x",
            [2],
        ),
        "a script that exits with 0 after it": (traceback("KeyError: 1", "[rank1]: ") + "job 7: exit code 0\n", [1]),
        "or says that it is done": (traceback("KeyError: 1", "[rank1]: ") + "Training complete\n", [1]),
        "after the end": (FINISHED + "lightning.exceptions.MisconfigurationException: no test data\n", []),
    },
    "dataloader_stall": {
        "another library's loader": (
            py_spy(BACKWARD, ["get (queue.py:170)", "__next__ (corpus/data/streams.py:64)", *LOOP]),
            [1],
        ),
        "a title in a sentence": (py_spy(BACKWARD) + "Here is the stack of rank 5\n" + pasted(LOADER), [5]),
        "a title about the others": (py_spy(BACKWARD) + "Rank 2 is fine, but the rest are in:\n" + pasted(LOADER), []),
        "a log line is no title": (py_spy(BACKWARD) + "[INFO] [Rank 2] lr=0.1\n" + pasted(LOADER), []),
        "py-bt": (
            py_spy(BACKWARD) + "Rank 4:\n(gdb) py-bt\nTraceback (most recent call first):\n"
            '  File "/lib/python3.10/queue.py", line 180, in get\n    self.not_empty.wait(remaining)\n'
            '  File "torch/utils/data/dataloader.py", line 1132, in _try_get_data\n',
            [4],
        ),
    },
    "op_mismatch": {
        "one rank's error, and torchrun's choice": (mismatch("OpType=ALLREDUCE", "7, OpType=BARRIER") + ROOT_CAUSE, []),
        "nonsense about the other rank": (mismatch("OpType=ALLREDUCE, TensorShape=[4]", "0OpType=REDUCE"), []),
        "a garbled length is no lack of memory": (
            traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB", "[rank1]: "),
            [],
        ),
        "a garbled pickle": (traceback("EOFError: Ran out of input", "[rank1]: ", C10D, "broadcast_object_list"), []),
        "NCCL's own check": ("n1:1:1 [0] init.cc:9 NCCL WARN Mismatched collective detected, please check\n", []),
    },
    "size_mismatch": {
        "one rank's error": (mismatch("OpType=ALLREDUCE, TensorShape=[4]", "7, OpType=ALLREDUCE, TensorShape=[5]"), []),
    },
    "sequence_mismatch": {"late in a long run": (timeout(0, 2_000_000) + timeout(1, 2_000_200), [])},
    "missing_rank": {
        "rank 0 never made the communicator": (traceback(no_id(3), "[rank3]: "), [0]),
        "nor did the first rank of some group": (traceback(no_id(1), "[rank5]: "), []),
    },
    "network_or_nccl": {
        "among INFO lines": (
            "n1:4:7 [0] ib.cc:1 NCCL WARN NET/IB : Got completion from peer 192.0.2.1<1> with status=12\n"
            "n1:4:7 [0] NCCL INFO proxy.cc:694 -> 6\n",
            [],
        ),
        "quoted by the abort": (ABORT + "Last error:\nNET/IB : Got completion from peer 192.0.2.1<1> error 12\n", []),
        "from a call": (traceback("RuntimeError: NCCL error: unhandled cuda error", "[rank1]: "), []),
    },
    "teardown_hang": {"until the time limit": (steps(0, 5) + FINISHED + TIME_LIMIT, [])},
    "device_stall_cause_unknown": {
        "self.log and the timer, in prose": (
            "It stops after a day. Most ranks are here:\n" + pasted(SELF_LOG) + "and a few here\n" + pasted(TIMER),
            [],
        ),
        "wandb reads a tensor": (py_spy(["json_friendly (wandb/util.py:600)", *LOOP], SELF_LOG, SELF_LOG), []),
        "spawn's parent is no rank": (
            py_spy(["select (selectors.py:416)", f"join ({SPAWN}:114)", *LOOP[2:]], SELF_LOG, SELF_LOG),
            [],
        ),
        "a slow start": (store_barrier("Waiting to initialize", 1) + start(2) + steps(0, 5) + timeouts([0, 1]), []),
        "the dump signal shows that it waits": (
            start(3) + timeouts([0, 1], group=0) + re.sub(r"9\.This", "8.This", dump_signal(2, 9)),
            [],
        ),
        "a traceback in a warning": (
            start(2) + traceback("KeyError: 1", "[rank1]:W0102 03:04:05.6 convert_frame.py:9] ") + timeouts([0, 1]),
            [],
        ),
        "an error that Hugging Face's steps outlived": (
            start(2) + traceback("OSError: x", "[rank1]: ") + "{'loss': 2.1}\n{'loss': 2.0}\n" + timeouts([0, 1]),
            [],
        ),
    },
    "healthy": {
        "steps that were flushed late": (steps(0, 5) + FINISHED + steps(5, 9), []),
        "a test that ran to its end": (bar(9, 9) + FINISHED + bar(1, 3) + bar(2, 3) + bar(3, 3), []),
        "in the script's own words": (steps(0, 5) + "[NeMo I 2024-01-02 03:04:05 train:9] Training complete.\n", []),
    },
    "insufficient_evidence": {
        "prose about the end": ("Once training is complete the job sits there for days.\n", []),
        "prose that goes on": ("Training finished but the process is still there.\n", []),
        "the batch script itself": ("srun python train.py\necho Training complete\n", []),
        "the end of one epoch": (steps(0, 5) + "Finished training epoch 3\n", []),
        "a second fit that stops": (bar(9, 9) + FINISHED + bar(1, 9) + bar(2, 9) + bar(3, 9), []),
        "a paste that ends among the timeouts": (start(4) + timeouts(range(3), group=0), []),
        "too many joined": (store_barrier("Timed out initializing", 4), []),
    },
}
ROWS = [pytest.param(kind, *row, id=f"{kind}: {name}") for kind in REPORTS for name, row in REPORTS[kind].items()]


@pytest.mark.parametrize(("kind", "text", "suspects"), ROWS)
def test_verdict(kind, text, suspects, monkeypatch):
    assert answer(text) == (kind, suspects)
    monkeypatch.setattr(gathering, "Sieve", functools.partial(sieve.Sieve, read_in_full=0))
    monkeypatch.setattr(sieve, "_LAST_LINES", 1)
    assert answer(text) == (kind, suspects)


def test_a_native_trace_is_joined_to_the_python_of_the_same_pid():
    text = py_spy(LOOP, titled=False) + '\nThread 1 (Thread 0x7f00 (LWP 700) "python"):\n' + GDB_WAIT
    ((group, frames),) = report_on(text).stack_groups()
    assert (len(group), [frame.function for frame in frames[:2]]) == (1, ["cudaStreamSynchronize", "training_step"])


def test_local_ranks_under_a_learned_prefix_stay_on_their_nodes():
    assert answer(traceback("KeyError: 1", "job/0 [default2]:")) == ("rank_crashed_first", [2])
    two_nodes = prefixed(steps(0, 3), "job/0 [default0]:") + traceback("KeyError: 1", "job/1 [default2]:")
    assert answer(two_nodes) == ("rank_crashed_first", [])


def test_a_signal_in_a_ranks_own_file_may_be_the_launchers_answer_to_the_timeouts():
    Path("rank0.log").write_text(timeout(0) + TIME_LIMIT)
    Path("rank1.log").write_text("Received SIGTERM: 15\n")
    assert outcome(Report.of(gather(["."]))) == ("insufficient_evidence", [])


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("[pip3] nvidia-nccl-cu12==2.18.1\n", "NCCL 2.18.1 has"),
        ("NCCL version 2.21.5+cuda12.4\nnvidia-nccl-cu12 2.18.1\n", "NCCL 2.21.5 has"),
        ("[conda] torch        2.1.2\nema-pytorch 2.4.0\n", "NCCL 2.18.1, which"),
    ],
)
def test_the_version_in_a_list_of_packages(text, version):
    assert version in " ".join(report_on(text + py_spy(BARRIER, SELF_LOG)).advice)


def write_dump(rank, pending, issued):
    """As torch writes it with only active collectives. Counts go by the process's ids for its groups, not by name."""
    ids = {"0": 0, "9": 1, "10": 4}
    entries = [
        {
            "pg_id": ids[group],
            "process_group": (group, ""),
            "collective_seq_id": sequence,
            "profiling_name": "nccl:all_reduce",
            "state": "scheduled",
        }
        for group, sequence in pending.items()
    ]
    dump = {
        "pg_config": {group: {"ranks": json.dumps([0, 1, 2, 3])} for group in sorted(ids)},
        "pg_status": {str(ids[group]): {"last_enqueued_collective": count} for group, count in issued.items()},
        "entries": entries,
    }
    Path(f"dump_{rank}").write_bytes(pickle.dumps(dump))


def test_a_dump_with_no_entries_still_shows_who_is_behind():
    for rank in range(4):
        stopped = rank == 2
        write_dump(rank, {} if stopped else {"10": 70}, {"0": 500, "9": 900, "10": 70 - stopped})
    assert outcome(Report.of(gather(["."]))) == ("missing_rank", [2])


def test_ranks_that_their_peers_overtook_in_two_groups():
    for rank in range(4):
        lag = 3 * (rank % 2)
        write_dump(rank, {"9": 900 - lag, "10": 70 - lag}, {"0": 500, "9": 900, "10": 70})
    assert outcome(Report.of(gather(["."]))) == ("sequence_mismatch", [1, 3])
