"""Splits one file into the runs of a job, and runs every reader of text over them."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

from unstall.diagnose import frameworks
from unstall.diagnose.evidence import BY_THE_SCHEDULER, Sign
from unstall.diagnose.inputs import LONGEST_LINE
from unstall.diagnose.readers.dumps import DumpReader
from unstall.diagnose.readers.endings import read_ending
from unstall.diagnose.readers.launchers import LauncherReader
from unstall.diagnose.readers.lines import Line, Unwrapper, spaced
from unstall.diagnose.readers.messages import announced_rank, read_message
from unstall.diagnose.readers.notebook import Notebook
from unstall.diagnose.readers.own_verdict import OwnVerdictReader
from unstall.diagnose.readers.prefixes import NOBODY, Speaker, speaker_of_file
from unstall.diagnose.readers.progress import ProgressReader
from unstall.diagnose.readers.sieve import Sieve
from unstall.diagnose.readers.tracebacks import TracebackReader
from unstall.diagnose.readers.watchdog import WatchdogReader

# The first words of torchrun, DeepSpeed, Accelerate, Ray and nohup.
_LAUNCHER_STARTS = (
    *("Setting OMP_NUM_THREADS", "Starting elastic_operator", "will restart worker group", ":main] cmd = "),
    *("were not passed to `accelerate", "Started a local Ray", "nohup: ignoring input"),
)
# Every rank may print these, so one rank's can follow another's failure in the same run.
_PROGRAM_STARTS = spaced(r"^usage: \S+ \[|^using world size: \d")
_MOST_FLUSHED_LINES = 200
_STEPS_OF_A_NEW_RUN = 3  # peers can log a step or two after one node's launcher has given up


def _starts_a_launcher(line: Line) -> bool:
    return any(map(line.text.__contains__, _LAUNCHER_STARTS))


class _Run:
    """One attempt of the job. A requeued, restarted or repeated job appends the next to the same file."""

    def __init__(self, file: str, first_line: int = 1, is_inferred: bool = False) -> None:
        self.notes = Notebook(file, speaker_of_file(file))
        self.first_line = first_line
        self._is_inferred = is_inferred  # only steps show that it began, and they may be output that was flushed late
        self._started: set[int] = set()
        self._launchers: set[Speaker] = set()
        self._steps_at_end: int | None = None
        self._host = ""
        self._own_verdict = OwnVerdictReader(self.notes)
        self._dumps = DumpReader(self.notes)
        self._tracebacks = TracebackReader(self.notes)
        self._watchdog = WatchdogReader(self.notes)
        self._launcher = LauncherReader(self.notes)
        self._progress = ProgressReader(self.notes)

    def successor(self, line: Line) -> "_Run | None":
        """Return the next run, if this line belongs to one."""
        notes, start = self.notes, announced_rank(line)
        has_worked = bool(notes.steps_logged or notes.awaits(Sign.FINISHED))
        if start:  # a rank starts once, and none starts after the end
            has_ended = self._steps_at_end is not None and not self._started
            is_new = has_ended or (start[0] in self._started and (has_worked or notes.shows_trouble()))
        elif _starts_a_launcher(line):
            is_another_node = bool(self._launchers) and line.speaker not in self._launchers
            is_new = not is_another_node and (has_worked or self._steps_at_end is not None or notes.shows_trouble())
        else:
            has_exited = line.speaker.rank in self._launcher.exited_ranks
            is_new = has_exited or (has_worked and _PROGRAM_STARTS.match(line.text) is not None)
        steps_since = 0 if self._steps_at_end is None else notes.steps_logged - self._steps_at_end
        if not is_new and steps_since < _STEPS_OF_A_NEW_RUN:
            return None
        run = _Run(notes.file, line.number, is_inferred=not is_new)
        run.notes.job.settings |= {name: value for name, value in notes.job.settings.items() if name != "launched"}
        return run

    def read(self, line: Line) -> None:
        notes = self.notes
        if (host := line.speaker.host) and host != self._host:
            if self._host:
                notes.job.settings["several_hosts"] = "1"
            self._host = host
        if start := announced_rank(line):
            self._started.add(start[0])
            notes.job.world_size = start[1]
            notes.event(line.speaker._replace(rank=start[0]), Sign.STARTED, notes.source(line))
        if not (self._own_verdict.read(line) or self._dumps.read(line)):
            notes.job.settings |= frameworks.settings_for(line.text)
            if not self._tracebacks.read(line):
                self._read_messages(line)
        self._progress.count(line)
        notes.last_line = line.number

    def _read_messages(self, line: Line) -> None:
        notes = self.notes
        if _starts_a_launcher(line):
            self._launchers.add(line.speaker)
            notes.job.settings["shows_the_launch"] = "1"
        self._watchdog.read(line)
        self._launcher.read(line)
        read_ending(line, notes, self._progress)
        self._progress.read(line)
        read_message(line, notes)
        if self._steps_at_end is None and (notes.awaits(Sign.EXITED) or notes.awaits(Sign.CANCELLED)):
            self._steps_at_end = notes.steps_logged

    def is_of_the_job(self) -> bool:
        """False for the output of the commands that a batch script runs before the launch."""
        has_ranks = any(speaker._replace(dump="") != NOBODY for speaker in self.notes.speakers())
        return bool(self._launchers or self.notes.steps_logged or has_ranks or self.notes.awaits(Sign.EXITED))

    def has_an_ending(self) -> bool:
        notes, cancelled = self.notes, self.notes.first(NOBODY, Sign.CANCELLED)
        if self._is_inferred and not self._is_long():
            by_the_scheduler = cancelled is not None and cancelled.detail in BY_THE_SCHEDULER
            return by_the_scheduler or notes.stands(Sign.FINISHED, Sign.ERROR, Sign.TIMED_OUT, Sign.VERDICT)
        has_finished = notes.stands(Sign.FINISHED) or (notes.steps_logged > 0 and notes.stands(Sign.CLEAN_EXIT))
        return has_finished or cancelled is not None or notes.shows_trouble()

    def matters_more_than(self, earlier: "_Run") -> bool:
        """A run that only stops matters less than one that failed, and more than one that was cancelled."""
        is_real = not self._is_inferred or self._is_long()
        return self.has_an_ending() or (is_real and not earlier.notes.shows_trouble())

    def _is_long(self) -> bool:
        return self.notes.last_line - self.first_line > _MOST_FLUSHED_LINES

    def close(self) -> None:
        self._dumps.close()
        self._progress.close()


def read_text(file: str, blocks: Iterable[bytes], sieve: Sieve) -> Notebook:
    """Return the notes on the last run that matters."""
    run, runs = _Run(file), 1
    earlier: _Run | None = None  # the last before `run` that came to an end
    first_failure = ""
    stalls: list[frozenset[tuple[int, str]]] = []
    for line in _lines(blocks, sieve):
        if successor := run.successor(line):
            run.close()
            runs += run.is_of_the_job()
            if run.is_of_the_job() and run.has_an_ending():
                earlier, stalls = run, [*stalls[-1:], _stalled_at(run.notes)]
                if run.notes.shows_trouble() and not first_failure:
                    first_failure = f" The first to fail is at lines {run.first_line}-{run.notes.last_line}."
            run = successor
        run.read(line)
    run.close()
    if earlier and not run.matters_more_than(earlier):
        notes = earlier.notes
        notes.job.notes.append(
            f"The last run in {file} shows no ending. This is about an earlier one, from line {earlier.first_line}."
        )
    else:
        notes = run.notes
        stalls.append(_stalled_at(notes))
        if runs > 1:
            about = f"This is about the last, from line {run.first_line}."
            notes.job.notes.append(f"{file} holds {runs} runs. {about}{first_failure}")
    if len(stalls) > 1 and stalls[-1] & stalls[-2]:
        source = next(c.source for process in notes.processes.values() for c in process.collectives)
        notes.event(NOBODY, Sign.SIGNATURE, source, "same_place_every_run")
    notes.close()
    return notes


def _stalled_at(notes: Notebook) -> frozenset[tuple[int, str]]:
    found = (collective for process in notes.processes.values() for collective in process.collectives)
    return frozenset((c.sequence, c.operation) for c in found if c.sequence and c.operation)


def _lines(blocks: Iterable[bytes], sieve: Sieve) -> Iterator[Line]:
    unwrapper, first = Unwrapper(), 1
    for block, following in pairwise(chain(blocks, [b""])):
        if first == 1 and b"\n" not in block and len(block) < LONGEST_LINE:  # lines that end in a bare CR
            block = block.replace(b"\r", b"\n")
        selected = sieve.select(block, is_last=not following)
        yield from unwrapper.feed([(first + index, raw.decode(errors="replace")) for index, raw in selected])
        first += block.count(b"\n")
    yield from unwrapper.flush()
