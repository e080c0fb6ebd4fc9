"""The table of causes, and the advice that a verdict gets. The logs are synthetic."""

import pytest
from hang_logs import (
    nccl_error,
    prefixed,
    report_on,
    start,
    steps,
    timeout,
    timeouts,
    torchrun_report,
    traceback,
)

from unstall.diagnose import Evidence, Report
from unstall.diagnose.causes import CAUSES, cause_in
from unstall.diagnose.evidence import Condition, Event, Process, Sign, Source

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
