"""The four steps of a live verdict, and the rule for when an exception is a failure, each by a table."""

import re
import sys
from types import SimpleNamespace

import pytest

from faulting.simulated import WAITS, WORKS, history, snapshot
from unstall.diagnose import evidence as evidence_model
from unstall.diagnose.evidence import Collective, Condition, Event, Evidence, Position, Process, Sign, Source, Stack
from unstall.diagnose.rules.live import verdict_of
from unstall.diagnose.rules.live.job import Job
from unstall.diagnose.rules.live.states import State, state_of
from unstall.frames.frame import Frame
from unstall.frames.owner import package_folders, recorded_path
from unstall.watch import record
from unstall.watch.limits import Limit, Limits
from unstall.watch.monitor.action import Action, Situation, action_for
from unstall.watch.monitor.judgement import judge
from unstall.watch.monitor.notice import notice_text
from unstall.watch.record import Error, Leaving, Phase
from unstall.watch.settings import WatchSettings

HERE = Source("test")
BARRIER = (Frame("barrier", "torch/distributed/distributed_c10d.py", 1), *WORKS)


def event(sign, text=""):
    return Event(sign, Source("test", 0, text), text)


@pytest.mark.parametrize(
    ("condition", "frames", "events", "state"),
    [
        (Condition.GONE, WORKS, [event(Sign.ERROR)], State.FAILED),
        (Condition.WAITING, WORKS, [event(Sign.PEER_LOST, "ncclSystemError: System call failed")], State.NCCL_FAILED),
        (
            Condition.WAITING,
            WORKS,
            [event(Sign.PEER_LOST, "ncclSystemError: remote process exited")],
            State.IN_COLLECTIVE,
        ),
        (Condition.GONE, (), [], State.DEAD),
        (Condition.STOPPED, (), [], State.STOPPED),
        (Condition.BUSY, WORKS, [], State.WORKING),
        (Condition.HOLDS_GIL, WORKS, [], State.WORKING),
        (Condition.WAITING, WAITS, [], State.ON_GPU),
        (Condition.UNCLEAR, WORKS, [], State.ON_GPU),
        (Condition.WAITING, BARRIER, [], State.IN_COLLECTIVE),
        (None, (), [], State.UNSEEN),
    ],
)
def test_each_rank_has_one_state(condition, frames, events, state):
    stacks = [Stack(frames, HERE)] if frames else []
    assert state_of(Process(0, stacks=stacks, events=events, condition=condition)).state is state


def job_of(conditions, **waits):
    """A letter for each rank's condition. `ab=[0]` means that rank 0 waits in the group of the ranks a and b."""
    by_letter = {"w": Condition.WAITING, "b": Condition.BUSY, "g": Condition.GONE, "s": Condition.STOPPED}
    processes = [
        Process(rank, phase=evidence_model.Phase.STEP, condition=by_letter[letter])
        for rank, letter in enumerate(conditions)
    ]
    evidence = Evidence(processes, len(processes))
    for name, waiters in waits.items():
        evidence.groups[name] = [ord(letter) - ord("a") for letter in name]
        for rank in evidence.groups[name]:
            processes[rank].positions.append(Position(name, 8 if rank in waiters else 7, HERE))
        for rank in waiters:
            processes[rank].collectives.append(Collective(name, 8, "ALLREDUCE", HERE))
    return Job.of(evidence)


@pytest.mark.parametrize(
    ("job", "awaited", "roots", "circle", "kind", "cannot_go_on"),
    [
        (job_of("wwb", abc=[0, 1]), [2], [2], [], "missing_rank", False),
        (job_of("wwb", ab=[0], bc=[1]), [1, 2], [2], [], "missing_rank", False),
        (job_of("wbg", abc=[0]), [1, 2], [2], [], "missing_rank", True),
        (job_of("wws"), [], [2], [], "missing_rank", False),
        (job_of("www", ab=[0], bc=[1], ac=[2]), [0, 1, 2], [], [0, 1, 2], "network_or_nccl", False),
        (job_of("www"), [], [], [], "device_stall_cause_unknown", False),
        (job_of("bbb"), [], [], [], "host_stall", False),
    ],
    ids=["one is late", "through two groups", "the dead come first", "stopped", "circle", "all wait", "all work"],
)
def test_the_graphs_roots_give_the_verdict(job, awaited, roots, circle, kind, cannot_go_on):
    assert (sorted(job.graph.awaited), sorted(job.graph.circle())) == (awaited, circle)
    verdict = verdict_of(job)
    assert [rank.process.rank for rank in job.roots()] == [process.rank for process in verdict.suspects] == roots
    assert (verdict.kind.value, verdict.cannot_go_on) == (kind, cannot_go_on)


@pytest.mark.parametrize(
    ("hosts", "world", "kind", "words"),
    [
        ("abb", 3, "network_or_nccl", "between their 2 nodes"),
        ("aaa", 3, "insufficient_evidence", "not its cause"),
        ("abb", 5, "insufficient_evidence", "No answer came from ranks 3-4,"),
    ],
    ids=["cut link", "one node", "lost node"],
)
def test_a_gloo_job_in_which_all_wait_blames_nobody(hosts, world, kind, words):
    evidence = job_of("www").evidence
    evidence.world_size, evidence.settings["backend"] = world, "gloo"
    for process, host in zip(evidence.processes, hosts, strict=True):
        process.host = host
    verdict = verdict_of(Job.of(evidence))
    assert (verdict.kind.value, verdict.suspects) == (kind, []) and words in verdict.summary


@pytest.mark.parametrize(("world", "suspects"), [(2, [0]), (3, [])])
def test_a_stop_signal_is_no_fault_while_a_node_is_silent(world, suspects):
    evidence = job_of("ww").evidence
    evidence.world_size = world
    evidence.processes[0].events.append(event(Sign.STOP_SIGNAL))
    assert [process.rank for process in verdict_of(Job.of(evidence)).suspects] == suspects


@pytest.mark.parametrize(("others", "suspects"), [(WORKS, [1, 2]), ((), [0])], ids=["are still working", "have exited"])
def test_a_lone_call_after_training_is_blamed_only_once_the_others_have_exited(others, suspects):
    ranks = [snapshot(rank, 3, others if rank else BARRIER, Phase.TEARDOWN) for rank in range(3)]
    for each in ranks:
        each.histories["0"] = history(range(3), 5000 + (each.rank == 0))
        each.dead_for = None if each.stack else 1.0
    assert judge(ranks, Limits(), may_end=False).report.suspect_ranks == suspects


def quiet_for(seconds):
    return {"quiet": seconds, "stuck_for": seconds, "longest_wait": seconds}


@pytest.mark.parametrize(
    ("facts", "by_default", "with_exit"),
    [
        (quiet_for(9), Action.WAIT, Action.WAIT),
        (quiet_for(10), Action.NOTICE, Action.NOTICE),
        (quiet_for(60), Action.REPORT, Action.REPORT),
        (quiet_for(300), Action.REPORT, Action.END),
        (quiet_for(300) | {"misses_a_node": True}, Action.REPORT, Action.REPORT),
        (quiet_for(59) | {"has_broken_link": True}, Action.NOTICE, Action.NOTICE),
        (quiet_for(60) | {"has_broken_link": True}, Action.REPORT, Action.END),
        (quiet_for(60) | {"has_broken_link": True, "misses_a_node": True}, Action.REPORT, Action.REPORT),
        ({"longest_wait": 1e6}, Action.NOTICE, Action.NOTICE),
        ({"is_deadlocked": True}, Action.REPORT, Action.END),
        ({"has_failed": True}, Action.REPORT, Action.REPORT),
        ({"has_failed": True, "has_lost_a_rank": True}, Action.REPORT, Action.END),
        ({"has_failed": True, "has_lost_a_rank": True, "waits_for_an_error": True}, Action.END, Action.END),
    ],
)
def test_the_action_goes_as_far_as_the_proof(facts, by_default, with_exit):
    situation = Situation(Limit(10, 60, 300), **facts)
    assert (action_for(situation, may_end=False), action_for(situation, may_end=True)) == (by_default, with_exit)


def with_an_error_on_rank_one(peer, raiser, peer_waits_for_it=False, leaving=Leaving.NO, error=Error.RAISED, **facts):
    ranks = [snapshot(0, 2, peer), snapshot(1, 2, raiser, Phase.TEARDOWN)]
    for each in ranks:
        each.histories["0"] = history(range(2), 5000 + (peer_waits_for_it and each.rank == 0))
    ranks[1].error = {"types": ["KeyError", "Exception"], "message": "", "is_symptom": False, "phase": Phase.STEP}
    ranks[1].fields[record.ERROR], ranks[1].fields[record.LEAVING] = error, leaving
    for name, value in facts.items():
        setattr(ranks[1], name, value)
    return ranks


@pytest.mark.parametrize(
    ("ranks", "is_a_failure"),
    [
        (with_an_error_on_rank_one(WORKS, BARRIER, is_unwinding=True, calls_peers=True), False),
        (with_an_error_on_rank_one(WAITS, WORKS, True, is_unwinding=True), False),
        (with_an_error_on_rank_one(WORKS, (), dead_for=1.0, status=0), False),
        (with_an_error_on_rank_one(WORKS, (), dead_for=1.0, status=1), True),
        (with_an_error_on_rank_one(WORKS, WORKS, error=Error.FAILED), True),
        (with_an_error_on_rank_one(WAITS, BARRIER, True, is_unwinding=True, calls_peers=True), True),
        (with_an_error_on_rank_one(WAITS, WORKS, True, leaving=Leaving.EXITING), True),
    ],
    ids=[
        "it waits for a peer that may yet raise too",
        "it is still handling the error, and may rejoin",
        "it exited with 0",
        "it exited with 1",
        "nothing caught it",
        "it is blocked, and so is the peer that waits for it",
        "it is exiting while a peer waits for it",
    ],
)
def test_an_exception_is_a_failure_only_on_proof(ranks, is_a_failure):
    found = judge(ranks, Limits(), may_end=True)
    assert (found.action >= Action.REPORT) == is_a_failure
    assert (found.report.verdict.kind.value == "rank_crashed_first") == is_a_failure


@pytest.mark.parametrize(
    ("chosen", "limit"),
    [
        ({"report_after": 100}, (100, 100, 300)),
        ({"report_after": "10m"}, (600, 600, 600)),
        ({"exit_after": "1h"}, (10, 60, 3600)),
        ({"exit_after": 30}, (10, 30, 30)),
        ({"stall_after": 90, "exit_after": 200}, (90, 90, 200)),
        ({"stall_after": 90, "report_after": 200}, (200, 200, 90)),
        ({"stall_after": 90, "report_after": 200, "on_stall": "exit"}, (90, 90, 90)),
    ],
)
def test_the_steps_two_limits_are_set_apart(chosen, limit):
    limits = Limits()
    limits.settings = WatchSettings.choose(**chosen)
    assert limits.of(Phase.STEP) == limit


@pytest.mark.parametrize(
    ("form", "phase", "setting"),
    [
        ("flag", Phase.STEP, "--report-after 10m"),
        ("variable", Phase.STEP, "UNSTALL_REPORT_AFTER=10m"),
        ("argument", Phase.STEP, 'unstall.apply(report_after="10m")'),
        ("key", Phase.VALIDATION, "++unstall.limits.validation=4h"),
    ],
)
def test_advice_names_the_setting_in_the_form_that_this_user_can_use(form, phase, setting):
    limits = Limits()
    limits.settings = WatchSettings(form=form)
    report = judge([snapshot(0, 2, WAITS, phase), snapshot(1, 2, WORKS, phase)], limits, may_end=False).report
    assert setting in " ".join(report.advice)


@pytest.mark.parametrize("on_stall", ["report", "exit"])
@pytest.mark.parametrize(
    ("chosen", "phase"),
    [
        ({}, Phase.STEP),
        ({"stall_after": 5}, Phase.STEP),
        ({"stall_after": "1h"}, Phase.STEP),
        ({"exit_after": "5h"}, Phase.STEP),
        ({"limits": {"checkpoint": "6h"}}, Phase.CHECKPOINT),
    ],
)
def test_following_the_advice_puts_off_the_verdict_and_never_hastens_the_exit(monkeypatch, chosen, phase, on_stall):
    limits = Limits()
    limits.settings = WatchSettings.choose(on_stall=on_stall, **chosen)
    before = limits.of(phase)
    report = judge([snapshot(0, 2, WAITS, phase), snapshot(1, 2, WORKS, phase)], limits, may_end=False).report
    for name, value in re.findall(r"(UNSTALL_\w+)=([\w=]+)", " ".join(report.advice)):
        monkeypatch.setenv(name, value)
    limits.settings = WatchSettings.choose(on_stall=on_stall, **chosen)
    assert limits.of(phase).report > before.report and limits.of(phase).exit >= before.exit


def test_the_line_names_the_rank_that_is_waited_for_although_it_is_busy_on_its_gpu():
    ranks = [snapshot(rank, 3, WAITS if rank else WORKS) for rank in range(3)]
    for each in ranks:
        each.histories["0"], each.device["busy"] = history(range(3), 5000 + (each.rank > 0)), True
    found = judge(ranks, Limits(), may_end=False)
    assert not found.report.suspect_ranks
    assert notice_text(found, 0).startswith("waiting for rank 0 in training_step")


@pytest.mark.parametrize(
    ("error", "suspects"),
    [("ncclInvalidUsage: invalid usage", [1]), ("ncclRemoteError: remote process exited or a network error", [])],
)
def test_an_nccl_error_on_one_rank_is_quoted_and_blames_that_rank_unless_it_points_elsewhere(error, suspects):
    ranks = with_an_error_on_rank_one(WAITS, WORKS, True, error=Error.FAILED)
    ranks[1].error |= {"types": ["DistBackendError", "Exception"], "message": error, "is_symptom": True}
    report = judge(ranks, Limits(), may_end=False).report
    assert (report.verdict.kind.value, report.suspect_ranks) == ("network_or_nccl", suspects)
    assert f"on rank 1: DistBackendError: {error}" in report.verdict.summary


@pytest.mark.parametrize(
    "folder", ["/opt/NeMo/nemo/", "/venv/lib/python3.10/site-packages/nemo/", "/home/ann/fork/nemo/"]
)
def test_a_rank_that_may_be_launching_a_kernel_is_not_blamed_wherever_nemo_is_installed(folder):
    launching = Frame("forward", recorded_path(f"{folder}collections/nlp/attention.py", {folder: "nemo"}), 7)
    ranks = [snapshot(0, 3), snapshot(1, 3, (launching, *WORKS)), snapshot(2, 3)]
    ranks[1].answered, ranks[1].device = False, {}
    assert judge(ranks, Limits(), may_end=False).report.suspect_ranks == []


def test_nor_is_one_in_a_megatron_core_that_is_installed_as_editable(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron", SimpleNamespace(__path__=[]))
    monkeypatch.setitem(sys.modules, "megatron.core", SimpleNamespace(__path__=["/opt/Megatron-LM/megatron/core"]))
    file = recorded_path("/opt/Megatron-LM/megatron/core/tensor_parallel/layers.py", package_folders())
    assert file == "megatron/core/tensor_parallel/layers.py"
    ranks = [snapshot(0, 3), snapshot(1, 3, (Frame("forward", file, 7), *WORKS)), snapshot(2, 3)]
    ranks[1].answered, ranks[1].device = False, {}
    assert judge(ranks, Limits(), may_end=False).report.suspect_ranks == []
