"""Evidence that comes as records: from a monitor, from a saved report, and from the flight recorder."""

import gzip
import json
import pickle
import random
from pathlib import Path

import pytest
from hang_logs import CASES, LOADER, SAMPLES, SELF_LOG, case, outcome, py_spy, report_on

from unstall.diagnose import Evidence, Report, gather
from unstall.diagnose.evidence import Collective, Frame, Phase, Position, Process, Source

SOURCE = Source("record")


def rank(number, waits_in=None, phase=Phase.STEP, groups=(), **fields):
    """A rank that has finished collective 6 in each of its groups, and may have issued 7 in one."""
    collective = {"operation": "ALLREDUCE", "source": SOURCE, "size": "8", **fields}
    return Process(
        number,
        phase=phase,
        collectives=[Collective(waits_in, 7, **collective)] if waits_in else [],
        positions=[Position(group, 6 + (group == waits_in), SOURCE) for group in {*groups, waits_in} - {None}],
    )


def judge(*processes):
    return outcome(Report.of(Evidence(list(processes), len(processes))))


def grid(culprit, size, width, phase=Phase.STEP):
    """One rank stops. Its tensor-parallel peers wait for it, and their data-parallel peers wait for them."""
    processes = []
    for number in range(size):
        tensor, data = f"tp{number // width}", f"dp{number % width}"
        waits_in = None if number == culprit else tensor if number // width == culprit // width else data
        processes.append(rank(number, waits_in, phase if number == culprit else Phase.STEP, (tensor, data)))
    return processes


@pytest.mark.parametrize(
    ("phase", "kind"),
    [(Phase.STEP, "missing_rank"), (Phase.DATA, "dataloader_stall"), (Phase.CHECKPOINT, "checkpoint_stall")],
)
def test_waits_are_followed_across_groups_to_their_root(phase, kind):
    culprit = random.Random(kind).randrange(4096)
    assert judge(*grid(culprit, 4096, 8, phase)) == (kind, [culprit])


def test_a_stuck_collective_at_the_root_blames_nobody():
    processes = grid(5, 16, 4)
    processes[5] = rank(5, "tp1", groups=("tp1", "dp1"))
    assert judge(*processes) == ("device_stall_cause_unknown", [])


def test_groups_used_in_opposite_orders():
    report = Report.of(Evidence([rank(0, "a", groups="ab"), rank(1, "b", groups="ab")], 2))
    assert outcome(report) == ("network_or_nccl", [])
    assert "in one order" in report.advice[0]


def test_a_wrong_size_is_found_although_the_other_ranks_finished():
    others = [rank(number, "0", finished=True) for number in (0, 2)]
    assert judge(*others, rank(1, "0", size="12")) == ("size_mismatch", [1])


def test_a_call_site_in_logging_is_the_cause_of_a_mismatch():
    site = (Frame("log_dir", "pytorch_lightning/trainer/trainer.py", 1189), Frame("training_step", "model.py", 40))
    report = Report.of(Evidence([rank(0, "0", operation="BROADCAST", call_site=site), rank(1, "0"), rank(2, "0")]))
    assert outcome(report) == ("rank_divergent_logging", [0])
    assert "model.py:40" in report.verdict.summary


@pytest.mark.parametrize("name", CASES)
def test_a_saved_report_gives_the_same_report(name):
    saved = report_on(case(name)[0]).to_json()
    assert json.loads(report_on(saved).to_json()) == json.loads(saved)


def test_stack_files_beside_a_report_add_to_it():
    Path("report.json").write_text(Report.of(Evidence(grid(1, 2, 2), 2)).to_json())
    assert outcome(Report.of(gather(["."]))) == ("missing_rank", [1])
    Path("rank0.txt").write_text(py_spy(SELF_LOG, titled=False))
    Path("rank1.txt").write_text(py_spy(LOADER, titled=False))
    assert outcome(Report.of(gather(["."]))) == ("dataloader_stall", [1])


def dumps(job):
    return sorted((SAMPLES / "torch-2.14" / job / "dumps").iterdir())


def test_a_rank_whose_dump_was_not_given_is_not_blamed():
    assert outcome(Report.of(gather(dumps("chain-gloo")))) == ("missing_rank", [1])
    assert Report.of(gather(path for path in dumps("chain-gloo") if "_1" not in path.name)).suspect_ranks == []


def test_flight_recorder_dumps_as_json():
    for path in dumps("chain-gloo"):
        Path(f"{path.stem}.json").write_text(json.dumps(pickle.loads(gzip.decompress(path.read_bytes()))))
    assert outcome(Report.of(gather(["."]))) == ("missing_rank", [1])
