"""What the readers saw in one run of a job in one file, kept by speaker until ranks can be worked out."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import islice

from unstall.diagnose.evidence import Collective, Event, Evidence, Position, Process, Sign, Source, Stack
from unstall.diagnose.readers.lines import Line
from unstall.diagnose.readers.prefixes import NOBODY, Speaker

_LONGEST_QUOTE = 400
_MOST_PER_SPEAKER = 16
_MOST_SPEAKERS = 100_000
_STEPS_THAT_SHOW_RECOVERY = 2  # one may be a progress bar's last redraw
_LINES_THAT_SHOW_RECOVERY = 200
_LAST_LINES = 40
_LAST_WORDS = 4  # lines
_A_COMMAND = Speaker(dump="a command of the batch script")
_COUNT = re.compile(r"(\d+)/(\d+) \[|(?:[Ss]tep|[Ii]ter(?:ation)?)[\s=:]+(\d+)")


class Notebook:
    def __init__(self, file: str, owner: Speaker = NOBODY) -> None:
        self.file = file
        self.owner = owner  # whom the file's name points to
        self.job = Evidence()
        self.processes: dict[Speaker, Process] = defaultdict(Process)
        self.steps_logged = 0
        self.last_line = 0
        self.may_be_caught: set[Speaker] = set()  # whose traceback does not reach out to the start of the program
        self.nccl_explains_at = 0  # the line after torch's "Last error:"
        self._complaint: tuple[Speaker, Event, int] | None = None
        self._last_step = ""
        self._count = 0
        self._in_new_work = False  # a count began after training's end, and has not reached its own
        self._watchdog_fired = False
        self._events: dict[tuple[Speaker, Sign, str], tuple[Event, int]] = {}
        self._timer_dumps: list[tuple[Speaker, Stack, int]] = []
        self._keys: dict[Sign, set[tuple[Speaker, Sign, str]]] = defaultdict(set)

    def source(self, line: Line) -> Source:
        return Source(self.file, line.number, line.text.strip()[:_LONGEST_QUOTE])

    def step(self, marker: str) -> bool:
        """Return whether the step is new, and no progress bar that was only drawn again."""
        if marker == self._last_step:
            return False
        self.steps_logged += 1
        self._last_step = marker
        if count := _COUNT.match(marker.removeprefix("global_")):
            before, self._count = self._count, int(count[1] or count[3])
            began = self._in_new_work or (self._count < before and self.awaits(Sign.FINISHED))
            self._in_new_work = began and not (count[1] and count[1] == count[2])
        return True

    def event(self, speaker: Speaker, sign: Sign, source: Source, detail: str = "", number: int = 0) -> None:
        """Keeps the first of each sign, unless the job went on after it."""
        if sign is Sign.FINISHED and self._watchdog_fired:
            return  # a batch script that carried on after the job failed
        if sign is Sign.PEER_LOST and self._keys[Sign.FINISHED]:
            return  # ranks never exit at quite the same time
        key = (speaker, sign, detail if sign is Sign.SIGNATURE else "")
        known = self._events.get(key)
        if (known is None and len(self._events) < 4 * _MOST_SPEAKERS) or (known and not self._stands(key)):
            self._events[key] = (Event(sign, source, detail[:_LONGEST_QUOTE], number), self.steps_logged)
            self._keys[sign].add(key)
        if sign is Sign.FINISHED:
            self._in_new_work = False
            self._timer_dumps.clear()
            self.withdraw(Sign.TIMED_OUT)  # the job survived it

    def first(self, speaker: Speaker, sign: Sign) -> Event | None:
        known = self._events.get((speaker, sign, ""))
        return known[0] if known else None

    def replace(self, speaker: Speaker, event: Event) -> None:
        self._events[speaker, event.sign, ""] = (event, self.steps_logged)
        self._keys[event.sign].add((speaker, event.sign, ""))

    def doubtful_error(self, speaker: Speaker, source: Source, detail: str) -> None:
        """For an error that may have been handled. It counts only if the process is seen to die."""
        key = (speaker, Sign.ERROR, "")
        if not (key in self._events and self._stands(key)) and len(self._events) < 4 * _MOST_SPEAKERS:
            self.replace(speaker, Event(Sign.ERROR, source, detail[:_LONGEST_QUOTE], outlived=True))

    def complaint(self, speaker: Speaker, source: Source) -> None:
        """For an error that a program reports in its own words. It also counts if those are the log's last."""
        self.doubtful_error(speaker, source, source.text)
        self._complaint = (speaker, Event(Sign.ERROR, source, source.text), self.steps_logged)

    def command_error(self, source: Source) -> None:
        """For a command that could not start. A log that goes on for long shows that it was not the job's."""
        self.event(_A_COMMAND, Sign.ERROR, source, source.text)

    def ranks_have_met(self, source: Source) -> None:
        """No rank had died before this, so the errors so far that have no rank were other programs'."""
        if not self.awaits(Sign.JOINED) and not self.awaits(Sign.EXITED):
            for key in self._keys[Sign.ERROR]:
                if key[0].rank is None:
                    self.replace(key[0], replace(self._events[key][0], outlived=True))
        self.event(NOBODY, Sign.JOINED, source)

    def speakers(self) -> set[Speaker]:
        return {*self.processes, *(key[0] for key in self._events)}

    def job_event(self, sign: Sign, source: Source, detail: str = "") -> None:
        """For a line about some other process, which must not be put down to the rank whose file this is."""
        if not any(event.sign is sign for event in self.job.events):
            self.job.events.append(Event(sign, source, detail))

    def has_failed_since(self, line: int) -> bool:
        failures = (key for sign in (Sign.ERROR, Sign.TIMED_OUT, Sign.PEER_LOST) for key in self._keys[sign])
        return any(self._events[key][0].source.line >= line and self._stands(key) for key in islice(failures, 100))

    def stands(self, *signs: Sign) -> bool:
        """Whether one of these happened, and the job did not go on after it."""
        return any(self._stands(key) for sign in signs for key in self._keys[sign])

    def _stands(self, key: tuple[Speaker, Sign, str]) -> bool:
        event, steps = self._events[key]
        if key[0] == _A_COMMAND and (self.awaits(Sign.CANCELLED) or event.source.line < self.last_line - _LAST_LINES):
            return False
        return not (event.outlived or self._outlived(steps))

    def awaits(self, sign: Sign) -> bool:
        return bool(self._keys[sign])

    def withdraw(self, sign: Sign) -> None:
        for key in self._keys.pop(sign, ()):
            del self._events[key]

    def collective(self, speaker: Speaker, collective: Collective) -> None:
        self._watchdog_fired = True
        known = self.processes[speaker].collectives
        if len(known) < _MOST_PER_SPEAKER:
            known.append(collective)

    def position(self, speaker: Speaker, position: Position) -> None:
        process = self.processes[speaker]
        others = [known for known in process.positions if known.group != position.group]
        process.positions = [*others[-_MOST_PER_SPEAKER:], position]

    def stack(self, speaker: Speaker, stack: Stack, on_a_timer: bool = False) -> None:
        if on_a_timer:
            if self._timer_dumps and self._outlived(self._timer_dumps[-1][2]):
                self._timer_dumps.clear()
            if len(self._timer_dumps) < _MOST_SPEAKERS:
                self._timer_dumps.append((speaker, stack, self.steps_logged))
        elif len(self.processes) < _MOST_SPEAKERS:
            process = self.processes[speaker]
            process.stacks = latest_stacks([*process.stacks, stack])

    def note_a_gap(self, why: str) -> None:
        self.job.notes.append(why)
        self.job.events.append(Event(Sign.LINES_MISSING, Source(self.file)))

    def shows_trouble(self) -> bool:
        ended = any(self._keys[sign] for sign in (Sign.TIMED_OUT, Sign.ABORTED, Sign.EXITED))
        stacks_count = not self.awaits(Sign.CANCELLED)  # a cancellation leaves tracebacks of its own
        waits = any((stacks_count and process.stacks) or process.collectives for process in self.processes.values())
        return ended or waits or self.stands(Sign.ERROR, Sign.VERDICT, Sign.NO_RENDEZVOUS)

    def close(self) -> None:
        if self._in_new_work:
            self.withdraw(Sign.FINISHED)
        has_an_ending = self.shows_trouble() or any(map(self.awaits, (Sign.FINISHED, Sign.CANCELLED)))
        if self._complaint and not has_an_ending:
            speaker, complaint, steps = self._complaint
            if steps == self.steps_logged and complaint.source.line > self.last_line - _LAST_WORDS:
                self.replace(speaker, complaint)
        ran_until_ended = self.awaits(Sign.CANCELLED) and not self.awaits(Sign.EXITED)
        for speaker in () if self.awaits(Sign.TIMED_OUT) else self.may_be_caught:
            error = self.first(speaker, Sign.ERROR)
            if error and (ran_until_ended or error.source.line < self.last_line - _LINES_THAT_SHOW_RECOVERY):
                self.replace(speaker, replace(error, outlived=True))
        for sign in (Sign.CLEAN_EXIT, Sign.LEFT):  # further up, they end an earlier command of the batch script
            if all(self._events[key][0].source.line < self.last_line - _LAST_LINES for key in self._keys[sign]):
                self.withdraw(sign)
        for speaker, stack, steps in self._timer_dumps:
            if not self._outlived(steps):
                self.stack(speaker, stack)
        for key, (event, _) in self._events.items():
            self.processes[key[0]].events.append(event if self._stands(key) else replace(event, outlived=True))
        self._events, self._timer_dumps = {}, []

    def _outlived(self, steps_then: int) -> bool:
        return self.steps_logged - steps_then >= _STEPS_THAT_SHOW_RECOVERY


def latest_stacks(stacks: list[Stack]) -> list[Stack]:
    """The last with Python frames only, the last with native frames only, and the last with both."""
    return list({frozenset(frame.is_python for frame in stack.frames): stack for stack in stacks}.values())
