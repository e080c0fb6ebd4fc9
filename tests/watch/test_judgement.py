"""Verdicts and limits on snapshots that are made up, for what a small job cannot show."""

import json

import pytest

from faulting import simulated
from faulting.simulated import WAITS, WORKS, history, snapshot
from unstall.diagnose.evidence import Frame
from unstall.watch import record
from unstall.watch.limits import Limits
from unstall.watch.monitor import histories
from unstall.watch.monitor.action import Action
from unstall.watch.monitor.judgement import judge
from unstall.watch.monitor.snapshot import History, call, pack, unpack
from unstall.watch.record import Phase
from unstall.watch.settings import WatchSettings


def judged(snapshots):
    return judge(snapshots, Limits(), may_end=True)


def verdict(snapshots):
    report = judged(snapshots).report
    return report.verdict.kind.value, report.suspect_ranks


def in_one_group(snapshots, behind=()):
    for each in snapshots:
        each.histories["0"] = history(range(each.world), 5000 - (each.rank in behind))
    return snapshots


def with_last_call(each, name, members, operation, size):
    known = history(members, 5000)
    each.histories[name] = History(members, 5001, known.first, (*known.calls, call(operation, size, WORKS[:1])))


def test_waits_are_followed_across_groups_and_nodes_to_their_root():
    snapshots = []
    for node in simulated.nodes(tensor=4, data=8, pipeline=4, stuck=77):
        histories.trim(node)
        snapshots += unpack(json.loads(json.dumps(pack(node))))
    report = judged(snapshots).report
    assert (report.verdict.kind.value, report.suspect_ranks) == ("missing_rank", [77])
    assert len(report.waiting) == 127
    assert "rank 77 on node9\nWhere:    training_step (my_model.py:12), at step 100" in report.to_text(brief=True)


def test_when_all_wait_nobody_is_blamed_not_even_a_host_that_stopped_sooner():
    found = judged(in_one_group([snapshot(rank, 4) for rank in range(4)], behind=[2]))
    assert (found.report.verdict.kind.value, found.report.suspect_ranks) == ("device_stall_cause_unknown", [])
    assert "NCCL 2.18.1" in " ".join(found.report.advice)


def test_a_users_line_with_a_busy_gpu_is_a_wait():
    snapshots = in_one_group([snapshot(rank, 3, WORKS if rank == 1 else WAITS) for rank in range(3)], behind=[1])
    assert verdict(snapshots) == ("missing_rank", [1])
    snapshots[1].device["busy"] = True
    assert verdict(snapshots) == ("device_stall_cause_unknown", [])


def test_a_library_that_holds_the_gil_may_be_launching_a_kernel():
    launching = (Frame("forward", "apex/normalization/fused_layer_norm.py", 43), *WORKS)
    snapshots = in_one_group([snapshot(rank, 3, launching if rank == 1 else WAITS) for rank in range(3)], behind=[1])
    snapshots[1].answered, snapshots[1].device = False, {}
    assert verdict(snapshots)[1] == []


def test_a_node_that_does_not_answer_is_named_and_not_blamed():
    found = judged(in_one_group([snapshot(rank, 16) for rank in range(8)]))
    assert found.action is Action.NOTICE and found.report.suspect_ranks == []
    assert "No word from ranks 8-15" in found.report.to_text()


def test_a_tie_is_broken_only_by_a_like_group():
    snapshots = [snapshot(rank, 4) for rank in range(4)]
    for each in snapshots:
        pair = range(each.rank // 2 * 2, each.rank // 2 * 2 + 2)
        with_last_call(each, f"pair{pair.start}", pair, "ALLREDUCE", "5 float32" if each.rank == 0 else "3 float32")
    assert verdict(snapshots) == ("size_mismatch", [0])
    for each in snapshots:
        each.world = 2
    assert verdict(snapshots[:2]) == ("size_mismatch", [])


def test_a_proven_mismatch_waits_for_no_limit():
    snapshots = [snapshot(rank, 3, phase=Phase.STARTUP) for rank in range(3)]
    for each in snapshots:
        with_last_call(each, "0", range(3), "BARRIER" if each.rank == 2 else "ALLREDUCE", "")
    found = judged(snapshots)
    assert (
        found.situation.quiet < found.situation.limit.report
        and found.action is Action.END
        and found.report.suspect_ranks == [2]
    )


@pytest.mark.parametrize(("lead", "suspects"), [(0.4, [1]), (0.001, [])])
def test_of_several_killed_ranks_only_a_clear_first_is_blamed(lead, suspects):
    snapshots = in_one_group([snapshot(rank, 4) for rank in range(4)])
    for rank, dead_for in ((1, 1 + lead), (2, 1)):
        snapshots[rank].dead_for, snapshots[rank].stack = dead_for, ()
    assert judged(snapshots).action is Action.END and verdict(snapshots)[1] == suspects


def test_a_job_that_was_killed_whole_gets_no_verdict():
    snapshots = [snapshot(rank, 2, stack=()) for rank in range(2)]
    for each in snapshots:
        each.dead_for = 0.5
    assert judged(snapshots).action is Action.WAIT


def test_a_dead_peer_does_not_end_a_rank_that_is_saving():
    snapshots = [snapshot(0, 2, WORKS, Phase.CHECKPOINT), snapshot(1, 2, stack=())]
    snapshots[1].dead_for = 1.0
    assert judged(snapshots).action is Action.REPORT
    snapshots[0] = snapshot(0, 2)
    assert judged(snapshots).action is Action.END


def test_the_limit_is_that_of_whoever_is_waited_for():
    ahead, behind = snapshot(0, 2, phase=Phase.VALIDATION), snapshot(1, 2, WORKS)
    ahead.fields[record.BATCHES_DONE] = 101
    assert judged([ahead, behind]).situation.limit == Limits().of(Phase.STEP)
    assert judged([snapshot(0, 2, WORKS, Phase.VALIDATION), snapshot(1, 2)]).situation.limit == Limits().of(
        Phase.VALIDATION
    )


def test_a_rank_in_a_debugger_has_no_limit():
    debugged = snapshot(0, 1, (Frame("cmdloop", "/usr/lib/python3.11/pdb.py", 3), *WORKS))
    debugged.quiet = 1e6
    assert judged([debugged]).action is Action.WAIT


def test_a_suspects_own_time_brings_the_report_forward_but_not_the_exit():
    snapshots = in_one_group([snapshot(0, 2), snapshot(1, 2, WORKS)], behind=[1])
    limits = Limits()
    limits.settings = WatchSettings.choose(stall_after=5)
    snapshots[0].quiet, snapshots[1].quiet = 2, 6
    found = judge(snapshots, limits, may_end=True)
    assert found.action is Action.REPORT


def test_the_steps_limit_follows_the_slowest_recent_step():
    limits = Limits()
    assert limits.of(Phase.STEP) == (10, 60, 300)
    limits.observe(Phase.STEP, 200, batches_done=1)  # compiling
    assert limits.of(Phase.STEP).report == 600
    for batch in range(2, 5000):
        limits.observe(Phase.STEP, 40 if batch == 1000 else 20, batch)
        if batch in (20, 2500, 4999):
            assert limits.of(Phase.STEP).report == {20: 60, 2500: 120, 4999: 60}[batch]
    limits.settings = WatchSettings.choose(stall_after=5)
    assert limits.of(Phase.STEP) == (5, 5, 5) and limits.of(Phase.CHECKPOINT) == Limits().of(Phase.CHECKPOINT)


def test_a_node_that_misses_a_look_does_not_get_the_job_ended():
    def look(state, *snapshots):
        for each in snapshots:
            each.quiet = 301
        return judge(list(snapshots), Limits(), True, state)

    heard = look(None, snapshot(0, 2, WORKS, Phase.CHECKPOINT), snapshot(1, 2))
    state, never_heard, endings = heard.state, None, []
    for _ in range(3):
        saving, unknown = look(state, snapshot(1, 2)), look(never_heard, snapshot(1, 2))
        state, never_heard = saving.state, unknown.state
        endings.append((saving.action >= Action.REPORT, unknown.action is Action.END))
    assert endings == [(False, False), (False, False), (False, True)]


@pytest.mark.parametrize(("in_python", "suspects"), [(True, [1]), (False, [])])
def test_an_abort_from_a_librarys_thread_is_not_the_ranks_fault(in_python, suspects):
    snapshots = in_one_group([snapshot(rank, 3, WORKS if rank == 1 else WAITS) for rank in range(3)])
    snapshots[1].dead_for, snapshots[1].crash, snapshots[1].crashed_in_python = 1.0, "Aborted", in_python
    assert verdict(snapshots)[1] == suspects


def test_a_rank_whose_gpu_cannot_be_asked_may_be_reading_a_tensor():
    reading = (Frame("compute", "torchmetrics/metric.py", 43), *WORKS)
    snapshots = in_one_group([snapshot(rank, 3, reading if rank == 1 else WAITS) for rank in range(3)], behind=[1])
    snapshots[1].device = {}
    assert verdict(snapshots)[1] == []


def test_a_launcher_that_kills_its_ranks_in_order_gets_none_blamed():
    snapshots = [snapshot(rank, 4) for rank in range(4)]
    for rank, dead_for in ((0, 1.2), (1, 0.4)):
        snapshots[rank].dead_for, snapshots[rank].stack = dead_for, ()
    assert verdict(snapshots)[1] == []


@pytest.mark.parametrize(("callers", "suspects"), [({1, 2, 3}, [0]), ({2}, [2]), ({2, 1}, [])])
def test_in_a_circle_of_waits_the_rank_with_the_odd_call_is_blamed(callers, suspects):
    """Rank 2 waits for 0 in their data group, and 0 for 2 in the world's."""
    snapshots = in_one_group([snapshot(rank, 4) for rank in range(4)], behind=[2])
    for each in snapshots:
        name, pair = f"data{each.rank % 2}", range(each.rank % 2, 4, 2)
        each.histories[name] = history(pair, 5000)
        if each.rank in callers:
            with_last_call(each, name, pair, "ALLREDUCE", "3 float32")
    assert verdict(snapshots)[1] == suspects


@pytest.mark.parametrize(("went_past", "suspects"), [(True, [2]), (False, [])])
def test_an_odd_call_is_blamed_once_its_peer_has_run_on_to_a_later_one(went_past, suspects):
    """Every host has issued the world's last collective, which rank 2 did after its odd call, or before."""
    snapshots = in_one_group([snapshot(rank, 4) for rank in range(4)])
    for each in snapshots:
        each.histories[f"data{each.rank % 2}"] = history(range(each.rank % 2, 4, 2), 5000)
    odd = snapshots[2]
    with_last_call(odd, "data0", range(0, 4, 2), "ALLREDUCE", "3 float32")
    for name, last_turn in (("0", 5000), ("data0", 4999 if went_past else 5001)):
        earlier = range(len(odd.histories[name].calls) - 1)
        odd.histories[name] = odd.histories[name]._replace(turns=(*earlier, last_turn))
    assert verdict(unpack(json.loads(json.dumps(pack(snapshots)))))[1] == suspects


def having_called(*orders):
    """A string for each rank, a letter for each call: p is in its pair, o in a second world group, the rest in one."""
    snapshots = [snapshot(rank, len(orders)) for rank in range(len(orders))]
    for each, order in zip(snapshots, orders, strict=True):
        for turn, letter in enumerate(order.replace(" ", "")):
            members = range(each.rank // 2 * 2, each.rank // 2 * 2 + 2) if letter == "p" else range(each.world)
            name = f"{letter == 'o'}{members}"
            known = each.histories.get(name, History(members, 0, 1, ()))
            calls, turns = (*known.calls, call("ALLREDUCE", f"{ord(letter)} int8", WORKS[:1])), (*known.turns, turn)
            each.histories[name] = History(members, known.issued + 1, 1, calls, turns)
    return snapshots


@pytest.mark.parametrize(
    ("orders", "suspects"),
    [
        pytest.param(("wpg wpg w", "wpg wpg p", "wg wg w"), [1], id="skips the world's call"),
        pytest.param(("pwg pwg w", "pwg pwg p", "wg wg w"), [0], id="skips the pair's, and the same waits result"),
        pytest.param(("pg pg w", "pg pg p", "g g w"), [], id="with no habit to tell which comes first"),
        pytest.param(("pg pg w", "pg pg p", "pg pg w", "pg pg w"), [1], id="another pair shows the world's first"),
        pytest.param(("pg pg w", "pg pg p", "pg pg pw", "pg pg pw"), [], id="another pair shows its own first"),
        pytest.param(("pg pg pg", "pg pg pp", "g g g"), [1], id="repeats a call"),
        pytest.param(("og og og", "og og g", "og og og"), [1], id="has run on past it"),
        pytest.param(("og og og", "og og", "og og og"), [], id="is only held up before it"),
    ],
)
def test_a_regular_call_is_put_on_the_rank_that_broke_the_habit(orders, suspects):
    assert verdict(having_called(*orders))[1] == suspects


@pytest.mark.parametrize(("makers", "suspects"), [({0}, [0]), ({0, 1}, [])])
def test_a_rank_alone_in_new_group_is_named_once_the_limit_has_passed(makers, suspects):
    making = (Frame("new_group", "torch/distributed/distributed_c10d.py", 1), *WORKS)
    snapshots = in_one_group([snapshot(rank, 4, making if rank in makers else WAITS) for rank in range(4)], makers)
    found = judged(snapshots)
    assert found.report.suspect_ranks == suspects
    assert "Every rank must call new_group" in " ".join(found.report.advice)
    assert not found.cannot_go_on and found.action is not Action.END


@pytest.mark.parametrize(("fault", "kind"), [("exit", "missing_rank"), ("size", "size_mismatch")])
def test_a_proven_fault_is_not_put_on_a_rank_that_happens_to_be_loading(fault, kind):
    loading = (Frame("fetch", "torch/utils/data/_utils/fetch.py", 32), *WORKS)
    snapshots = [snapshot(rank, 4, WAITS if rank else loading) for rank in range(4)]
    if fault == "exit":
        in_one_group(snapshots, behind=[0, 2])
        snapshots[2].dead_for = 0.5
        snapshots[2].error = {"types": ["SystemExit"], "message": "the loss is NaN"}
    else:
        for each in snapshots[1:]:
            with_last_call(each, "three", range(1, 4), "ALLREDUCE", "5 float32" if each.rank == 2 else "3 float32")
    assert verdict(snapshots) == (kind, [2])


@pytest.mark.parametrize("needs_its_peer", [False, True])
def test_after_training_a_peers_error_ends_only_a_rank_that_needs_that_peer(needs_its_peer):
    snapshots = [snapshot(rank, 2, phase=Phase.OUTSIDE) for rank in range(2)]
    in_one_group(snapshots, behind=[1] * needs_its_peer)
    snapshots[1].dead_for, snapshots[1].fields[record.ERROR] = 0.5, record.Error.FAILED
    snapshots[1].error = {
        "types": ["KeyError", "Exception"],
        "message": "run",
        "is_symptom": False,
        "phase": Phase.OUTSIDE,
    }
    assert (judged(snapshots).action is Action.END) == needs_its_peer


def test_there_is_no_limit_for_a_ranks_own_code_while_the_others_wait_to_save():
    barrier = (Frame("barrier", "torch/distributed/distributed_c10d.py", 3703), *WORKS)
    snapshots = [snapshot(0, 2, WORKS, Phase.OUTSIDE), snapshot(1, 2, barrier, Phase.CHECKPOINT)]
    for each in in_one_group(snapshots, behind=[0]):
        each.quiet, each.fields[record.RUNS_DONE] = 10**6, 1
    assert judged(snapshots).action is Action.WAIT
