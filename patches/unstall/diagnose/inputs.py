"""Turns paths into streams of bytes, and text in any usual encoding into blocks of whole UTF-8 lines."""

import codecs
import gzip
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from unstall.errors import UnstallError

STANDARD_INPUT = "-"
BLOCK_BYTES = 1 << 20
LONGEST_LINE = 1 << 16
_MOST_NOT_TEXT = 256 << 20
_ARCHIVES = {b"PK\x03\x04": "zip", b"BZh9": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])


class Unreadable(UnstallError):
    """One file is of no use. The others may still be."""


def files_under(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    found: dict[str, str] = {}
    for given in (os.fspath(path) for path in paths):
        if given == STANDARD_INPUT:
            found[given] = given
        elif os.path.isdir(given):
            inside = sorted(_walk(given))
            if not inside:
                raise UnstallError(f"{given} is a folder with no files in it")
            found.update((os.path.realpath(file), file) for file in inside)
        elif os.path.exists(given):
            found[os.path.realpath(given)] = given
        else:
            raise UnstallError(f"{given} does not exist")
    return list(found.values())


def _walk(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        # A run's folder also holds its code and configs, whose strings are not events. A FIFO would block.
        files = (Path(parent, name) for name in names if not name.startswith("."))
        yield from (str(file) for file in files if file.is_file() and file.suffix not in (".py", ".pyc", ".ipynb"))


def total_size(files: list[str]) -> int | None:
    return sum(map(os.path.getsize, files)) if all(map(os.path.isfile, files)) else None


class Stream:
    """Bytes that can be looked at before they are read, even from a pipe."""

    def __init__(self, raw: IO[bytes] | gzip.GzipFile, on_read: Callable[[int], Any] = int) -> None:
        self._read = raw.read1 if isinstance(raw, gzip.GzipFile) else raw.read
        self._on_read = on_read
        self.cut_short = False
        self._ahead = b""
        self.head = self._ahead = self.read(1 << 13)

    def read(self, size: int) -> bytes:
        parts, self._ahead = [self._ahead[:size]], self._ahead[size:]
        size -= len(parts[0])
        try:
            while size > 0 and not self.cut_short and (part := self._read(min(size, BLOCK_BYTES))):
                parts.append(part)
                size -= len(part)
                self._on_read(len(part))
        except (EOFError, zlib.error, gzip.BadGzipFile):  # a job killed while compressing leaves half a file
            self.cut_short = True
        return b"".join(parts)

    def put_back(self, data: bytes) -> None:
        self._ahead = data + self._ahead


@contextmanager
def opened(file: str, on_read: Callable[[int], Any]) -> Iterator[Stream]:
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if file == STANDARD_INPUT else stack.enter_context(open(file, "rb"))
            stream = Stream(raw, on_read)
            if stream.head.startswith(b"\x1f\x8b"):
                stream = Stream(gzip.GzipFile(fileobj=stream, mode="rb"))  # type: ignore[call-overload]
            if not stream.head:
                raise Unreadable("is a damaged gzip file" if stream.cut_short else "is empty")
            yield stream
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror or error}") from None


def encoding_of(head: bytes) -> str:
    for magic, name in _ARCHIVES.items():
        if head.startswith(magic):
            raise Unreadable(f"is a {name} file: unpack it first")
    if head[257:262] == b"ustar":
        raise Unreadable("is a tar file: unpack it first")
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 40:
        return "utf-16-be" if even > odd else "utf-16-le"
    if _is_binary(head):
        raise Unreadable("is a binary file, and no flight-recorder dump")
    return "utf-8"


def _is_binary(sample: bytes) -> bool:
    """Runs of NUL are no sign of a binary file: NFS leaves them in logs that several nodes append to."""
    rest = sample.replace(b"\0", b"")
    return (len(rest) - len(rest.translate(None, _CONTROL_BYTES))) * 25 > len(rest)


def _without_holes(stream: Stream) -> Iterator[bytes]:
    """Passes over blocks of NUL, and refuses a file that has nothing else or that turns into binary data."""
    has_text, not_text = False, 0
    while data := stream.read(BLOCK_BYTES):
        is_hole = data == bytes(len(data))
        if not (is_hole or (has_text and len(data) == BLOCK_BYTES and _is_binary(data[::128]))):
            has_text, not_text = True, 0
            yield data
        elif not (is_hole and has_text):
            not_text += len(data)
        if not_text > _MOST_NOT_TEXT:
            break
    if not has_text or not_text > _MOST_NOT_TEXT:
        raise Unreadable("is not text: it holds only NUL bytes" if not has_text else "turns into binary data")


def blocks(stream: Stream) -> Iterator[bytes]:
    """Each block ends at the end of a line, unless the line is longer than LONGEST_LINE."""
    encoding = encoding_of(stream.head)
    decoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)("replace")
    rest = b""
    for data in _without_holes(stream):
        data = rest + (decoder.decode(data).encode(errors="replace") if decoder else data)
        end = data.rfind(b"\n") + 1
        if len(data) - end > LONGEST_LINE:
            end = len(data) - 1024  # the tail may be the start of a message glued to the line
        rest = data[end:]
        if end:
            yield data[:end]
    if rest:
        yield rest
