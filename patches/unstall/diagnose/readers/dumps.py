"""Stack dumps in text: py-spy, faulthandler and gdb, whole or pasted without headers and indentation."""

import re
from dataclasses import dataclass, field

from unstall.diagnose.evidence import Frame, Sign, Stack
from unstall.diagnose.known_failures import signatures_in
from unstall.diagnose.readers.lines import Line, spaced
from unstall.diagnose.readers.notebook import Notebook
from unstall.diagnose.readers.prefixes import Speaker
from unstall.diagnose.readers.threads import Thread, frame_at, is_no_rank, py_spy_state
from unstall.diagnose.readers.titles import Title, title_in
from unstall.frames import faulthandler_text
from unstall.frames.capture import MOST_FRAMES
from unstall.frames.frame import shared

_PY_SPY_PYTHON = re.compile(r"\s*([\w.<>*]{0,300}) ?\(([^()]{1,400}(?:\.py|>)|):(\d{1,9})\)\s*$")
_EATEN = "<unnamed>"  # Markdown takes <module>, <lambda> and <string> for tags
_JSON_FIELD = re.compile(
    r'"(pid|thread_id|thread_name|active|owns_gil|name|filename|short_filename|line)": ?(?:"([^"]{0,500})"|(\w{1,20}))'
)
_PY_SPY_NATIVE = re.compile(
    r"\s*([\w(~].{0,3000}?) ?"
    r"\(([\w.+/-]{1,200}(?:\.so[\d.]{0,20}|\.(?:cc?|cpp|h|cu|pyx))|python[\d.]{0,6})(?::(\d{1,9}))?\)\s*$"
)
_FAULTHANDLER = spaced(faulthandler_text.FRAME)
_GDB = re.compile(r"\s*#(\d{1,4})\s+(?:0x[\da-f]{1,16}\s*in\s*)?(\S.*)")
_GDB_PLACE = re.compile(r"\)\s*(?:const\s*)?(?:from|at)\s*(?:target:)?(\S{1,400}?)(?::(\d{1,9}))?\s*$")
_PROCESS = re.compile(r"\s*Process (\d{1,9}):")
_THREAD = spaced(
    r"(?:Current t|T)hread (?:0x[\dA-Fa-f]{1,16}|(?P<id>\d{1,20})) (?:\[[^\]]{0,80}\] )?\("
    r'(?:(?P<state>idle|active(?:\+gil)?)\)(?:: "(?P<name>[^"]{0,200})")?'
    r"|most recent|(?:Thread 0x[\da-f]+ \()?LWP (?P<lwp>\d{1,9}))"
)
_TIMER = re.compile(r"Timeout \(\d+:\d\d:[\d.]+\)!")
_PY_BT = "Traceback (most recent call first)"
_PY_BT_FRAME = spaced(r'File "([^"]{1,500})", line (\d{1,9}), in (\S{1,200})')
_LOCALS = re.compile(r"\s*(?:Arguments|Locals):\s*$")


@dataclass
class _Dump:
    speaker: Speaker
    ranks: tuple[int, ...]
    on_a_timer: bool = False
    has_header: bool = False
    is_json: bool = False
    is_py_bt: bool = False  # gdb's Python stack, whose frames look like a traceback's
    threads: list[Thread] = field(default_factory=list)
    thread_open: bool = False
    last_frame_line: int = 0
    last_gdb_number: int | None = None
    spacing: int = 0  # the fewest lines from one frame to the next: 2 in a double-spaced paste


def note_threads(threads: list[Thread], speakers: list[Speaker], notes: Notebook, on_a_timer: bool = False) -> None:
    chosen = max(threads, key=Thread.claim, default=None)
    if chosen is None or is_no_rank(tuple(chosen.frames)):
        return
    for speaker in speakers:
        if chosen.claim():
            notes.stack(speaker, Stack(shared(tuple(chosen.frames)), chosen.source, chosen.state), on_a_timer)
        for thread in threads:
            for signature in signatures_in(tuple(thread.frames)):
                notes.event(speaker, Sign.SIGNATURE, thread.source, signature)


class DumpReader:
    def __init__(self, notes: Notebook) -> None:
        self._notes = notes
        self._open: dict[Speaker, _Dump] = {}  # ranks that dump at once interleave their lines
        self._title = Title()
        self._title_age = 0
        self._blank_line = 0
        self._locals_indent: int | None = None
        self._json: dict[str, str] = {}  # the latest value of each field of py-spy's JSON

    def read(self, line: Line) -> bool:
        """Returns whether the line belongs to a dump."""
        text = line.text
        if not text.strip():
            self._blank_line = line.number
            return True
        if self._in_locals(text) or ('":' in text and self._read_json(line)):
            return True
        if frame := _frame(text):
            self._add(line, frame)
        elif _PY_BT in text:
            self._py_bt(line)
        elif ", in" in text and (dump := self._open.get(line.speaker)) and dump.is_py_bt and dump.thread_open:
            if quoted := _PY_BT_FRAME.search(text):
                self._add(line, frame_at(quoted[3], quoted[1], quoted[2]))
        elif process := _PROCESS.match(text):
            self._begin(line, int(process[1])).has_header = True
        elif "hread" in text and (header := _THREAD.search(text)):
            self._thread(line, header)
        elif "Timeout" in text and _TIMER.search(text):
            self._begin(line).on_a_timer = True
        else:
            self._other(line)
            return False
        return True

    def close(self) -> None:
        for speaker in list(self._open):
            self._end(speaker)

    def _in_locals(self, text: str) -> bool:
        """py-spy's --locals can hold secrets, and anything that looks like a message."""
        indent = len(text) - len(text.lstrip())
        if _LOCALS.match(text) and self._open:
            self._locals_indent = indent
        elif self._locals_indent is not None and (indent < self._locals_indent or not re.match(r"\s*\w+: ", text)):
            self._locals_indent = None
        return self._locals_indent is not None

    def _read_json(self, line: Line) -> bool:
        """`py-spy dump --json` among other output. It is read field by field, since it may be cut short."""
        values, dump = self._json, self._open.get(line.speaker)
        fields = _JSON_FIELD.findall(line.text)
        for key, quoted, bare in fields:
            values[key] = quoted or ("" if bare == "null" else bare)
            if key == "thread_id" and values.get("pid", "").isdecimal():
                pid = int(values.pop("pid"))
                if dump is None or not dump.is_json or dump.speaker.pid != pid:
                    dump = self._begin(line, pid)
                    dump.is_json = dump.has_header = True
                dump.threads = [*dump.threads[-500:], Thread(self._notes.source(line), "unnamed")]
            elif dump is None or not dump.is_json:
                continue
            elif key == "thread_name":
                dump.threads[-1].name = values[key] or "unnamed"
            elif key == "owns_gil":
                dump.threads[-1].state = py_spy_state(values.get("active") == "true", bare == "true")
            elif key == "line" and bare.isdecimal() and len(dump.threads[-1].frames) < MOST_FRAMES:
                file = values.pop("short_filename", "") or values.get("filename", "")
                dump.threads[-1].frames.append(frame_at(values.get("name", ""), file, bare))
        return bool(dump and dump.is_json and line.text.lstrip(" [{").startswith('"'))

    def _other(self, line: Line) -> None:
        text = line.text
        if (title := title_in(text)) is not None:
            self._end(line.speaker)
            self._title, self._title_age = title, 0
            return
        if not text.lstrip().startswith(
            ("[New ", "[Thread ", "Using host", "warning:", "0x", "```", "$ ", "{", '"pid"', "[{", "[ {")
        ):
            self._title_age += 1
        if dump := self._open.get(line.speaker):
            is_over = dump.on_a_timer and dump.threads and dump.threads[-1].frames
            if is_over or text.startswith(("[Inferior", "Fatal Python", "Extension modules")):
                self._end(line.speaker)
            elif text.startswith("```") or not (dump.has_header or text[0].isspace() or text.strip() == "..."):
                dump.thread_open = False

    def _begin(self, line: Line, pid: int | None = None) -> _Dump:
        self._end(line.speaker)
        (ranks, host), self._title = self._title if self._title_age <= 2 else Title(), Title()
        place = f"{self._notes.file}:{line.number}"
        speaker = line.speaker._replace(host=host or line.speaker.host, pid=pid or line.speaker.pid)
        dump = _Dump(speaker._replace(dump=f"process {pid} at {place}" if pid else f"the stack at {place}"), ranks)
        self._open[line.speaker] = dump
        return dump

    def _py_bt(self, line: Line) -> None:
        dump = self._open.get(line.speaker)
        if not (dump and dump.threads and not dump.threads[-1].frames):  # unless `thread apply` printed a header
            before, dump = dump, self._begin(line)
            if before and not any(frame.is_python for thread in before.threads for frame in thread.frames):
                dump.speaker, dump.ranks = before.speaker, before.ranks  # it follows `bt` on the same process
            dump.threads.append(Thread(self._notes.source(line)))
        dump.is_py_bt = dump.thread_open = True

    def _thread(self, line: Line, header: re.Match[str]) -> None:
        dump = self._open.get(line.speaker)
        if dump is None or self._is_whole(dump, header):
            dump = self._begin(line)
        name = header["name"] or ("unnamed" if header["state"] and dump.has_header else "")
        if header["lwp"]:
            name = "MainThread" if header["id"] == "1" else "unnamed"
            if header["id"] == "1":
                dump.speaker = dump.speaker._replace(pid=int(header["lwp"]))
        elif name == "MainThread" and header["id"] and dump.speaker.pid is None:
            dump.speaker = dump.speaker._replace(pid=int(header["id"]))
        dump.threads = dump.threads[-500:]
        dump.threads.append(Thread(self._notes.source(line), name, header["state"] or ""))
        dump.thread_open = True

    @staticmethod
    def _is_whole(dump: _Dump, header: re.Match[str]) -> bool:
        """py-spy prints the main thread first. faulthandler, gdb and a py-spy too old to name it print it last."""
        if dump.has_header:
            return not header["state"]  # another tool's thread
        if header["name"]:
            return header["name"] == "MainThread" and bool(dump.threads)
        return bool(dump.threads) and dump.threads[-1].is_surely_main()

    def _add(self, line: Line, frame: Frame) -> None:
        dump = self._open.get(line.speaker)
        gdb = _GDB.match(line.text)
        if dump and gdb and dump.last_gdb_number is not None and int(gdb[1]) > dump.last_gdb_number:
            dump.thread_open = True  # whatever came between was the rest of a long frame
        if dump is None or not dump.thread_open or self._starts_another(dump, line, frame):
            dump = dump if dump and not dump.threads else self._begin(line)
            dump.threads.append(Thread(self._notes.source(line)))
            dump.thread_open = True
        frames = dump.threads[-1].frames
        if frames:
            gap = line.number - dump.last_frame_line
            dump.spacing = min(dump.spacing or gap, gap)
        dump.last_frame_line, dump.last_gdb_number = line.number, int(gdb[1]) if gdb else None
        if len(frames) < MOST_FRAMES:
            frames.append(frame)

    def _starts_another(self, dump: _Dump, line: Line, frame: Frame) -> bool:
        frames = dump.threads[-1].frames
        if not frames:
            return False
        if line.text.lstrip().startswith("#"):
            return line.text.lstrip().startswith("#0 ")
        if frames[-1].function == _EATEN and frame == frames[0]:
            return True
        below_a_module = frame.function.startswith(("_call_with", "_run_code", "_launch")) or not frame.is_python
        if dump.has_header:  # other output can fall within a dump, so only a gap after its last frame ends it
            return frames[-1].function == "<module>" and not below_a_module and line.number > dump.last_frame_line + 1
        after_a_gap = self._blank_line > dump.last_frame_line and dump.spacing == 1
        return after_a_gap or (frames[-1].function == "<module>" and not below_a_module)

    def _end(self, speaker: Speaker) -> None:
        dump = self._open.pop(speaker, None)
        if dump and not _is_a_stray_line(dump):
            speakers = [dump.speaker._replace(rank=rank) for rank in dump.ranks] or [dump.speaker]
            note_threads(dump.threads, speakers, self._notes, dump.on_a_timer)


def _is_a_stray_line(dump: _Dump) -> bool:
    """A message can end as a frame does, in `(file.py:12)`. Nothing else marks it as a stack."""
    has_marks = dump.has_header or dump.on_a_timer or dump.ranks or dump.last_gdb_number is not None
    only = dump.threads[0] if len(dump.threads) == 1 else None
    return not has_marks and only is not None and len(only.frames) == 1 and "hread" not in only.source.text


def _frame(text: str) -> Frame | None:
    if "#" in text and (match := _GDB.match(text)) and "(" in match[2]:
        place = _GDB_PLACE.search(text)
        function = match[2].replace("(anonymous namespace)::", "").partition("(")[0]  # arguments can hold secrets
        return frame_at(function, place[1].rpartition("/")[2] if place else "", place[2] if place else 0)
    if text.rstrip().endswith(")"):
        if match := _PY_SPY_PYTHON.match(text):
            return frame_at(match[1].replace("**", "__") or _EATEN, match[2] or _EATEN, match[3])
        if (match := _PY_SPY_NATIVE.match(text)) and ": " not in text and "NCCL " not in text:
            return frame_at(match[1], match[2], match[3])
    if "File" in text and (match := _FAULTHANDLER.search(text)):
        return frame_at(match[3], match[1], match[2].strip("?"))
    return None
