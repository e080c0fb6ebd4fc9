"""What NCCL's warnings, ports and GPUs add to a verdict: six made-up ranks on three nodes."""

import json

import pytest

from faulting.simulated import history, snapshot
from unstall.diagnose import Report
from unstall.diagnose.evidence_json import evidence_from_report
from unstall.watch.limits import Limits
from unstall.watch.monitor.action import Action
from unstall.watch.monitor.judgement import StallCheckState, judge
from unstall.watch.monitor.snapshot import pack, unpack

STUCK_AT = 5000


def job(*changes, members=(1, 3), stuck_in_a_kernel=None, state=None):
    """`members` are in their collective, and the others wait for them in the world's. All have been for 70 s."""
    ranks = [snapshot(rank, 6) for rank in range(6)]
    for each in ranks:
        node, is_member = each.rank // 2, each.rank in members
        each.host, each.quiet, each.gpu_bus_id = f"node{node}", 70, f"0000:0{each.rank % 2}:00.0"
        each.histories = {"0": history(range(6), STUCK_AT)}
        if is_member:
            each.histories["ring"] = history(list(members), STUCK_AT)
        mark = {"group": "ring" if is_member else "0", "sequence": STUCK_AT, "blocks": True, "launch": 0}
        has_entered = each.rank != stuck_in_a_kernel
        each.device["marks"] = {
            "gpu": f"GPU {each.rank % 2}",
            "sees_all": True,
            "entered": [mark] if has_entered else [],
            "first_not_reached": ({"0": STUCK_AT} if is_member else {}) | ({} if has_entered else {"ring": STUCK_AT}),
            "last_reached": None,
            "next": None,
        }
        if each.rank % 2 == 0:
            ports = {"active": 2, "changed": [], "gids": {f"10.1.0.{node}": "mlx5_1:1"}}
            each.machine = {"addresses": [f"10.0.0.{node}", "172.17.0.1"], "InfiniBand": ports}
    for change in changes:
        change(ranks)
    found = judge(unpack(json.loads(json.dumps(pack(ranks)))), Limits(), may_end=True, state=state)
    stored = json.loads(found.report.to_json())
    assert json.loads(Report.of(evidence_from_report(stored)).to_json()) == stored
    return found


def warning(rank, text, batches=101, issued=STUCK_AT):
    return lambda ranks: setattr(
        ranks[rank], "nccl_warning", {"text": text, "batches": batches, "calls": {"ring": issued}}
    )


def error(rank=1, peer="10.0.0.1", status=12, rest="", **when):
    return warning(rank, f"NET/IB: Got completion from peer {peer}<4242> with status={status} opcode=0 {rest}", **when)


def port(node, is_down=True, name="mlx5_1:1"):
    state = "DOWN (Polling)" if is_down else "ACTIVE"
    changed = {"name": name, "state": state, "is_down": is_down, "rises": {"link_downed": 1}, "saturated": []}
    return lambda ranks: ranks[2 * node].machine["InfiniBand"]["changed"].append(changed)


def gpu(rank, **faults):
    return lambda ranks: ranks[rank // 2 * 2].machine.update(NVML={ranks[rank].gpu_bus_id: faults})


def unasked(rank):
    return lambda ranks: ranks[rank].device.clear()


def text_of(found):
    return " ".join(found.report.to_text().split())


ROCE = "localGid ::ffff:10.1.0.0 remoteGids::ffff:10.1.0.1"


@pytest.mark.parametrize(
    ("changes", "action", "suspects"),
    [
        pytest.param([], Action.REPORT, [], id="nothing"),
        pytest.param([error()], Action.END, [], id="a new error"),
        pytest.param([error(issued=STUCK_AT + 5)], Action.END, [], id="seen once the host had run ahead"),
        pytest.param([error(issued=STUCK_AT - 1)], Action.END, [], id="seen just before the stuck call"),
        pytest.param([error(peer="192.0.2.1")], Action.END, [], id="an unknown peer"),
        pytest.param([error(batches=99)], Action.REPORT, [], id="a later batch finished"),
        pytest.param([error(issued=STUCK_AT - 2, batches=100)], Action.REPORT, [], id="a later collective finished"),
        pytest.param([error(peer="10.0.0.2")], Action.REPORT, [], id="a peer outside the group"),
        pytest.param([error(rank=0)], Action.REPORT, [], id="on a rank outside the group"),
        pytest.param([warning(1, "NET/IB : Got async event : port active")], Action.REPORT, [], id="harmless"),
        pytest.param([port(1), gpu(3, xids=[74])], Action.REPORT, [], id="ports and Xids are only evidence"),
        pytest.param([error(status=4), error(3, "10.0.0.0")], Action.END, [1], id="a local error"),
        pytest.param([error(rest="hca mlx5_1"), port(0)], Action.END, [1], id="its own port is down"),
        pytest.param([error(rest=ROCE), port(1)], Action.END, [3], id="the peer's port is down"),
        pytest.param([error(rest=ROCE), port(0), port(1)], Action.END, [], id="both are down"),
        pytest.param([error(rest=ROCE), port(1, is_down=False)], Action.END, [], id="it flapped at some time"),
        pytest.param([error(rest="hca mlx5_1"), port(0, name="mlx5_10:1"), port(1)], Action.END, [], id="other ports"),
    ],
)
def test_only_a_new_error_is_proof_and_only_a_sign_at_one_end_blames(changes, action, suspects):
    found = job(*changes)
    assert (found.report.verdict.kind.value, found.report.verdict.stalled_ranks) == ("collective_stall", [1, 3])
    assert (found.action, found.report.suspect_ranks) == (action, suspects)


def test_an_error_with_an_unknown_peer_proves_nothing_about_a_group_within_one_node():
    assert job(error(peer="192.0.2.1"), members=(0, 1)).action is Action.REPORT


def test_a_port_that_two_members_may_use_blames_neither():
    found = job(error(rest=ROCE), port(1), members=(1, 2, 3))
    assert found.report.suspect_ranks == [] and "one of ranks 2-3 on node1" in text_of(found)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (error(rest="hca mlx5_1"), "between rank 1 on node0 (mlx5_1) and rank 3 on node1 (10.0.0.1), status 12"),
        (error(peer="fe80::1%ib0", rest=ROCE), "node0 (mlx5_1:1) and rank 3 on node1 (mlx5_1:1, fe80::1%ib0)"),
        (error(peer="node1"), "and rank 3 on node1"),
        (error(peer="172.17.0.1"), "and 172.17.0.1, which matches no one node"),
        (
            warning(3, "Cuda failure 1", batches=3),
            "rank 3: NCCL's last warning is old, and training went on after it: Cuda",
        ),
        (port(1), "node1: port mlx5_1:1 was active, and is now DOWN (Polling); during the job link_downed +1"),
        (port(2), "2 nodes: no InfiniBand port has gone down"),
        (lambda ranks: ranks[2].machine.update(stuck=["NVML"]), "node1: a read of NVML has not returned"),
    ],
)
def test_the_verdict_names_both_ends_and_quotes_the_nodes_concerned(change, words):
    assert words in text_of(job(change))


def test_a_stuck_gpus_own_node_is_quoted_and_no_other():
    found = job(gpu(3, xids=[48], ecc_errors={"uncorrected": 2}), gpu(4, xids=[13]), error(), stuck_in_a_kernel=3)
    assert (found.report.verdict.kind.value, found.report.suspect_ranks, found.action) == (
        "gpu_stall",
        [3],
        Action.REPORT,
    )
    assert (
        "rank 3, 0000:01:00.0, during the job: Xid 48 (a double-bit ECC error), uncorrected ECC errors +2"
        in text_of(found)
    )
    assert "Xid 13" not in text_of(found)


@pytest.mark.parametrize(
    ("faults", "verdict"),
    [({"is_lost": True, "xids": [79]}, ("gpu_stall", [3])), ({"xids": [119]}, ("device_stall_cause_unknown", []))],
)
def test_a_gpu_that_cannot_be_asked_is_blamed_only_if_it_is_gone(faults, verdict):
    found = job(unasked(3), gpu(3, **faults))
    assert (found.report.verdict.kind.value, found.report.suspect_ranks) == verdict
    assert f"Xid {faults['xids'][0]}" in text_of(found) and "only slow" not in text_of(found)


def silence_node_1(ranks):
    del ranks[2:4]


@pytest.mark.parametrize(
    ("changes", "missed_checks", "action"),
    [
        pytest.param([error(status=4), unasked(3)], 0, Action.END, id="its peer's GPU cannot be asked"),
        pytest.param([error(batches=99), unasked(3)], 0, Action.REPORT, id="an old error"),
        pytest.param([error(), silence_node_1], 0, Action.REPORT, id="its peer's node may yet answer"),
        pytest.param([error(), silence_node_1], 10, Action.END, id="its peer's node stays silent"),
        pytest.param([silence_node_1], 10, Action.REPORT, id="silence alone"),
    ],
)
def test_a_new_error_is_proof_and_blames_nobody_if_a_member_cannot_be_asked(changes, missed_checks, action):
    found = job(*changes, state=StallCheckState(missed_checks))
    assert (found.action, found.report.suspect_ranks) == (action, [])


def test_an_error_towards_a_peer_that_was_killed_leaves_the_blame_on_the_peer():
    def kill(ranks):
        ranks[3].dead_for, ranks[3].status, ranks[3].device = 60.0, -9, {}

    found = job(error(status=4), kill)
    assert (found.report.verdict.kind.value, found.report.suspect_ranks) == ("rank_crashed_first", [3])
