"""Training steps, and the time at which the job last showed life."""

import calendar
import re
import time

from unstall.diagnose.evidence import Event, Sign, Source
from unstall.diagnose.readers.lines import Line
from unstall.diagnose.readers.notebook import Notebook

PROGRESS = re.compile(
    r"\d{1,12}/\d{1,12} \[\d"
    r"|\b(?:global_)?(?:[Ss]tep|[Ii]ter(?:ation)?(?:\(train\))?)[\s=:\[]{1,12}\d{1,12}"
    r"(?=.{0,300}?(?:[Ll]oss|time|timing))"
    r"|\b\d{1,12}/\d{1,12}\b(?=[^|]{0,80}?[Ll]oss[\s=:]{1,3}\d)|\"(?:global_)?step\": \d{1,12}(?=.{0,300}?loss)"
    r"|\{'loss': '?[\d.]{1,12}"
    r"|\b[Ee]poch(?:\(train\))?[\s=:\[]{1,6}\d{1,9}(?![^|]{0,12}%\|)[\w\s:/\[\]|,=.()-]{1,120}?[Ll]oss[\s=:]{1,3}[\d.]+"
)
PREPROCESSING = r"(?:examples|\bex|\bba)/s|s/ ?(?:examples|ba\b)|(?:[Tt]okeniz|[Pp]reprocess|[Pp]acking)[^|\[]{0,60}%\|"
_NO_TRAINING = re.compile(rf"{PREPROCESSING}|(?:[Ll]oading|Fetching|Resolving|Capturing)[^|\[]{{0,60}}%\|")
_EMPTY_BAR = re.compile(r"\b0(?:/\d{1,12}|/\?|it) \[00:00")
_CLOCK = r"[ T_](?P<hour>[012]\d):(?P<minute>[0-5]\d):(?P<second>[0-5]\d)"
_MONTH, _DAY = r"(?P<month>0[1-9]|1[012])", r"(?P<day>[0-3]\d)"
_STAMPS = (
    re.compile(rf"(?P<year>20\d\d)[-/]{_MONTH}[-/]{_DAY}{_CLOCK}"),
    re.compile(rf"{_MONTH}/{_DAY}/(?P<year>20\d\d){_CLOCK}"),
    re.compile(rf"\b[IWE]{_MONTH}{_DAY}{_CLOCK}"),
)
_HAS_A_CLOCK = re.compile(r":\d\d:\d\d")
_ELAPSED = re.compile(r"\d \[(?:(\d{1,4}):)?(\d\d):(\d\d)<")
_MOST_UNSTAMPED_LINES = 30
_UNSTAMPED_START = 1200  # seconds that may pass unseen between a time stamp and the start of a progress bar


class ProgressReader:
    """Keeps the job's own clock. Time stamps set it, and progress bars move it on by the time that they show."""

    def __init__(self, notes: Notebook) -> None:
        self._notes = notes
        self._step: Source | None = None
        self._now = 0  # seconds since 1970 in the job's time zone, or 0 while it is not known
        self._since_stamp = 0  # how much of that comes from progress bars
        self._elapsed = 0
        self._last_step_at = 0
        self._longest_pause = 0
        self._last_line = 0
        self._last_life: Source | None = None
        self._lines_since_life = 0

    def read(self, line: Line) -> None:
        notes, stamp = self._notes, self.time_of(line)
        step = PROGRESS.search(line.text)
        step = None if step and _NO_TRAINING.search(line.text) else step
        is_empty_bar = bool(not notes.steps_logged and "[00:00" in line.text and _EMPTY_BAR.search(line.text))
        is_step = bool(step and not is_empty_bar and notes.step(step[0]))
        if notes.awaits(Sign.CANCELLED) and not is_step:
            return
        self._lines_since_life = 0 if stamp or is_step else self._lines_since_life + 1
        if stamp:
            self._now, self._since_stamp = stamp, 0
        elif line.number > self._last_line + 1 or self._lines_since_life > _MOST_UNSTAMPED_LINES:
            self._now = self._last_step_at = 0  # any time may have passed in lines that were not read or have no stamp
        if is_step:
            self._step = notes.source(line)
            self._time_step(line, bool(stamp))
        elif stamp or is_empty_bar:
            self._last_life = notes.source(line)

    def count(self, line: Line) -> None:
        """Call this after every line, whichever reader took it."""
        self._last_line = line.number

    def _time_step(self, line: Line, is_stamped: bool) -> None:
        bar = _ELAPSED.search(line.text)
        if bar:
            before, self._elapsed = self._elapsed, int(bar[1] or 0) * 3600 + int(bar[2]) * 60 + int(bar[3])
            passed = self._elapsed - before if self._elapsed >= before else self._elapsed
            if self._now and not is_stamped:
                self._now += passed
                self._since_stamp += max(passed, 1)
        elif not is_stamped:
            self._now = 0
        if self._now and self._last_step_at and line.number <= self._last_line + 1:
            self._longest_pause = max(self._longest_pause, self._now - self._last_step_at)
        self._last_step_at = self._now

    def time_of(self, line: Line) -> int:
        """Return the line's time stamp, or 0. torch's stamps have no year, and take that of the one before."""
        text = line.prefix + line.text[:300]
        match = next(filter(None, (form.search(text) for form in _STAMPS)), None) if _HAS_A_CLOCK.search(text) else None
        if match is None or not (self._now or "year" in match.re.groupindex):
            return 0
        year = int(match.groupdict().get("year") or time.gmtime(self._now).tm_year)
        return calendar.timegm((year, *map(int, match.group("month", "day", "hour", "minute", "second"))))

    def close(self) -> None:
        job = self._notes.job
        if self._step:
            job.events.append(Event(Sign.PROGRESSED, self._step, number=self._now))
            unsure = _UNSTAMPED_START + self._since_stamp // 3 if self._since_stamp else 0
            job.settings["longest_pause"] = str(max(self._longest_pause, unsure))
        elif self._last_life:
            sign = Sign.BAR_AT_ZERO if _EMPTY_BAR.search(self._last_life.text) else Sign.AT_START
            job.events.append(Event(sign, self._last_life, number=self._now))
