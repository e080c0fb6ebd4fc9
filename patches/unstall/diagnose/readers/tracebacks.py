"""Python tracebacks: a rank's own failure, or the place where it was waiting when something else ended it."""

import re
from dataclasses import dataclass, field

from unstall.diagnose.evidence import Event, Frame, Sign, Source, Stack
from unstall.diagnose.readers.lines import Line, spaced
from unstall.diagnose.readers.messages import PEER_LOST, TIMED_OUT
from unstall.diagnose.readers.notebook import Notebook
from unstall.diagnose.readers.prefixes import Speaker
from unstall.diagnose.readers.threads import frame_at, is_helper, is_launcher
from unstall.frames.capture import MOST_FRAMES

_HEADER = spaced(r"Traceback \(most recent call last\)")
_FRAME = spaced(r'File "([^"]{1,500})", line (\d{1,9}), in (\S{1,200})')
_RICH_FRAME = re.compile(r"\u2502 (\S{1,500}):(\d{1,9}) in (\S{0,200}?) *\u2502")
_RICH_EDGES = ("\u2502", "\u2570")
# Processes that share a terminal write their markers and their exceptions' names over each other.
_MARKERS = re.compile(r"[\^~]+")
_REPEATED = re.compile(r"^([\w.]{1,80}?(?:Error|Exception))\1+|(?<=: )(?:: ?)+")
_CHAINED = spaced(r"During handling of the above|above exception was the direct|^Original (?:$|Trace)|last\): \(RANK")
_LOGGED = re.compile(r"\b(?:ERROR|WARNING)\b")
_EXCEPTION = re.compile(
    r"\s*((?:\w{1,60}\.){0,12}(?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt|Exit|StopIteration))(?::\s*(.*)|\s*$)"
)
_ANY_EXCEPTION = re.compile(r"((?:\w{1,60}\.){0,12}[A-Z]\w{0,60})(?::\s(.*)|$)")
_HARMLESS = spaced(
    r"Exception ignored|--- Logging error|Exception in thread|Error in atexit|(?:[Ff]or example|e\.g\.):$"
)
_AFTER = ", which follows "
_OUR_TITLE = spaced(r"unstall: rank (\d{1,7}) raised at step \d{1,12}:")
_ENDED_FROM_OUTSIDE = spaced(
    r"KeyboardInterrupt|SignalException|SIGTERMException|SystemExit|killed by signal: (?:Terminated|Aborted|Hangup)"
)
_REPORTS_ANOTHER_PROCESS = spaced(
    r"ChildFailedError|ProcessExitedException|ProcessRaisedException|CalledProcessError.{0,400}(?:torchrun|launch)"
    r"|Rendezvous\w+Error|Actor(?:Died|Unavailable)?Error|TrainingFailedError"
)
_FROM_COMMUNICATION = spaced(
    r"Dist(?:Backend|Network|Store)Error|NCCL [Ee]rror|[Gg]loo|mismatch between|monitoredBarrier|inconsistent 0 params"
)
# A rank that takes another collective's bytes for a pickle, or for its length, is a victim of a mismatch.
_GARBLED = spaced(r"more than 1EB|UnpicklingError|EOFError|Storage size calculation overflowed|negative dimension")
_PASSES_OBJECTS = {"broadcast_object_list", "all_gather_object", "gather_object", "scatter_object_list"}
_MEETS_THE_OTHERS = {"init_process_group", "next_rendezvous"}
_OUTERMOST = {"<module>", "_run_module_as_main", "_bootstrap", "_wrap"}
_MISUSE = spaced(r"not been initialized|doesn't have NCCL|[Tt]ensors must be|No backend type|group twice|no GPUs found")
_FATAL_ALONE = spaced(
    r"CUDA (?:out of memory|error)|OutOfMemoryError|DataLoader (?:worker|timed out)|^(?:Syntax|Indentation|Tab)Error"
)
# torch raises none of these: they come from a download, a logger or a data worker.
_OF_PYTHONS_SOCKETS = re.compile(r"(?:BrokenPipe|Connection\w*|Protocol|ChunkedEncoding|SSL)Error$")


@dataclass
class _Open:
    start: Source
    harmless: bool
    rank: int | None
    frames: list[Frame] = field(default_factory=list)
    statement: str = ""
    lines_since_frame: int = 0
    is_logged: bool = False  # a logger's message comes just before it
    is_boxed: bool = False  # Rich drew it
    is_chained: bool = False  # it goes on with the error before it


class TracebackReader:
    def __init__(self, notes: Notebook) -> None:
        self._notes = notes
        self._open: dict[Speaker, _Open] = {}
        self._excused_at: dict[Speaker, int] = {}
        self._titled: dict[int, int] = {}  # the rank that we named for the traceback that starts at a line
        self._chained_at: dict[Speaker, int] = {}
        self._last_errors: dict[Speaker, Speaker] = {}  # by a line's prefix, whom its last error was put down to
        self._logged_at = -9
        self._last_was_harmless = False
        self._unfinished: tuple[Speaker, int] | None = None  # an error whose message may be on the next line

    def read(self, line: Line) -> bool:
        """Returns whether the line is code that the traceback quotes, which must not be taken for a message."""
        text, speaker = line.text, line.speaker
        is_link = ("above" in text or "Original" in text or "(RANK" in text) and _CHAINED.search(text)
        if is_link:
            self._chained_at[speaker] = line.number
        if _HARMLESS.search(text) or (self._last_was_harmless and is_link):
            self._excused_at[speaker] = line.number
        if "unstall" in text and (title := _OUR_TITLE.search(text)):
            self._titled = {line.number + 1: int(title[1])}
        frame = _FRAME.search(text) if "File" in text else _RICH_FRAME.match(text)
        if frame and frame.start() > 8 and _EXCEPTION.match(text):
            frame = None  # the message quotes one
        if ("Traceback" in text and _HEADER.search(text)) or (frame and speaker not in self._open):
            harmless = line.number - self._excused_at.pop(speaker, -9) <= 2
            self._open[speaker] = _Open(self._notes.source(line), harmless, self._titled.get(line.number))
            self._open[speaker].is_chained = line.number - self._chained_at.pop(speaker, -9) <= 2
            self._open[speaker].is_logged = line.number - self._logged_at <= 1
        elif _LOGGED.search(text):
            self._logged_at = line.number
        current = self._open.get(speaker)
        if current and text.startswith(_RICH_EDGES) and not frame:
            current.is_boxed = True
            return True
        if current and frame:
            current.frames.append(frame_at(frame[3], frame[1], frame[2]))
            del current.frames[:-MOST_FRAMES]
            current.statement, current.lines_since_frame = "", 0
            return True
        if current and current.frames and _ends_in_a_warning(current.frames[-1], text):
            del self._open[speaker]
            return False
        if "^" in text or "~" in text or "ErrorE" in text or ": :" in text or text.count("Error") > 1:
            text = _REPEATED.sub(r"\1", _MARKERS.sub("", text) if current or self._unfinished else text)
        raised = _EXCEPTION.match(text)
        if not raised and current and (current.is_boxed or (current.frames and current.lines_since_frame)):
            raised = _ANY_EXCEPTION.match(text)
        self._finish_message(line._replace(text=text), is_new=bool(raised))
        if raised:
            self._close(line._replace(text=text), self._open.pop(speaker, None), raised[1])
        elif current and current.frames and text.strip():
            current.lines_since_frame += 1
            if current.lines_since_frame == 1:
                current.statement = text.strip()[:200]
                return text.startswith(("  ", "\t"))
            if current.lines_since_frame > 12:
                del self._open[speaker]
        return False

    def _finish_message(self, line: Line, is_new: bool) -> None:
        unfinished, self._unfinished = self._unfinished, None
        if unfinished and not is_new and line.number == unfinished[1] + 1:
            error = self._notes.first(unfinished[0], Sign.ERROR)
            if error and error.source.line == unfinished[1]:
                start = error.source.text[:300]
                detail = error.detail.replace(start, f"{start} {line.text.strip().strip(' :')[:200]}", 1)
                self._notes.replace(unfinished[0], Event(Sign.ERROR, error.source, detail))

    def _close(self, line: Line, traceback: _Open | None, name: str) -> None:
        text, notes = line.text.strip(), self._notes
        frames = tuple(reversed(traceback.frames)) if traceback else ()
        self._last_was_harmless = bool(traceback and traceback.harmless) or is_helper(frames)
        is_meeting = any(frame.function in _MEETS_THE_OTHERS for frame in frames) and "NCCL" not in text
        is_communication = any(pattern.search(text) for pattern in (TIMED_OUT, PEER_LOST, _FROM_COMMUNICATION))
        if is_meeting and is_communication:
            notes.event(line.speaker, Sign.NO_RENDEZVOUS, notes.source(line))
        if self._last_was_harmless or _REPORTS_ANOTHER_PROCESS.search(text):
            return
        if is_launcher(frames):
            is_an_answer = is_communication or "CalledProcess" in name or _ENDED_FROM_OUTSIDE.search(text)
            if not (is_an_answer or notes.steps_logged or notes.shows_trouble()):
                notes.job_event(Sign.ERROR, notes.source(line), f"the launcher raised {text[:300]}")
            return
        speaker, source = line.speaker, notes.source(line)
        if traceback and traceback.rank is not None:
            speaker = speaker._replace(rank=traceback.rank)
        if speaker.rank is None and speaker.local_rank is None and speaker.pid is None:
            speaker = speaker._replace(dump=f"the traceback at {notes.file}:{line.number}")
        if _GARBLED.search(text) and ("1EB" in text or any(frame.function in _PASSES_OBJECTS for frame in frames[:4])):
            notes.event(speaker, Sign.SIGNATURE, source, "garbled_object")
            sign = Sign.PEER_LOST
        elif TIMED_OUT.search(text):
            sign = Sign.TIMED_OUT
        elif (is_communication and not _OF_PYTHONS_SOCKETS.search(name)) or _raised_by_a_collective(frames, text):
            sign = Sign.PEER_LOST
        elif _ENDED_FROM_OUTSIDE.search(text):
            sign = Sign.ENDED_BY_LAUNCHER
        else:
            self._error(line, speaker, traceback, name)
            if any(frame.function == "destroy_process_group" for frame in frames):
                notes.event(speaker, Sign.SIGNATURE, source, "abort_failed")
            return
        if frames or name.startswith("torch.") or name == "RuntimeError":
            notes.event(speaker, sign, source)
        if traceback and frames:
            notes.stack(speaker, Stack(frames, traceback.start, statement=traceback.statement))

    def _error(self, line: Line, speaker: Speaker, traceback: _Open | None, name: str) -> None:
        text, notes = line.text.strip(), self._notes
        frames = traceback.frames if traceback else []
        source = notes.source(line)
        detail = text[:300] + (f" at {frames[-1].file}:{frames[-1].line}" if frames else "")
        # Libraries log `ImportError: ...` and carry on, so a bare line must be one that no job survives.
        has_traceback = bool(frames or (traceback and traceback.is_boxed))
        is_fatal = has_traceback or _FATAL_ALONE.search(text) or (notes.awaits(Sign.FINISHED) and "." in name)
        # An actor of Ray's logs what it catches. What it does not catch, the driver prints.
        is_caught = traceback and traceback.is_logged and speaker.rank is None and speaker.pid is not None
        # A batch script checks its environment with `python -c`, and goes on.
        is_a_check = bool(frames) and frames[0].file in ("<string>", "<stdin>") and speaker.rank is None
        is_a_check = is_a_check and not any(frame.function == "spawn_main" for frame in frames)
        if not is_fatal or is_caught or is_a_check:
            notes.doubtful_error(line.speaker, source, detail)
            return
        earlier = self._last_errors.get(line.speaker) if traceback and traceback.is_chained else None
        if earlier is not None and (known := notes.first(earlier, Sign.ERROR)):
            # The cause may be named at either end of a chain, so the error keeps both.
            speaker, root = earlier, known.detail.rpartition(_AFTER)[2]
            notes.replace(speaker, Event(Sign.ERROR, source, f"{detail}{_AFTER}{root}"))
            notes.may_be_caught.discard(speaker)
        self._last_errors[line.speaker] = speaker
        notes.event(speaker, Sign.ERROR, source, detail)
        if not (frames and frames[0].function in _OUTERMOST) and speaker.rank is None:
            notes.may_be_caught.add(speaker)
        self._unfinished = (speaker, line.number) if text.endswith(":") else None


def _ends_in_a_warning(innermost: Frame, text: str) -> bool:
    """NumPy prints a stack like a traceback, and then only warns, from that same line."""
    return "Warning: " in text and f"{innermost.file}:{innermost.line}: " in text


def _raised_by_a_collective(frames: tuple[Frame, ...], text: str) -> bool:
    """Whatever its wording, such an error may be another rank's fault."""
    inside = bool(frames) and frames[0].file.endswith("distributed_c10d.py")
    return inside and text.startswith("RuntimeError") and not (_FATAL_ALONE.search(text) or _MISUSE.search(text))
