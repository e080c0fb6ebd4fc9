"""How a job ended, why, and the advice for that. The logs are synthetic, and their answers are model-labelled."""

import functools
import gzip
import json
from pathlib import Path

import pytest
from hang_logs import (
    ABORT,
    ALL_CASES,
    BARRIER,
    FINISHED,
    HERE,
    LOADER,
    SELF_LOG,
    answer,
    case,
    outcome,
    prefixed,
    py_spy,
    report_on,
    sample,
    start,
    steps,
    timeout,
    timeouts,
    traceback,
)

from benchmarks.diagnose_score import mistakes
from unstall import UnstallError
from unstall.diagnose import Evidence, Report, gather, gathering, inputs
from unstall.diagnose.causes import CAUSES, cause_in
from unstall.diagnose.evidence import Condition, Event, Process, Sign, Source
from unstall.diagnose.readers import sieve

C10D = "torch/distributed/distributed_c10d.py"
BANNER = "W0311 08:00:00.1 70 torch/distributed/run.py:793] Setting OMP_NUM_THREADS environment variable for each\n"
DEATH_SIGNAL = (
    "W0203 18:00:09.4 33 torch/distributed/elastic/agent/server/api.py:719] Received 15 death signal, shutting down\n"
)
JOINED = "All distributed processes registered. Starting with 4 processes\n"
SAVED_AS = {
    "as it is": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "colour": lambda text: prefixed(text, "\x1b[1;31m").replace("\n", "\x1b[0m\n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "time stamps": lambda text: prefixed(text, "2025-02-03T17:59:50.123456789Z "),
    "a code block": lambda text: f"It failed again:\n\n```\n{text}```\n",
}


def expected_of(name):
    return json.loads((HERE / "cases" / f"{name}.expected.json").read_text())


@pytest.mark.parametrize("how", SAVED_AS)
def test_every_case_gets_its_whole_answer(how):
    found = {name: mistakes(report_on(SAVED_AS[how](case(name)[0])), expected_of(name)) for name in ALL_CASES}
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


def test_every_case_is_right_when_only_lines_with_a_cue_are_read(monkeypatch):
    monkeypatch.setattr(gathering, "Sieve", functools.partial(sieve.Sieve, read_in_full=0))
    monkeypatch.setattr(sieve, "_LAST_LINES", 1)
    found = {name: mistakes(report_on(case(name)[0]), expected_of(name)) for name in ALL_CASES}
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


def test_the_scorer_calls_an_innocent_suspect_and_a_hidden_fault_harmful():
    assert mistakes(report_on(case("oom_first")[0]), expected_of("ecc_error"))[0] == "HARMFUL: expected ranks [9]"
    assert mistakes(report_on(FINISHED), expected_of("rendezvous"))[0] == "HARMFUL: expected launch_failure"
    assert mistakes(report_on("text\n"), expected_of("healthy")) == ["expected healthy"]


def cancelled(at="18:00:09", why=" DUE TO TIME LIMIT"):
    return f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-02-03T{at}{why} ***\n"


def timed_steps(*minutes):
    return "".join(f"2025-02-03 17:{minute:02}:00 INFO step {minute} loss 2.7\n" for minute in minutes)


def bar(done, elapsed, label="Epoch 0"):
    return f"{label}:  10%|#  | {done}/900 [{elapsed}<10:09,  1.00it/s]\n"


def torchrun_report(rank, status=1, others=()):
    ended = "".join(f"Sending process {50 + other} closing signal SIGTERM\n" for other in others)
    return (
        f"{ended}failed (exitcode: {status}) local_rank: {rank} (pid: {50 + rank}) of binary: python\n"
        f"  rank      : {rank} (local_rank: {rank})\n  exitcode  : {status} (pid: {50 + rank})\n"
    )


def rich(error, prefix=""):
    rows = ["/job/train.py:9 in <module>", "", "\u2771  9 raise ValueError('timed out')", "/job/net.py:77 in forward"]
    lines = ["\u256d\u2500\u2500 Traceback (most recent call last) \u2500\u2500\u256e"]
    lines += [f"\u2502 {row:36}\u2502" for row in rows] + ["\u2570" + "\u2500" * 37 + "\u256f", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def caught(error, prefix=""):
    return prefixed(f'Traceback (most recent call last):\n  File "a.py", line 1, in load\n    f()\n{error}\n', prefix)


def nccl_error(last):
    general = "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error."
    raised = traceback("torch.distributed.DistBackendError: NCCL error in: a.hpp:275", "[rank1]: ", C10D)
    return raised + prefixed(f"{general}\nLast error:\n{last}\n", "[rank1]: ")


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


SIGNS = {
    "bad_flag": "ValueError: Some specified arguments are not used by the HfArgumentParser: ['--x']",
    "no_program": "srun: error: n1: task 0: Exited with exit code 127",
    "no_resources": "srun: error: Unable to create step for job 7: More processors requested than permitted",
    "port_in_use": "RuntimeError: Address already in use",
    "no_rank_variables": "KeyError: 'LOCAL_RANK'",
    "shared_gpu": "Duplicate GPU detected : rank 2 and rank 0 both on CUDA device 17000",
    "nccl_shared_memory": "NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9637892 bytes",
    "no_interface": "NCCL WARN Bootstrap : no socket interface found",
    "nccl_misused": "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
    "unreachable_store": "The client socket has timed out after 60s while trying to connect to (n1, 29400).",
    "worker_shared_memory": "RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error.",
    "host_memory": "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
    "nccl_gpu_memory": "NCCL WARN Cuda failure 2 'out of memory'",
    "gpu_memory": "RuntimeError: CUDA error: out of memory",
    "gpu_hardware": "NVRM: Xid (PCI:0000:3b:00): 79, pid=9",
    "bad_kernel": "RuntimeError: CUDA error: device-side assert triggered",
    "too_few_gpus": "RuntimeError: No CUDA GPUs are available",
    "wrong_build": "ImportError: flash_attn_2_cuda.so: undefined symbol: _ZN3c10",
    "full_disk": "OSError: [Errno 122] Disk quota exceeded",
    "broken_checkpoint": "RuntimeError: PytorchStreamReader failed reading zip archive",
    "data_ran_out": "AssertionError: no samples left to consume: 900, 900",
    "cache_not_shared": "FileNotFoundError: [Errno 2] No such file or directory: '/a/1f-GPTDataset-document_index.npy'",
    "missing_package": "ModuleNotFoundError: No module named 'apex'",
    "unused_parameters": "RuntimeError: Expected to have finished reduction in the prior iteration",
    "slow_preprocessing": "Map:  17%| | 612/3600 [29:58<2:26:20, 340.29 examples/s]",
    "tasks_not_started": "srun: error: Task launch for StepId=7.0 failed on node n2: Communication connection failure",
    "no_network_plugin": "NCCL WARN Error: network IB not found.",
    "locked_memory": "Call to ibv_reg_mr failed with error Cannot allocate memory",
    "no_peer_access": "Cuda failure 217 'peer access is not supported between these two devices'",
    "driver_unfit_for_nccl": "nvmlInit_v2() failed: Driver/library version mismatch",
    "unreachable_peer": "socketStartConnect: Connect to 192.0.2.4<4242> failed : Software caused connection abort",
    "kv_cache": "ValueError: 16 GiB KV cache is needed, which is larger than the available KV cache memory",
    "gpu_unavailable": "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
    "models_differ": "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 10 params",
    "sizes_do_not_divide": "AssertionError: 2 is not divisible by 4",
    "loss_diverged": "Exception: Current loss scale already at minimum - cannot decrease scale anymore.",
    "checkpoint_does_not_fit": "RuntimeError: Error(s) in loading state_dict for Net:",
    "weights_only": "_pickle.UnpicklingError: Weights only load failed.",
    "extension_not_built": "RuntimeError: Error building extension 'fused_adam'",
    "no_login": "huggingface_hub.errors.GatedRepoError: 401 Client Error.",
    "no_download": "OSError: We couldn't connect to 'https://hub.example' to load this file",
    "open_files": "OSError: [Errno 24] Too many open files",
    "storage_failed": "OSError: [Errno 116] Stale file handle",
    "wrong_path": "FileNotFoundError: [Errno 2] No such file or directory: 'a.json'",
    "native_crash": "ended by SIGSEGV",
    "worker_died": "RuntimeError: DataLoader worker (pid(s) 77) exited unexpectedly",
    "launcher_failed": "the launcher raised ValueError: Unsupported nproc_per_node value: ",
    "first_collective": timeout(0, sequence=1),
    "peer_went_first": "RuntimeError: [gloo] Connection closed by peer [192.0.2.1]:5",
    "time_limit_with_no_step": "The job was ended by its time limit. The input shows no training step, so it cannot",
    "time_limit": "The job was ended by its time limit while it was still moving.",
    "silent_until_the_limit": "The job hung: it had been silent for 5 h 2 min when it was ended by its time limit.",
    "left_behind": "The time limit came after ranks 1-3 had exited, and rank 0 had not.",
    "hangup": "Received Signals.SIGHUP death signal, shutting down workers",
    "lost_node": "srun: error: Node failure on cn2",
}


@pytest.mark.parametrize("cause", CAUSES, ids=lambda cause: cause.name)
def test_no_row_of_the_table_is_hidden_by_an_earlier_one(cause):
    found = cause_in(["an ordinary line", SIGNS[cause.name]], cause.kinds[0])
    assert found.name == cause.name
    assert "{" not in found.advice


@pytest.mark.parametrize("name", ["gpu_memory", "full_disk", "nccl_gpu_memory"])
def test_the_watchdog_gives_the_same_advice_as_the_log(name):
    text = f"RuntimeError: {SIGNS[name]}"
    failed = Process(1, condition=Condition.GONE, events=[Event(Sign.ERROR, Source("rank 1", 0, text), text)])
    live = Report.of(Evidence([Process(0, condition=Condition.WAITING), failed], 2))
    advice = next(cause.advice for cause in CAUSES if cause.name == name)
    assert live.advice == report_on(traceback(text, "[rank1]: ")).advice == [advice]


def test_advice_names_only_the_framework_in_use():
    mismatch = timeouts([0, 1]) + timeout(2, operation="BROADCAST")
    assert "Lightning" not in " ".join(report_on(mismatch).advice)
    assert "Lightning" in " ".join(report_on(start(3) + mismatch).advice)


def test_stacks_are_asked_for_only_if_the_job_had_started():
    assert "py-spy" not in " ".join(report_on("Loading modules\n").advice)
    assert "py-spy" in " ".join(report_on(steps(0, 5)).advice)


def test_an_error_local_to_nccl_does_not_send_the_user_to_the_switches():
    advice = " ".join(report_on(traceback("RuntimeError: NCCL error: unhandled cuda error", "[rank1]: ")).advice)
    assert "own host" in advice
    assert "ibstat" not in advice


def test_nccls_last_error_decides_the_advice():
    assert "192.0.2.4" in report_on(nccl_error(SIGNS["unreachable_peer"])).advice[0]


@pytest.mark.parametrize("prefix", ["", "[rank1]: "])
@pytest.mark.parametrize("order", [1, -1])
def test_the_cause_is_found_at_either_end_of_a_chain(prefix, order):
    first, last = [traceback(error, prefix) for error in ("KeyError: 1", SIGNS["full_disk"])][::order]
    link = prefixed("\nDuring handling of the above exception, another exception occurred:\n\n", prefix)
    assert "quota" in report_on(first + link + last).advice[0]


@pytest.mark.parametrize(
    "text",
    [
        "Rank 1, CUDA out of memory. Tried to allocate 2 GiB\n" + torchrun_report(1),
        traceback("ray.exceptions.ActorUnavailableError: x") + "A worker died or was killed. Worker PID: 9\n",
    ],
)
def test_memory_is_named_where_no_traceback_shows_it(text):
    assert "memory" in report_on(text).advice[0]


def test_a_broadcast_that_never_arrives_points_at_the_transport():
    text = timeout(0, 3, "BROADCAST", group=1) + timeout(1, 2, "BROADCAST", group=1)
    assert "nccl-tests" in report_on(text).advice[0]


def test_a_kill_that_answers_an_error_is_not_taken_for_its_cause():
    text = traceback("KeyError: 1", "[rank1]: ") + "a.sh: line 3: 4 Killed  python a.py\n"
    assert "memory" not in " ".join(report_on(text).advice)


def test_a_message_that_goes_on_in_the_next_line_stays_in_order():
    text = traceback("RuntimeError: Error(s) in loading Net:") + "\tMissing key\n"
    assert "RuntimeError: Error(s) in loading Net: Missing key" in report_on(text).verdict.summary


@pytest.mark.parametrize("prefix", ["", "3: "])
def test_a_printed_verdict_is_read_back(prefix):
    report = report_on(sample("watchdog/report.json"))
    printed = report_on(prefixed(f"unstall: no progress for 9 s: {report.to_text(brief=True)}\n", prefix))
    assert (outcome(printed), printed.verdict.summary) == (outcome(report), report.verdict.summary)
    assert [process.rank for process in printed.waiting] == [process.rank for process in report.waiting]


def test_py_spys_json_in_a_log_gives_the_same_stacks_as_alone():
    dumps = [sample(f"torch-2.1/lightning-data/py-spy-json/rank{rank}.txt") for rank in range(3)]
    report = report_on(steps(0, 3) + "".join(f"Rank {rank}:\n{dump}\n" for rank, dump in enumerate(dumps)))
    assert outcome(report) == ("dataloader_stall", [1])
    assert report.evidence.processes[1].stacks[0].frames == report_on(dumps[1]).evidence.processes[0].stacks[0].frames


def test_four_pasted_stacks_are_four_processes():
    python = "\n".join(
        [*SELF_LOG[:2], "**call** (a.py:1)", "(hydra/utils.py:4)", "_load (:1027)", *LOADER[2:3], "(t.py:9)"]
    )
    native = (
        "#0 0x00007f01 in ?? () from /lib/libcuda.so.1\n#1 0x00007f02 in cudaStreamSynchronize ()\nfrom /lib/c.so\n"
        "#2 0x00007f03 in call (self=0x1,\nargs=0x2) at call.c:9\n#3 0x00007f04 in Py_RunMain ()"
    )
    text = "".join(f"Some ranks are here:\n```\n{stack}\n```\n" for stack in (python, native, python, native))
    assert [len(process.stacks[0].frames) for process in report_on(text).evidence.processes] == [7, 4, 7, 4]


@pytest.mark.parametrize("error", ["KeyError: the longest line of all in this log is this one", "KeyError: (open"])
def test_unrelated_lines_are_not_joined(error):
    assert report_on(traceback(error) + "next command\n").verdict.shown_by[0].text == error


@pytest.mark.parametrize(
    ("head", "filler", "cause"), [(b"", b"\0", "only NUL bytes"), (b"text\n" * 2000, b"\x01", "turns into binary")]
)
def test_input_that_is_not_text_is_refused_before_its_end(head, filler, cause, monkeypatch):
    monkeypatch.setattr(inputs, "_MOST_NOT_TEXT", 2 << 20)
    with pytest.raises(UnstallError, match=cause):
        report_on(gzip.compress(head + filler * (6 << 20) + FINISHED.encode(), 1))


def test_a_large_hole_in_a_log_is_passed_over():
    assert answer(timeouts([0, 1]) + "\0" * (3 << 20) + timeout(2, size=1)) == ("size_mismatch", [2])
