"""Synthetic logs modelled on public reports, with model-labelled answers, as they are and spoiled in many ways."""

import gzip
import json
import random
import re

import pytest
from hang_logs import CASES, answer, case, fold, prefixed, relaunched, renumbered, report_on, steps, wrap_words

from unstall.diagnose.readers import sieve

PROSE = "Our job hangs with an error, and I think that rank 1 is at fault.\n\n```\n{}```\n\nAny idea? Thanks!\n"
BAR = "Epoch 7:  41%|\u2588\u2588  | 51/125 [1:10<1:41,  1.21it/s, v_num=0]"
SPOILERS = {
    "as it is": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-be"),
    "invalid bytes": lambda text: b"\xe9\xff\xc3\n" + text.encode().replace(b"Epoch", b"Ep\xf6ch"),
    "a hole from NFS": lambda text: "\0" * 3000 + text,
    "gzip": lambda text: gzip.compress(text.encode()),
    "colour": lambda text: prefixed(text, "\x1b[1;31m").replace("\n", "\x1b[0m\n"),
    "prose": PROSE.format,
    "no indentation": lambda text: re.sub(r"(?m)^ +", "", text),
    "indented": lambda text: prefixed(text, "    "),
    "quoted": lambda text: prefixed(text, "> "),
    "double-spaced": lambda text: text.replace("\n", "\n\n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "glued to a bar": lambda text: re.sub(r"(?m)^(?=.*Watchdog)", BAR, text),
    "after a redrawn bar": lambda text: re.sub(r"(?m)^(?=.*Watchdog)", f"\r{BAR}\r", text),
    "kubectl": lambda text: prefixed(text, "[pod/job-worker-0/pytorch] 2024-01-22T09:36:10.123456789Z "),
    "pdsh": lambda text: prefixed(text, "node07: "),
    "srun as one node": lambda text: prefixed(relaunched(text, "[default{}]:"), "0: "),
    "a viewer's line numbers": lambda text: "".join(f"[{n}] {line}\n" for n, line in enumerate(text.split("\n"))),
    "padded srun": lambda text: relaunched(text, "{:4}: "),
    "mpirun": lambda text: relaunched(text, "[1,{}]<stdout>:"),
    "Horovod": lambda text: relaunched(text, "[{}]<stderr>:"),
    "torchrun --tee": lambda text: relaunched(text, "[default{}]:"),
    "Ray": lambda text: relaunched(text, "\x1b[36m(Worker pid=91{}, ip=192.0.2.1)\x1b[0m "),
    "no launcher": lambda text: relaunched(text, ""),
    "NeMo-Run": lambda text: relaunched(text, "gpt-pretrain/0 [default{}]:"),
    "a time stamp": lambda text: prefixed(text, "Jan 22 09:36:10 "),
    "a log shipper": lambda text: prefixed(text, "[2024-01-22T09:36:10.1Z] 3fa9c1 || "),
    "Compose": lambda text: prefixed(text, "trainer-1  | "),
    "grep -n": lambda text: "".join(f"{n}:{line}\n" for n, line in enumerate(text.split("\n"), 1)),
    "cat -n": lambda text: "".join(f"{n:6}\t{line}\n" for n, line in enumerate(text.split("\n"), 1)),
    "Docker's JSON": lambda text: "".join(json.dumps({"log": line}) + "\n" for line in text.splitlines(True)),
    "quoted twice": lambda text: prefixed(text, ">> "),
    "each line as code": lambda text: "".join(f"`{line}`\n" for line in text.splitlines()),
    "HTML line breaks": lambda text: text.replace("\n", "<br>\n"),
    "wrapped, among long prose": lambda text: "It hangs. " * 40 + "\n```\n" + fold(text, 80) + "```\n",
    "wrapped, then indented": lambda text: prefixed(fold(text, 76), "    "),
    "wrapped, then prefixed": lambda text: prefixed(fold(text, 80), "node07: "),
    "prefixed, then wrapped": lambda text: fold(prefixed(text, "[pod/w-0/main] 2024-01-22T09:36:10.1Z "), 100),
}


@pytest.mark.parametrize("how", SPOILERS)
def test_a_spoiled_log_gives_the_same_answer(how):
    for name in CASES:
        text, kind, suspects = case(name)
        assert answer(SPOILERS[how](text)) == (kind, suspects), name


@pytest.mark.parametrize("wrap", [fold, wrap_words])
@pytest.mark.parametrize("name", CASES)
def test_wrapping_at_any_width_loses_no_rank(name, wrap):
    text, kind, suspects = case(name)
    waiting = [process.rank for process in report_on(text).waiting]
    for width in [*range(40, 133, 3), 80, 120, 200]:
        report = report_on(wrap(text, width))
        assert (report.verdict.kind, report.suspect_ranks) == (kind, suspects), width
        assert [process.rank for process in report.waiting] == waiting, width


@pytest.mark.parametrize("name", CASES)
def test_the_answer_follows_renumbered_ranks(name):
    text, kind, suspects = case(name)
    size = report_on(text).evidence.world_size
    for seed in range(4):
        new_rank = random.Random(seed).sample(range(size), size)
        assert answer(fold(renumbered(text, new_rank), 97)) == (kind, [new_rank[rank] for rank in suspects])


@pytest.mark.parametrize("name", CASES)
def test_no_contiguous_excerpt_blames_an_innocent_rank(name):
    text, _, suspects = case(name)
    lines = text.splitlines(keepends=True)
    for cut in range(1, len(lines)):
        for excerpt in ("".join(lines[:cut]), "".join(lines[cut:])):
            assert set(answer(excerpt)[1]) <= set(suspects), excerpt


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_case_is_found_at_the_end_of_a_log_too_long_to_read_in_full(name):
    text, kind, suspects = case(name)
    filler = ("x" * 999 + "\n") * (sieve.READ_IN_FULL_BYTES // 1000)
    report = report_on(filler[:1000] + steps(0, 50) + filler + text)
    assert (report.verdict.kind, report.suspect_ranks) == (kind, suspects)
    assert answer(fold(filler + text, 120)) == (kind, suspects)
    offset = 51 + filler.count("\n")
    assert [s.line - offset for s in report.verdict.shown_by] == [s.line for s in report_on(text).verdict.shown_by]


def test_a_message_is_found_in_the_midst_of_free_text():
    chance, words = random.Random(0), ["sty", "ink", "plum", "vow", "runs", "joy", "wry", "hop"]
    prose = "".join(" ".join(chance.choices(words, k=40)) + "\0\n" for _ in range(13_000))
    assert len(prose) > sieve.READ_IN_FULL_BYTES
    text, kind, suspects = case("op_mismatch")
    assert answer(prose * 2 + text + prose) == (kind, suspects)
