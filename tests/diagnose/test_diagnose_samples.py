"""Output of the real tools, on jobs that recording/record.py made fail on emulated GPUs or under gloo."""

import functools
import re

import pytest
from hang_logs import SAMPLES, answer, fold, outcome, report_on, sample

from unstall.diagnose import Report, gather, gathering
from unstall.diagnose.readers.sieve import Sieve

TOOLS = ["py-spy", "py-spy-native", "py-spy-json", "py-spy-subprocesses", "faulthandler"]
# What was done to each job.
WEDGED = ("collective_stall", [])
DUMPED = {
    "torch-2.1/lightning-wedged": WEDGED,
    "torch-2.1/lightning-data": ("dataloader_stall", [1]),
    "torch-2.1/lightning-checkpoint": ("checkpoint_stall", [0]),
    "torch-2.1/lightning-log-dir": ("rank_divergent_logging", [0]),
    "torch-2.1/lightning-log-dir-gloo": ("rank_divergent_logging", [0]),
}
LOGGED = {
    "torch-2.14/chain": ("missing_rank", [1]),
    "torch-2.14/missing": ("missing_rank", [1]),
    "torch-2.14/operation": ("op_mismatch", [1]),
    "torch-2.14/size": ("size_mismatch", [1]),
    "torch-2.14/wedged": WEDGED,
    "torch-2.14/chain-gloo": ("missing_rank", [1]),
    "torch-2.1/missing": ("missing_rank", [1]),
    "torch-2.1/missing-nccl-nccl_desync_debug": ("missing_rank", [1]),
    "torch-2.1/exception": ("rank_crashed_first", [1]),
    "torch-2.1/killed": ("rank_crashed_first", [1]),
    "torch-2.1/wedged": WEDGED,
    "torch-2.1/operation": ("op_mismatch", [1]),
    "torch-2.1/size": ("size_mismatch", [1]),
    "torch-2.14/monitored-gloo": ("missing_rank", [1]),
    "torch-2.14/missing-gloo": ("missing_rank", [1]),
    "torch-2.14/exception-gloo": ("rank_crashed_first", [1]),
    "torch-2.14/killed-gloo": ("rank_crashed_first", [1]),
    "torch-2.14/size-gloo": ("size_mismatch", [1]),
    "torch-2.14/operation-gloo-torch_distributed_debug": ("op_mismatch", [1]),
}
# Where the evidence is thin, an answer may stop short of the truth: it may name no rank, and give this kind instead.
MAY_STOP_AT = {
    # Stacks and timeouts do not show how far each GPU has come.
    "torch-2.1/lightning-wedged": "device_stall_cause_unknown",
    "torch-2.1/wedged": "device_stall_cause_unknown",
    "torch-2.14/wedged": "device_stall_cause_unknown",
    # Under NCCL, rank 0's extra broadcast returns at once, and it then waits for its GPU like the others.
    "torch-2.1/lightning-log-dir": "device_stall_cause_unknown",
    # torchrun ended ranks before they spoke.
    "torch-2.1/operation": "op_mismatch",
    "torch-2.1/size": "insufficient_evidence",
    "torch-2.14/monitored-gloo": "insufficient_evidence",
    "torch-2.14/size-gloo": "size_mismatch",
}


def right_answers(job):
    kind, suspects = (DUMPED | LOGGED)[job]
    return [(kind, suspects), *([(kind, []), (MAY_STOP_AT[job], [])] if job in MAY_STOP_AT else [])]


def on(path):
    return Report.of(gather([SAMPLES / path]))


@pytest.mark.parametrize("job", DUMPED)
def test_each_tool_is_enough_alone_and_with_the_others(job):
    for folder in [*TOOLS, ""]:
        report = on(f"{job}/{folder}")
        assert outcome(report) in right_answers(job), folder
        assert [process.rank for process in report.evidence.processes if process.stacks] == [0, 1, 2]


def test_gdb_alone_tells_who_waits_for_the_gpu_but_not_what_the_other_is_doing():
    assert outcome(on("torch-2.1/lightning-wedged/gdb")) in right_answers("torch-2.1/lightning-wedged")
    assert outcome(on("torch-2.1/lightning-data/gdb")) == ("missing_rank", [1])


@pytest.mark.parametrize("tool", TOOLS)
def test_dumps_pasted_together_have_no_ranks(tool):
    report = report_on("".join(sample(f"torch-2.1/lightning-data/{tool}/rank{rank}.txt") for rank in range(3)))
    assert outcome(report) == ("dataloader_stall", [])
    assert (len(report.verdict.suspects), len(report.waiting)) == (1, 2)


def test_dumps_that_have_lost_their_headers_and_indentation():
    text = "\n".join(sample(f"torch-2.1/lightning-data/py-spy/rank{rank}.txt") for rank in range(3))
    report = report_on(re.sub(r"(?m)^(?:Process|Python|Thread).*\n|^ +|<module>", "", text))
    assert (report.verdict.kind, len(report.verdict.suspects), len(report.waiting)) == ("dataloader_stall", 1, 2)


@pytest.mark.parametrize("job", LOGGED)
def test_logs(job):
    assert outcome(on(job)) in right_answers(job)
    assert answer(fold(sample(f"{job}/job.log"), 80)) == outcome(on(f"{job}/job.log.gz"))


@pytest.mark.parametrize("job", [*DUMPED, *LOGGED])
def test_the_sieve_for_large_logs_changes_no_verdict(job, monkeypatch):
    in_full = on(job)
    monkeypatch.setattr(gathering, "Sieve", functools.partial(Sieve, read_in_full=0))
    sifted = on(job)
    assert (sifted.verdict.summary, outcome(sifted)) == (in_full.verdict.summary, outcome(in_full))


@pytest.mark.parametrize("job", ["chain", "missing", "operation", "size", "wedged"])
def test_flight_recorder_dumps_alone_and_the_log_alone_are_enough(job):
    for part in ("dumps", "job.log.gz"):
        assert outcome(on(f"torch-2.14/{job}/{part}")) in right_answers(f"torch-2.14/{job}")


@pytest.mark.parametrize("part", ["dumps", "job.log.gz"])
def test_a_mismatch_names_the_lines_that_issued_it(part):
    assert len(set(re.findall(r"/job/train.py:\d+", on(f"torch-2.14/operation/{part}").verdict.summary))) == 2


def test_the_manuals_example_is_current(monkeypatch):
    monkeypatch.chdir(SAMPLES / "torch-2.1/lightning-data")
    manual = (SAMPLES.parents[2] / "docs/diagnose.md").read_text(encoding="utf-8")
    assert Report.of(gather(["py-spy"])).to_text() in manual


def test_a_native_trace_is_joined_to_the_python_of_the_same_rank():
    folder = SAMPLES / "torch-2.1/lightning-wedged"
    groups = Report.of(gather([folder / "gdb", folder / "py-spy"])).stack_groups()
    assert [([p.rank for p in group], [f.function for f in frames[:2]]) for group, frames in groups] == [
        ([0, 1], ["cudaStreamSynchronize", "__to_tensor"]),
        ([2], ["cudaDeviceSynchronize", "synchronize"]),
    ]
