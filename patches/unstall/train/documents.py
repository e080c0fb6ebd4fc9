"""Read documents, one to a line, from text or JSON Lines as people really save them."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from unstall.errors import UnstallError

# Anywhere in the name: shards are called train.jsonl.1 or train.jsonl-00000-of-00002.
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(?![a-z])", re.IGNORECASE)
_TEXT_NAME = re.compile(r"\.te?xt(\.gz)?$", re.IGNORECASE)
_JSON_OBJECT = re.compile(r'\s*(\[\s*)?(\{\s*"|[\[{]\s*$)')  # its start, alone or in an array
# Other files in which corpora come: how each begins, what it is, and how to get lines out of it.
_CONTAINERS = (
    (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", "compressed with zstd", "Unpack it with `unzstd`"),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2", "Unpack it with `bunzip2`"),
    (rb"\xfd7zXZ\0", "compressed with xz", "Unpack it with `unxz`"),
    (rb"\x04\x22\x4d\x18", "compressed with lz4", "Unpack it with `unlz4`"),
    (rb"PK\x03\x04", "a zip archive", "Unpack it with `unzip`"),
    (rb"7z\xbc\xaf", "a 7z archive", "Unpack it with `7z x`"),
    (rb"Rar!\x1a\x07", "a RAR archive", "Unpack it with `unrar x`"),
    (rb"\x1f\x8b", "gzipped twice", "Unpack it with `gunzip`"),
    (rb"(?s).{257}ustar(\0|  \0)", "a tar archive", "Unpack it with `tar xf`"),
    (rb"PAR1\x15", "a Parquet table", "Export it as JSON Lines"),
    (rb"ARROW1\0|\xff\xff\xff\xff", "an Arrow table", "Export it as JSON Lines"),
)
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_WIDE_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_UNDECODABLE = "\udcff"  # no valid text holds a lone surrogate, so this one can mark bad bytes
codecs.register_error("unstall.mark", lambda error: (_UNDECODABLE, error.end))


def read_documents(
    path: Path, file_format: str | None = None, json_key: str = "text", on_read: Callable[[int], Any] | None = None
) -> Iterator[str]:
    """`file_format` is `text` or `jsonl`; by default the file's name decides. `on_read` gets counts of bytes read."""
    file_format = file_format or _format_in_name(path.name)
    for number, line in enumerate(_lines(path, on_read), start=1):
        line = line.lstrip("\ufeff").removesuffix("\n")  # joined files have a BOM in the middle too
        try:
            if _UNDECODABLE in line:
                raise ValueError("it is not UTF-8 text. Save the file as UTF-8")
            if "\0" in line:
                raise ValueError("it holds a NUL byte. Remove that, or if the file is not UTF-8 text, save it as UTF-8")
            if not line.strip():
                continue
            if file_format is None and _JSON_OBJECT.match(line):
                if not _JSON_NAME.search(path.name):
                    raise ValueError(
                        "it looks like JSON, and the name does not say. Give --format jsonl or --format text"
                    )
                file_format = "jsonl"
            file_format = file_format or "text"
            text = _json_text(line, json_key) if file_format == "jsonl" else line
        except ValueError as error:
            raise UnstallError(f"{path}, line {number}: {error}.") from None
        if text.strip():
            yield text


def _format_in_name(name: str) -> str | None:
    """None if it names neither, or both, as `wiki.jsonl.txt` does."""
    says_json, says_text = bool(_JSON_NAME.search(name)), bool(_TEXT_NAME.search(name))
    if says_json == says_text:
        return None
    return "jsonl" if says_json else "text"


def _lines(path: Path, on_read: Callable[[int], Any] | None) -> Iterator[str]:
    try:
        with open(path, "rb") as file:
            data: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            for start, what, remedy in _CONTAINERS:
                if re.match(start, data.peek(512)):
                    raise UnstallError(f"{path} is {what}. {remedy} first: only plain and gzipped text is read.")
            encoding = next(
                (name for marks, name in _WIDE_ENCODINGS.items() if data.peek(4).startswith(marks)), "utf-8"
            )
            reported = 0
            for line in io.TextIOWrapper(data, encoding, errors="unstall.mark"):
                yield line
                if on_read and file.seekable():
                    on_read(file.tell() - reported)
                    reported = file.tell()
    except (OSError, EOFError, zlib.error) as error:
        raise UnstallError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _json_text(line: str, key: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        remedy = "Put one object on each line, or give --format text"
        raise ValueError(f"it is not JSON ({error.msg}, column {error.colno}). {remedy}") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply to be read. Remove the line, or its nested field") from None
    if not isinstance(record, dict):
        raise ValueError(f'it is not a JSON object. Write each line as {{"{key}": "..."}}')
    if key not in record:
        raise ValueError(f"it has no string under {key!r}. Its keys are {list(record)}; --json-key chooses one")
    if not isinstance(record[key], str):
        raise ValueError(f"it has no string under {key!r}, but {json.dumps(record[key])[:40]}. Mend or remove the line")
    try:
        record[key].encode()
    except UnicodeEncodeError:
        raise ValueError("its text holds half of a surrogate pair. Remove the stray \\u escape") from None
    return record[key]
