"""Read documents, one to a line, from text or JSON Lines as people really save them."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from unstall.errors import UnstallError

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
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
    is_json = (
        file_format == "jsonl" if file_format else Path(path.name.lower().removesuffix(".gz")).suffix in _JSON_SUFFIXES
    )
    for number, line in enumerate(_lines(path, on_read), start=1):
        line = line.lstrip("\ufeff").removesuffix("\n")  # joined files have a BOM in the middle too
        try:
            if _UNDECODABLE in line or "\0" in line:
                raise ValueError("it is not UTF-8 text. Save the file as UTF-8")
            text = _json_text(line, json_key) if is_json and line.strip() else line
        except ValueError as error:
            raise UnstallError(f"{path}, line {number}: {error}.") from None
        if text.strip():
            yield text


def _lines(path: Path, on_read: Callable[[int], Any] | None) -> Iterator[str]:
    try:
        with open(path, "rb") as file:
            data: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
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
        raise ValueError(f"it is not JSON ({error.msg}, column {error.colno}). Put one object on each line") from None
    if not isinstance(record, dict):
        raise ValueError(f'it is not a JSON object. Write each line as {{"{key}": "..."}}')
    if not isinstance(record.get(key), str):
        raise ValueError(f"it has no string under {key!r}. Its keys are {list(record)}; --json-key chooses one")
    try:
        record[key].encode()
    except UnicodeEncodeError:
        raise ValueError("its text holds half of a surrogate pair. Remove the stray \\u escape") from None
    return record[key]
