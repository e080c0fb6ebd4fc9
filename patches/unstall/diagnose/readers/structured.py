"""Files that are data and not text: flight-recorder dumps, py-spy's JSON and our own report.json."""

import io
import json
import pickletools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pickle import Unpickler
from typing import Any, NoReturn

from unstall.diagnose.evidence import Frame, Source
from unstall.diagnose.evidence_json import evidence_from_report
from unstall.diagnose.inputs import Stream, Unreadable, blocks
from unstall.diagnose.readers.dumps import note_threads
from unstall.diagnose.readers.flight_recorder import read_flight_recorder
from unstall.diagnose.readers.notebook import Notebook
from unstall.diagnose.readers.prefixes import Speaker, speaker_of_file
from unstall.diagnose.readers.threads import Thread, frame_at, py_spy_state
from unstall.frames.capture import MOST_FRAMES

LARGEST_BYTES = 64 << 20
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_FLIGHT_RECORDER_KEY = re.compile(rb"entries|pg_config|pg_status|record_id|nccl_comm_state|profiling_name")
_OUR_JSON = re.compile(
    rb'\s*[\[{][\s\S]*"(?:os_thread_id|owns_gil|suspect_ranks|pg_config|pg_status|profiling_name|nccl_comm_state)"'
)
_RUNS_CODE = {"GLOBAL", "STACK_GLOBAL", "REDUCE", "BUILD", "INST", "OBJ", "NEWOBJ", "NEWOBJ_EX", "EXT1", "EXT2", "EXT4"}


class _PlainData(Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise Unreadable("is a pickle that would run code, so no flight-recorder dump")


def read_structured(file: str, stream: Stream) -> Notebook | None:
    """Returns None, with the stream unread, if the file is text."""
    head = stream.head
    if _PICKLE.match(head):
        if not _FLIGHT_RECORDER_KEY.search(head):
            raise Unreadable("is a pickle, and no flight-recorder dump")
        with _malformed("flight-recorder dump"):
            return read_flight_recorder(file, _unpickle(_whole(stream)))
    if not _OUR_JSON.match(head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")):
        return None
    data = _whole(stream)
    stream.put_back(data)
    text = b"".join(blocks(stream)).decode(errors="replace").lstrip("\ufeff")
    if not re.match(r'\s*(?:\[\s*)?\{\s*"', text):
        stream.put_back(data)
        return None
    with _malformed("JSON dump or report"):
        return _read_json(file, list(_documents(text)))


@contextmanager
def _malformed(what: str) -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:  # damaged data can fail in any way that a parser or a look-up can
        raise Unreadable(f"is a damaged {what} ({type(error).__name__}: {str(error)[:100]})") from None


def _whole(stream: Stream) -> bytes:
    data = stream.read(LARGEST_BYTES + 1)
    if len(data) > LARGEST_BYTES:
        raise Unreadable(f"is a dump of more than {LARGEST_BYTES >> 20} MB")
    return data


def _unpickle(data: bytes) -> Any:
    # Refusing classes is what stops code. The scan also stops a forged length or memo index from taking all memory.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name in _RUNS_CODE:
            raise Unreadable("is a pickle that would run code, so no flight-recorder dump")
        if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
            raise ValueError("a memo index is out of range")
    return _PlainData(io.BytesIO(data)).load()


def _documents(text: str) -> Iterator[Any]:
    """A loop over processes leaves several in one file."""
    decoder, text, end = json.JSONDecoder(), text.strip(), 0
    while end < len(text):
        document, end = decoder.raw_decode(text, end)
        yield document
        while end < len(text) and text[end].isspace():
            end += 1


def _read_json(file: str, documents: list[Any]) -> Notebook:
    first = documents[0]
    if isinstance(first, dict) and "suspect_ranks" not in first:
        return read_flight_recorder(file, first)
    notes = Notebook(file, speaker_of_file(file))
    if isinstance(first, dict):
        notes.job = evidence_from_report(first)
        return notes
    for index, document in enumerate(documents):
        threads: dict[int, list[Thread]] = {}
        for thread in document:
            state = py_spy_state(thread["active"], thread["owns_gil"])
            frames = [_py_spy_frame(frame) for frame in thread["frames"][:MOST_FRAMES]]
            found = Thread(Source(file), str(thread["thread_name"] or "unnamed"), state, frames)
            threads.setdefault(int(thread["pid"]), []).append(found)
        for pid, of_process in threads.items():
            note_threads(of_process, [Speaker(pid=pid, dump=f"process {pid} in dump {index + 1} of {file}")], notes)
    return notes


def _py_spy_frame(frame: dict[str, Any]) -> Frame:
    return frame_at(str(frame["name"]), str(frame["short_filename"] or frame["filename"]), frame["line"])
