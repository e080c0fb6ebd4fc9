"""Verdicts on device marks that are made up: a table of where each GPU stands."""

import json

import pytest

from unstall.diagnose import Report
from unstall.diagnose.evidence import (
    Collective,
    Condition,
    DevicePosition,
    Entered,
    Evidence,
    Phase,
    Position,
    Process,
    Source,
    Stack,
)
from unstall.diagnose.evidence_json import evidence_from_report
from unstall.frames.frame import Frame

HERE = Source("test")
UNKNOWN = ("device_stall_cause_unknown", [], [])


def report_on(*gpus):
    """Each GPU is a list of groups, named by their ranks: `01` blocks it, `01~` runs unawaited, `01.` has finished.

    `01+12` were launched together. `!` has unmarked collectives, `idle` has no work left, and None could not be asked.
    """
    evidence = Evidence(world_size=len(gpus), settings={"backend": "nccl"})
    for rank, words in enumerate(gpus):
        process = Process(rank, host=f"node{rank // 2}", phase=Phase.STEP, condition=Condition.WAITING)
        evidence.processes.append(process)
        if words is None:
            continue
        process.device = DevicePosition(f"GPU {rank % 2}", is_busy="idle" not in words, sees_all="!" not in words)
        process.device.last_reached = Collective("", 7, "ALLREDUCE", HERE, call_site=(Frame("forward", "a.py", 1),))
        process.device.next = Collective("", 8, "ALLREDUCE", HERE, call_site=(Frame("forward", "a.py", 9),))
        for launch, word in enumerate(word for word in words.split() if word[0].isdigit()):
            for part in word.split("+"):
                name = part.rstrip("~.")
                evidence.groups[name] = list(map(int, name))
                process.device.reached.append(Position(name, 8, HERE))
                if not part.endswith("."):
                    process.device.entered.append(Entered(Collective(name, 8, "ALLREDUCE", HERE), part == name, launch))
        if "idle" in words:
            process.device.next = None
    return Report.of(evidence)


@pytest.mark.parametrize(
    ("gpus", "verdict"),
    [
        pytest.param(("02", "13", "23", ""), ("gpu_stall", [3], []), id="waits through two groups"),
        pytest.param(("01", "01~", "12"), ("collective_stall", [], [0, 1]), id="one member has not come to wait"),
        pytest.param(("01. 012", "01~", "012"), ("gpu_stall", [1], []), id="stuck before its wait"),
        pytest.param(("0123", "13", "0123", "13"), ("collective_stall", [], [1, 3]), id="the rest only queue"),
        pytest.param(("0123. 02", "0123. 13", "0123", "0123"), ("collective_stall", [], [0, 1, 2, 3]), id="cut ring"),
        pytest.param(("02", "13", "02", "13"), ("collective_stall", [], [0, 1, 2, 3]), id="every data ring"),
        pytest.param(("01 02", "01", "02"), ("collective_stall", [], [0, 1]), id="a later one queues behind it"),
        pytest.param(("01", "01+12", ""), ("gpu_stall", [2], []), id="a batch of messages waits for one peer"),
        pytest.param(("02", "13", "", ""), UNKNOWN, id="two may share a kernel that communicates"),
        pytest.param(("012", "012", "!"), UNKNOWN, id="it may be in an unmarked collective"),
        pytest.param(("012", "012", None), UNKNOWN, id="the absent one cannot be asked"),
        pytest.param(("012", "012", "", None), UNKNOWN, id="the second of such a pair cannot be asked"),
        pytest.param(("02", None, "", "23"), ("gpu_stall", [2], []), id="one on another node cannot be asked"),
        pytest.param(("012", "012", "idle"), UNKNOWN, id="its GPU has nothing to do"),
        pytest.param(("01", "12", "02"), UNKNOWN, id="a circle"),
        pytest.param(("01", "12~", "idle"), UNKNOWN, id="an unawaited call may hold up its queue"),
    ],
)
def test_the_gpus_waits_are_followed_to_their_root(gpus, verdict):
    stored = json.loads(report_on(*gpus).to_json())
    assert (stored["kind"], stored["suspect_ranks"], stored["stalled_ranks"]) == verdict
    assert json.loads(Report.of(evidence_from_report(stored)).to_json()) == stored


def test_a_stuck_gpu_is_named_with_its_host_and_two_lines():
    text = " ".join(report_on("02", "13", "23", "").to_text().split())
    assert "GPU 1 on node1, of rank 3" in text and "between forward (a.py:1) and forward (a.py:9)" in text


def test_with_no_later_collective_the_second_line_is_the_one_that_waits_on_the_host():
    evidence = report_on("01", "").evidence
    frames = (Frame("synchronize", "torch/cuda/__init__.py", 783), Frame("training_step", "a.py", 5))
    evidence.processes[1].device.next, evidence.processes[1].stacks = None, [Stack(frames, HERE)]
    assert Report.of(evidence).verdict.place == "between forward (a.py:1) and training_step (a.py:5)"


def test_a_stuck_gpu_is_said_to_miss_its_next_collective_though_some_peers_have_passed_that():
    evidence = report_on("012. 01", "", "012").evidence
    assert "Waiting for it there: rank 0." in Report.of(evidence).verdict.summary
    evidence.processes[1].device.next = Collective("012", 8, "ALLREDUCE", HERE)
    assert "Waiting for it there: rank 2." in Report.of(evidence).verdict.summary


@pytest.mark.parametrize(
    ("gpus", "words"),
    [
        (("0123", "13", "0123", "13"), "It crosses nodes: node0, node1. Only queued behind it: ranks 0, 2."),
        (("01", "01"), "It stays within one node, node0."),
        (("012", "012", None), "The GPUs of rank 2 could not be asked"),
    ],
)
def test_the_summary_says_how_far_a_stall_reaches_or_why_that_is_not_known(gpus, words):
    assert words in report_on(*gpus).verdict.summary
