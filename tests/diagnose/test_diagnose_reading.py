"""Reading text as people save and paste it. The logs are synthetic, and their answers are model-labelled."""

import functools
import gzip
import json

import pytest
from hang_logs import (
    ALL_CASES,
    FINISHED,
    HERE,
    LOADER,
    SELF_LOG,
    answer,
    case,
    outcome,
    prefixed,
    report_on,
    sample,
    steps,
    timeout,
    timeouts,
    traceback,
)

from benchmarks.diagnose_score import mistakes
from unstall import UnstallError
from unstall.diagnose import gathering, inputs
from unstall.diagnose.readers import sieve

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
