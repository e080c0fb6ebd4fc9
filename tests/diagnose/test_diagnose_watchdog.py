"""A report of format 1 that the watchdog wrote, on a gloo job of three ranks in which rank 2's data worker blocks."""

import json
from pathlib import Path

from hang_logs import answer, outcome, report_on, sample, start, traceback

from unstall.diagnose import Evidence, Report, gather
from unstall.diagnose.evidence import Condition, Process

SAVED = sample("watchdog/report.json")
KILLED = "[ERROR] failed (exitcode: -9) local_rank: 0 (pid: 50) of binary: python\n"


def save(folder, text=SAVED, name="report.json"):
    Path("reports", folder).mkdir(parents=True)
    Path("reports", folder, name).write_text(text)
    Path("reports", folder, "stacks.txt").write_text(sample("watchdog/stacks.txt"))


def with_ranks_swapped():
    report = json.loads(SAVED)
    first, _, last = report["evidence"]["processes"]
    first["rank"], last["rank"] = 2, 0
    return json.dumps(report)


def judged(*paths):
    return json.loads(Report.of(gather(paths)).to_json())


def test_the_folder_gives_the_watchdogs_verdict_alone_and_with_the_log_of_its_kill():
    save("20260101-000000-a")
    Path("job.log").write_text(start(3) + traceback("OSError: closed", "[rank1]: ") + KILLED)
    for report in (judged("reports"), judged("job.log", "reports")):
        assert (report["kind"], report["suspect_ranks"]) == ("dataloader_stall", [2])
        for key in ("confidence", "waiting_ranks", "shown_by"):
            assert report[key] == json.loads(SAVED)[key]


def test_of_several_attempts_the_last_that_did_not_recover_is_judged():
    save("20260101-000000-a")
    save("20260102-000000-b", with_ranks_swapped())
    save("20260103-000000-c", name="recovered.json")
    report = judged("reports")
    assert report["suspect_ranks"] == [0]
    assert "20260102" in report["notes"][-1]
    assert "went on by itself" in judged("reports/20260103-000000-c")["notes"][-1]


def test_other_files_add_native_stacks_and_ranks_that_it_never_heard_from():
    save("20260101-000000-a")
    Path("rank0.txt").write_text("#0  0x00007f01 in gloo::allreduce () from /lib/libtorch_cpu.so\n")
    assert "gloo::allreduce" in json.dumps(judged("reports", "rank0.txt")["stacks"])
    Path("job.log").write_text(traceback("KeyError: 1", "[rank3]: "))
    assert outcome(Report.of(gather(["reports", "job.log"]))) == ("rank_crashed_first", [3])


def test_a_job_in_which_no_rank_waits_or_moves():
    busy = [Process(rank, condition=Condition.BUSY) for rank in range(2)]
    assert answer(Report.of(Evidence(busy, 2)).to_json()) == ("host_stall", [])


def test_a_log_alone_gives_the_printed_verdict_and_does_not_blame_whom_the_watchdog_ended():
    said = "unstall: no progress for 9 s: missing_rank (high confidence)\n\nunstall: ending the job with status 175.\n"
    report = report_on(said + KILLED)
    assert outcome(report) == ("missing_rank", [])
    assert answer("unstall: rank 1 raised at step 20:\n" + traceback("KeyError: 1")) == ("rank_crashed_first", [1])
