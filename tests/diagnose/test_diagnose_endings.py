"""How a job ended. The logs are synthetic, and their answers are model-labelled."""

import functools
from pathlib import Path

import pytest
from hang_logs import (
    ABORT,
    BARRIER,
    C10D,
    FINISHED,
    SELF_LOG,
    answer,
    case,
    nccl_error,
    prefixed,
    py_spy,
    report_on,
    start,
    steps,
    timeout,
    timeouts,
    torchrun_report,
    traceback,
)

from unstall.diagnose import Report, gather

BANNER = "W0311 08:00:00.1 70 torch/distributed/run.py:793] Setting OMP_NUM_THREADS environment variable for each\n"
DEATH_SIGNAL = (
    "W0203 18:00:09.4 33 torch/distributed/elastic/agent/server/api.py:719] Received 15 death signal, shutting down\n"
)
JOINED = "All distributed processes registered. Starting with 4 processes\n"


def cancelled(at="18:00:09", why=" DUE TO TIME LIMIT"):
    return f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-02-03T{at}{why} ***\n"


def timed_steps(*minutes):
    return "".join(f"2025-02-03 17:{minute:02}:00 INFO step {minute} loss 2.7\n" for minute in minutes)


def bar(done, elapsed, label="Epoch 0"):
    return f"{label}:  10%|#  | {done}/900 [{elapsed}<10:09,  1.00it/s]\n"


def rich(error, prefix=""):
    rows = ["/job/train.py:9 in <module>", "", "\u2771  9 raise ValueError('timed out')", "/job/net.py:77 in forward"]
    lines = ["\u256d\u2500\u2500 Traceback (most recent call last) \u2500\u2500\u256e"]
    lines += [f"\u2502 {row:36}\u2502" for row in rows] + ["\u2570" + "\u2500" * 37 + "\u256f", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def caught(error, prefix=""):
    return prefixed(f'Traceback (most recent call last):\n  File "a.py", line 1, in load\n    f()\n{error}\n', prefix)


def left(*ranks):
    return "".join(f"[rank{rank}]: destroy_process_group() was not called before program exit\n" for rank in ranks)


NOT_FOUND = "slurm_script: line 4: python: command not found\n"
DEEPSPEED = "[launch.py:163:main] dist_world_size=3\n{}['python', '--local_rank=2'] exits with return code = -6\n"
COMPLAINT = "ERROR - Training failed: CUDA out of memory. Tried to allocate 2 GiB\n"
RESET = "ConnectionResetError: [Errno 104] Connection reset by peer"
STAMP = "2025-02-03 10:30:00 INFO model built\n"
WANDB = traceback("ImportError: x").replace("/job/train.py", "/home/me/.local/bin/wandb")
INTERRUPTED = functools.partial(traceback, "KeyboardInterrupt", "[rank1]: ")
NO_STORE = "torch.distributed.DistStoreError: Timed out after 9 seconds waiting for clients. 3/4 clients joined."
ENDINGS = {
    "ended_by_scheduler": {
        "a command that was not found": (NOT_FOUND + cancelled(), []),
        "every rank left an earlier step": (left(0, 1) + cancelled(), []),
        "an error that was caught just before": (caught("ImportError: x") + cancelled(), []),
        "the scheduler's summary": (steps(0, 5) + "State: TIMEOUT (exit code 0)\n", []),
        "an older Slurm": (steps(0, 5) + "slurmstepd: *** JOB 7 CANCELLED AT 2025-02-03T18:00:09 ***\n", []),
        "the shell reports SIGTERM": (steps(0, 5) + "a.sh: line 5: 12 Terminated    python train.py\n", []),
        "SIGTERM reaches a rank first": (steps(0, 5) + torchrun_report(0, -15, [1]), []),
        "a task ends before the notice": (steps(0, 5) + "srun: error: n1: task 1: Terminated\n" + cancelled(), []),
        "a check with python -c": (traceback("ImportError: x").replace("/job/train.py", "<string>") + cancelled(), []),
        "a cancellation": (timed_steps(58, 59) + cancelled(why="") + "srun: error: n1: task 2: Killed\n", []),
        "torchrun hears of it first": (timed_steps(58, 59) + DEATH_SIGNAL + cancelled(), []),
        "in another time zone": (timed_steps(58, 59) + cancelled("23:00:09"), []),
        "steps are far apart": (timed_steps(1, 20, 39) + cancelled(), []),
        "a bar that ran all day": (STAMP + bar(1, "00:01") + bar(800, "7:20:00") + cancelled(), []),
        "steps with no times": (STAMP + steps(0, 5) + cancelled(), []),
        "the kill breaks connections": (
            steps(0, 5) + cancelled() + traceback("RuntimeError: gloo: Connection closed by peer", "[rank0]: "),
            [],
        ),
        "steps are flushed after it": (steps(0, 5) + cancelled() + steps(5, 12) + DEATH_SIGNAL, []),
        "Ctrl-C in backward": (steps(0, 5) + INTERRUPTED("torch/autograd/__init__.py", "backward"), []),
        "PBS": (steps(0, 5) + "=>> PBS: job killed: walltime 3611 exceeded limit 3600\n", []),
        "a helper that failed": (WANDB + cancelled(), []),
        "an error that was caught long before": (caught("OSError: x") + "working\n" * 300 + cancelled(), []),
    },
    "node_failure": {
        "peers time out first": (timeouts([0, 1]) + ABORT + cancelled(why=" DUE TO NODE FAILURE"), []),
        "its ranks are known": (
            prefixed(start(2), "cn1: ").replace("cn1: Initializing distributed: GLOBAL_RANK: 1", "cn2: GLOBAL_RANK: 1")
            + "srun: error: Node failure on cn2\n",
            [1],
        ),
    },
    "launch_failure": {
        "too few joined, after a signal": ("Terminated\n" + traceback(NO_STORE), []),
        "a long report follows": (NOT_FOUND + "filler\n" * 60 + torchrun_report(0, 2), []),
        "no such command": ("slurm_script: line 20: torchrun: command not found\n", []),
        "the launcher itself raises": (traceback("ValueError: x", "", "torch/distributed/run.py", "run"), []),
        "an import fails before the ranks meet": (traceback("ImportError: x") + torchrun_report(1), []),
        "gloo cannot connect": (traceback("RuntimeError: Gloo connectFullMesh", "", C10D, "init_process_group"), []),
        "NCCL cannot pin memory": (nccl_error("Call to ibv_reg_mr failed") + torchrun_report(1), []),
        "the script says goodbye": (traceback(NO_STORE) + "filler\n" * 60 + "Training completed!\n", []),
        "too few joined": (traceback(NO_STORE), []),
        "the store never answers": (traceback("RuntimeError: Socket Timeout", "", C10D, "init_process_group"), []),
        "the port is taken": (
            traceback("RuntimeError: The server socket has failed to listen", "", "torch/distributed/run.py", "run")
            + "srun: error: n1: task 1: Exited with exit code 1\n",
            [],
        ),
        "two ranks never start": (start(4).replace("RANK: 2", "").replace("RANK: 3", "") + cancelled(), [2, 3]),
        "no such script": ("python: can't open file 'train.py': [Errno 2]\n" + torchrun_report(0, 2), []),
        "after a run that finished": (FINISHED + "usage: a.py [-h]\na.py: error: unrecognized arguments: -x\n", []),
    },
    "rank_crashed_first": {
        "its error comes out after the timeouts": (
            BANNER + timeout(1) + traceback("KeyError: 1", "[rank0]: ") + torchrun_report(1, -6, [0]),
            [0],
        ),
        "a nameless error, one silent rank": (
            DEEPSPEED.format(traceback("KeyError: 1") + timeouts([1, 2])),
            [0],
        ),
        "a task exits before the timeouts": (
            traceback("KeyError: 1") + "srun: error: n2: task 3: Exited with exit code 1\n" + timeouts([0, 1, 2]),
            [3],
        ),
        "an import fails after the ranks met": (traceback("ImportError: x", "[rank1]: "), [1]),
        "a download loses its connection": (traceback(RESET, "[rank1]: "), [1]),
        "the script says goodbye after a kill": (steps(0, 5) + torchrun_report(2, -9) + "Training completed!\n", [2]),
        "or after a logger's farewell": (traceback("KeyError: 1") + "wandb: x\n" * 20 + "Training completed!\n", []),
        "the script prints a status": (steps(0, 5) + "Training finished with exit code 1\n", []),
        "the scheduler's summary": (steps(0, 5) + "Job finished\nState: FAILED (exit code 1)\n", []),
        "a complaint is the last line": (steps(0, 5) + COMPLAINT, []),
        "PALS": ("n1: rank 5 died from signal 11 and dumped core\nn1: rank 4 died from signal 15\n", [5]),
        "then the time limit": (start(4) + steps(0, 5) + traceback("KeyError: 1", "[rank1]: ") + cancelled(), [1]),
        "then srun cancels the step": ("srun: error: n1: task 2: Segmentation fault\n" + cancelled(why=""), [2]),
        "the others then miss it at the store": (traceback("KeyError: 1", "[rank3]: ") + traceback(NO_STORE), [3]),
        "an abort with no timeout": (steps(0, 5) + torchrun_report(3, -6, [0, 1, 2]), [3]),
        "the last of two launches": (
            BANNER + traceback("KeyError: 1", "[rank1]: ") + BANNER + traceback("KeyError: 2", "[rank2]: "),
            [2],
        ),
        "a rank that has exited speaks again": (
            traceback("KeyError: 1", "[rank0]: ")
            + traceback("KeyError: 1", "[rank1]: ")
            + torchrun_report(1)
            + traceback("KeyError: 2", "[rank1]: "),
            [1],
        ),
        "one node's banner follows another's failure": (
            "0: " + BANNER + traceback("KeyError: 1", "0: [rank1]: ") + "1: " + BANNER + traceback(NO_STORE, "1: "),
            [1],
        ),
        "steps are flushed after the report": (
            traceback("KeyError: 1", "[rank1]: ") + torchrun_report(1) + steps(0, 9) + "Job finished\n",
            [1],
        ),
        "a message that quotes a frame": (traceback('RuntimeError: see File "a.py", line 1, in f', "[rank1]: "), [1]),
        "Rich": (rich("ValueError: x", "[rank2]: ") + timeouts([0, 1]), [2]),
        "the shell reports a kill": ("job.sh: line 15: 1629 Killed     python train.py\nJob finished\n", []),
        "a misuse of c10d": (traceback("RuntimeError: Tensors must be CUDA and dense", "[rank1]: ", C10D), [1]),
        "a local rank beside one that is known": (
            "1: [default0]:[rank8]:[W] a warning: Saving checkpoint\n" + traceback("KeyError: 1", "1: [default2]:"),
            [10],
        ),
        "vLLM's worker raises": (traceback("KeyError: 1", "(Worker_TP2 pid=9) "), [2]),
    },
    "missing_rank": {
        "DeepSpeed shows how many there are": (DEEPSPEED.format(timeouts([1, 2])), [0]),
        "after a command that was not found": (NOT_FOUND + "filler\n" * 60 + DEEPSPEED.format(timeouts([1, 2])), [0]),
        "standard error alone": (BANNER + timeouts([1, 2, 3]) + torchrun_report(1, -6, [0, 2, 3]), [0]),
        "torchrun shows how many there are": (
            steps(0, 5) + timeouts(range(3)) + torchrun_report(0, -6, [1, 2, 3]),
            [3],
        ),
    },
    "checkpoint_stall": {
        "in the last save": (
            steps(0, 5) + FINISHED + "Saving model checkpoint to /a\n" + timeouts([1, 2, 3]) + ABORT,
            [0],
        ),
        "silent in a save": (timed_steps(1, 2) + "saving checkpoint to /a\n" + cancelled("22:30:00"), []),
    },
    "device_stall_cause_unknown": {
        "timeouts, then the time limit": (start(2) + steps(0, 5) + timeouts([0, 1]) + cancelled(), []),
        "Ctrl-C in a barrier": (steps(0, 5) + INTERRUPTED(C10D, "barrier"), []),
        "dumps, then a cancellation": (py_spy(SELF_LOG, BARRIER) + cancelled(why=""), []),
    },
    "healthy": {
        "rank 0 exits with no error": (steps(0, 5) + left(1, 0), []),
        "a stack that ends in a warning": (traceback("/job/model.py:77: UserWarning: x") + "Host: n1\n" + left(0), []),
        "a monitor is ended": (FINISHED + "a.sh: line 9: 12 Terminated    nvidia-smi -l 5\n", []),
        "a second launch finishes": (BANNER + traceback("KeyError: 1", "[rank1]: ") + BANNER + FINISHED, []),
        "DeepSpeed's processes exit": (steps(0, 5) + "[launch.py:351:main] Process 59 exits successfully.\n", []),
        "an error before the ranks met": (traceback("KeyError: 1") + JOINED + "Job ended, exit code 0\n", []),
        "lines that end like a frame": (
            "n1:1:1 [0] NCCL INFO No plugin found (libnccl-net.so)\nready (a.py:3)\n" + FINISHED,
            [],
        ),
        "a clean-up routine fails": (FINISHED + caught("OSError: busy").replace("load", "_run_finalizers"), []),
    },
    "insufficient_evidence": {
        "only rank 0 stays until the limit": (steps(0, 5) + left(1, 2) + cancelled(), []),
        "an earlier command's ranks exit": (left(0, 1) + "filler\n" * 60, []),
        "only rank 1 is seen to exit": (steps(0, 5) + left(1), []),
        "one of two watchdogs is stuck": (
            steps(0, 5) + "[rank0]: watchdog got stuck for 480 seconds\n" + torchrun_report(0, -6, [1]),
            [],
        ),
        "a complaint that the job outlived": (COMPLAINT + steps(0, 2), []),
        "silent for hours": (timed_steps(1, 2, 3) + cancelled("22:30:00"), []),
        "a bar that stopped early": (STAMP + bar(1, "00:01") + bar(20, "00:20") + cancelled(), []),
        "a bar that never moved": (bar(0, "00:00") + cancelled(), []),
        "silent since the start": (STAMP + cancelled(), []),
        "a requeued job that is running": (start(2) + steps(0, 5) + cancelled() + start(2) + steps(5, 9), []),
        "the script says goodbye in mid-training": (bar(1, "00:01") + bar(20, "00:20") + "Job finished\n", []),
        "Ray's actor logs what it caught": ("(A pid=9) ERROR: bad sample\n" + caught("KeyError: 1", "(A pid=9) "), []),
        "a verdict that was withdrawn": (
            case("our_own_verdict")[0].partition("Shown by")[0] + "unstall: the job is moving again.\n",
            [],
        ),
        "preprocessing that had ended": (bar(5, "00:09", "Tokenizing") + "Tokenizing: 100%|###|\n" + timeout(1), []),
    },
}
ROWS = [pytest.param(kind, *row, id=f"{kind}: {name}") for kind in ENDINGS for name, row in ENDINGS[kind].items()]


@pytest.mark.parametrize(("kind", "text", "suspects"), ROWS)
def test_verdict(kind, text, suspects):
    assert answer(text) == (kind, suspects)


def test_a_silence_of_whole_hours_proves_neither_a_hang_nor_progress():
    assert "Nothing hung" in report_on(timed_steps(58, 59) + cancelled()).verdict.summary
    assert "does not say how long" in report_on(timed_steps(58, 59) + cancelled("23:00:09")).verdict.summary


@pytest.mark.parametrize(
    "step", ["Batch {}/90, Loss: 3.1", "Train: 3 [{}/90]  Loss: 3.1", '{{"step": {}, "loss": 3.1}}']
)
def test_steps_in_other_words_outlive_an_error(step):
    text = traceback("KeyError: 1") + "".join(step.format(number) + "\n" for number in range(4))
    assert answer(text + cancelled()) == ("ended_by_scheduler", [])


def test_steps_in_one_file_and_the_time_limit_in_another():
    Path("job.err").write_text(cancelled("22:30:00"))
    Path("job.out").write_text(timed_steps(1, 2, 3))
    assert "silent for 5 h 27 min" in Report.of(gather(["."])).verdict.summary
