"""The verdict that our watchdog printed, in a log whose report folder is gone."""

import re

from unstall.diagnose.evidence import Event, Sign
from unstall.diagnose.readers.launchers import expand_ranges
from unstall.diagnose.readers.lines import Line, spaced
from unstall.diagnose.readers.notebook import Notebook
from unstall.diagnose.readers.prefixes import NOBODY, Speaker

_TITLE = spaced(r"unstall: .{0,80}: (?P<kind>\w{1,40}) \((?P<confidence>high|medium|low) confidence\)")
_RECOVERED = spaced(r"unstall: the job is moving again")
_RANKS = re.compile(r"\s*(Suspects|Waiting): +(?:ranks? ([\d, -]+))?(?:on ([\w.-]+)\s*$)?")
_SECTION = re.compile(r"\s*(Suspects:|Shown by|Stacks, innermost|What to do|Notes\s*$|Report: |unstall: )")
_MOST_LINES = 150
_MOST_SUMMARY_LINES = 12


class OwnVerdictReader:
    def __init__(self, notes: Notebook) -> None:
        self._notes = notes
        self._title: Line | None = None
        self._summary: list[str] = []  # its words, after the kind and the confidence
        self._section = ""

    def read(self, line: Line) -> bool:
        """Return whether the line is our own prose, which quotes messages and must not be taken for them."""
        text, notes = line.text, self._notes
        found = _TITLE.search(text) if "unstall" in text else None
        if found or ("unstall" in text and _RECOVERED.search(text)):
            notes.withdraw(Sign.VERDICT)
            self._title, self._summary, self._section = (
                line if found else None,
                list(found.groups() if found else ()),
                "",
            )
        title = self._title
        if title is None or line.speaker != title.speaker:
            return False
        section = None if found else _SECTION.match(text)
        self._section = section[1] if section else self._section
        most_lines = _MOST_LINES if self._section else _MOST_SUMMARY_LINES
        if self._section.startswith(("Report", "unstall")) or line.number > title.number + most_lines:
            self._title = None
            return False
        if not self._section:
            self._summary += text[found.end() if found else 0 :].split()
            notes.replace(NOBODY, Event(Sign.VERDICT, notes.source(title), " ".join(self._summary)))
            return True
        if listed := _RANKS.match(text):
            for rank in expand_ranges(listed[2] or ""):
                notes.event(Speaker(rank=rank, host=listed[3] or ""), Sign.VERDICT, notes.source(line), listed[1])
        return not self._section.startswith("Stacks") and (text[:1] in ("", " ") or bool(section or listed))
