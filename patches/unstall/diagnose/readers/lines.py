"""Rebuilds the lines that programs printed from the lines that a terminal, a launcher or a paste left."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from unstall.diagnose.readers.leads import Leads
from unstall.diagnose.readers.prefixes import NOBODY, Speaker, split_prefix

LONGEST_MESSAGE = 4000
_WIDEST_TERMINAL = 400
_SAMPLE_RUN = 60
_NOISE = re.compile(
    r"(?:\x1b|\^\[|\\x1b|\\033|\\u001b|\ufffd|\u241b|#033)\[[\d;?]{0,20}[A-Za-z]"
    r"|\x1b\][^\x07\x1b]{0,500}(?:\x07|\x1b\\)|[\0\ufeff\u200b]+|<br ?/?>$"
)
_PASTED = str.maketrans("\xa0\u202f\u201c\u201d\u2018\u2019", "  \"\"''")
_BAR_END = r"(?:it/s|s/it|examples/s)[^\[\]]{0,300}\]"
_GLUE = re.compile(rf"(?P<bar>{_BAR_END}) *(?=\S)|(?=\[rank\d{{1,7}}\]:)|(?=Traceback \(most)")
_STARTS_A_RECORD = re.compile(
    r"\s*$| ?(?:"
    r'#\d{1,4}\s|frame #|File "|Traceback \(|Process \d|Python v\d|(?:Current t|T)hread (?:0x|\d)|Fatal Python'
    r"|(?:\w+\.)*[A-Z]\w+(?:Error|Exception|Interrupt)(?::|$)|terminate called|Root Cause|\[\d+\]:$"
    r"|\[[EWIF](?:\d{3,4})? |[EWIF]\d{4} |\[?\d{4}-\d\d-\d\d[ T]|\[NeMo |Initializing |Epoch \d"
    r"|srun:|slurmstepd|\(\w+ pid=|\[pod/|\[rank\d|[\w.-]+:\d+:\d+ \[\d"
    r"|[\u2502\u256d\u2570]|usage: |\S+: error: |unstall: |Suspects: |Where: |Waiting: "
    r"|##|```|[-=]{4}|[\[<(]?(?:\.\.\.|\u2026|snip)|[Rr]anks? \d[\d, -]*:?$)"
)
_INDENTED = ("  ", "\t", " \t")
_JSON_MESSAGE = re.compile(r'"(?:log|message|msg|textPayload)": ?("(?:[^"\\]|\\.)*")')
_WHOLE_FRAME = re.compile(r"\s*\S+ \(\S+\)\s*$")
_ENDS_IN_A_FUNCTION = re.compile(r'", ?line ?\d+,? ?in ?\S+$')
_WATCHDOG = re.compile(r"ProcessGroupNCCL\.|\[Rank \d+\] Watchdog|\[PG |WorkNCCL")
_WORTH_MENDING = re.compile(rf'{_WATCHDOG.pattern}|^\s*(?:File "|#\d+\s|[\w.<>]+ \(\S*$)')
_BOX_EDGES = ("\u2502", "\u256e", "\u256f")
_DIGITS = re.compile(r"\d+")


class Line(NamedTuple):
    number: int
    speaker: Speaker
    text: str
    prefix: str = ""  # what was cut from its start, which may hold a time stamp


def spaced(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """Compiles a pattern in which each space is optional, because wrapping drops the one at the break."""
    return re.compile(pattern.replace(" ", r"\s{0,40}"), flags)


def _clean(raw: str) -> str:
    if raw.startswith('{"') and (record := _JSON_MESSAGE.search(raw)):  # Docker's and cloud loggers' files
        with suppress(ValueError):
            raw = json.loads(record[1]).rstrip("\r\n").encode(errors="replace").decode()
    if raw.startswith("`") and raw.endswith("`") and not raw.startswith("```"):
        raw = raw[1:-1]
    if raw.isascii() and raw.isprintable() and "[" not in raw and not raw.endswith(">"):
        return raw
    return _NOISE.sub("", raw if raw.isascii() else raw.translate(_PASTED))


def _sample(numbered: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Runs of neighbouring lines from all over a block, and from its end."""
    stride = max(_SAMPLE_RUN, len(numbered) // 10)
    return [
        row for end in reversed(range(len(numbered), 0, -stride)) for row in numbered[max(end - _SAMPLE_RUN, 0) : end]
    ]


def _dedented(numbered: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Markdown's other kind of code block. Its indentation would hide which lines continue the one before."""
    if all(raw.startswith("    ") or not raw.strip() for _, raw in numbered):
        return [(number, raw[4:]) for number, raw in numbered]
    return numbered


def _is_cut_off(text: str) -> bool:
    if text.count("(") > text.count(")") or text.count("[") > text.count("]") or text.count('"') % 2:
        return True
    return not text.rstrip().endswith(".") and _WATCHDOG.search(text) is not None


def _reach_the_edge(numbered: list[tuple[int, str]], width: int) -> bool:
    """Whether the text was wrapped. Any text has a longest line, but only wrapping cuts several off at that width."""
    full = [
        raw
        for (_, raw), (_, following) in pairwise(numbered[-2000:])
        if len(raw.rstrip("\r")) + len(following.partition(" ")[0]) >= width - 2
    ]
    return any(map(_is_cut_off, full)) or len({_DIGITS.sub("", raw) for raw in full}) > 2


class Unwrapper:
    """Joins a line to the one before if that one was full or breaks off, and this one begins nothing new."""

    def __init__(self) -> None:
        self._raw = self._last_raw = ""
        self._line: Line | None = None
        self._last_number = 0
        self._width = 0
        self._is_wrapped = False
        self._leads = Leads()

    def feed(self, numbered: list[tuple[int, str]]) -> Iterator[Line]:
        self._leads.learn([_clean(raw[:_WIDEST_TERMINAL]) for _, raw in _sample(numbered)])
        # Prose around a Markdown code block says nothing about the width of what is in it.
        fences = [index for index, (_, raw) in enumerate(numbered) if raw.startswith("```")]
        for start, end in pairwise([0, *fences, len(numbered)]):
            part = _dedented(numbered[start:end])
            widths = (len(raw.rstrip("\r")) for _, raw in part)
            self._width = max(0 if start else self._width, max(widths, default=0))
            self._is_wrapped = 30 <= self._width <= _WIDEST_TERMINAL and _reach_the_edge(part, self._width)
            yield from self._join(part)

    def _join(self, numbered: list[tuple[int, str]]) -> Iterator[Line]:
        for number, physical in numbered:
            inherited = NOBODY
            for raw in physical.rstrip("\r").split("\r"):
                for start in range(0, len(raw) or 1, LONGEST_MESSAGE // 2):
                    piece = raw[start : start + LONGEST_MESSAGE]
                    cleaned = _clean(piece)
                    speaker, text = self._leads.split(cleaned)
                    speaker = speaker if inherited is NOBODY else speaker.over(inherited)
                    line = Line(number, speaker, text, cleaned[: len(cleaned) - len(text)])
                    inherited = line.speaker._replace(rank=None) if "\r" in physical else NOBODY
                    if self._line and self._continues(self._line, line, prefixed=len(text) < len(cleaned)):
                        more = text if len(text) < len(cleaned) else piece
                        self._raw += more.lstrip() if more.startswith(_INDENTED) else more
                        self._line = Line(self._line.number, *self._leads.split(_clean(self._raw)), self._line.prefix)
                    else:
                        yield from self.flush()
                        self._raw, self._line = piece, line
                    self._last_raw, self._last_number = piece, number
                    if len(raw) <= start + LONGEST_MESSAGE:
                        break

    def flush(self) -> Iterator[Line]:
        line, self._line = self._line, None
        if line:
            yield from _unglued(line)

    def _continues(self, before: Line, line: Line, prefixed: bool) -> bool:
        if line.number != self._last_number + 1 or len(self._raw) > LONGEST_MESSAGE:
            return False
        if prefixed and line.speaker.over(before.speaker) != before.speaker:
            return False
        if line.text.startswith(_INDENTED) and _WATCHDOG.search(before.text) and _is_cut_off(before.text):
            return not _STARTS_A_RECORD.match(self._leads.split(line.text.lstrip())[1]) and "what()" not in line.text
        if before.text.lstrip().startswith("#") and line.text.lstrip().startswith(("at ", "from ")):
            return True  # gdb wraps its own frames
        if line.text.startswith(_INDENTED) or _STARTS_A_RECORD.match(line.text) or before.text.endswith(_BOX_EDGES):
            return False
        if _is_cut_off(before.text) and (self._is_wrapped or _WORTH_MENDING.search(before.text)):
            return True
        if _ENDS_IN_A_FUNCTION.search(before.text):
            return re.fullmatch(r"\w*>?", line.text) is not None and len(self._last_raw) == self._width
        if _WHOLE_FRAME.match(before.text) or (before.text.endswith(")") and _WHOLE_FRAME.match(line.text)):
            return False
        next_word = line.text.partition(" ")[0]
        slack = 24 if prefixed else 0  # prefixes added after the wrapping differ in length
        return self._is_wrapped and len(self._last_raw) + len(next_word) + slack >= self._width


def _unglued(line: Line) -> Iterator[Line]:
    """Splits off what was printed onto the end of a progress bar, or of another rank's unfinished line."""
    text, speaker, start = line.text, line.speaker, 0
    if "]" in text or "Traceback" in text:
        for match in _GLUE.finditer(line.text):
            if match.end() > start:
                head = text[: len(text) - (len(line.text) - match.end())]
                if head.strip():
                    yield Line(line.number, speaker, head)
                inner, text = split_prefix(line.text[match.end() :])
                speaker = inner.over(speaker._replace(rank=None) if match["bar"] else speaker)
                start = len(line.text) - len(text)
    yield line if not start else Line(line.number, speaker, text)
