"""Read a shared library without loading it, since the first libnccl to be loaded is the one that torch gets.

Not pyelftools: this runs from a bare checkout, in containers that lack it.
"""

import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from unstall.errors import UnstallError

_MAGIC = b"\x7fELF\x02\x01"  # 64-bit and little-endian, as on every platform that NCCL runs on
_DT_NEEDED, _DT_SONAME = 1, 14


class _Section(NamedTuple):
    name: int
    start: int
    size: int
    link: int


class SharedLibrary:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with open(path, "rb") as file:
                if file.read(len(_MAGIC)) != _MAGIC:
                    raise UnstallError(f"{path} is not a 64-bit Linux shared library.")
                self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            table, entry_size, count, names = struct.unpack_from("<Q10xHHH", self._bytes, 40)
            self._sections = [
                _Section(*struct.unpack_from("<I20xQQI", self._bytes, table + index * entry_size))
                for index in range(count)
            ]
            self._named = {self._string(self._sections[names], section.name): section for section in self._sections}
        except OSError as error:
            raise UnstallError(f"cannot read {path}: {error.strerror}.") from None
        except (struct.error, IndexError, OverflowError):
            raise UnstallError(f"{path} is cut short or damaged. Copy or download it again.") from None

    def soname(self) -> str | None:
        return next(self._dynamic(_DT_SONAME), None)

    def needed(self) -> list[str]:
        return list(self._dynamic(_DT_NEEDED))

    def imports(self) -> set[str]:
        return set(self._symbols(".dynsym", defined=False))

    def exports(self) -> set[str]:
        return set(self._symbols(".dynsym", defined=True))

    def offsets(self) -> dict[str, int]:
        """Where each symbol lies, hidden ones included. Empty if the library is stripped."""
        return self._symbols(".symtab", defined=True)

    def find_constant(self, pattern: bytes) -> re.Match[bytes] | None:
        section = self._named.get(".rodata")
        return re.compile(pattern).search(self._bytes, section.start, section.start + section.size) if section else None

    def _string(self, table: _Section, offset: int) -> str:
        start = table.start + offset
        return self._bytes[start : self._bytes.find(b"\0", start)].decode(errors="replace")

    def _rows(self, name: str, layout: str) -> Iterator[tuple[_Section, tuple[int, ...]]]:
        if section := self._named.get(name):
            for row in struct.iter_unpack(layout, self._bytes[section.start : section.start + section.size]):
                yield self._sections[section.link], row

    def _dynamic(self, wanted: int) -> Iterator[str]:
        return (
            self._string(strings, value) for strings, (tag, value) in self._rows(".dynamic", "<qQ") if tag == wanted
        )

    def _symbols(self, table: str, defined: bool) -> dict[str, int]:
        rows = self._rows(table, "<I2xHQ8x")
        return {self._string(strings, name): at for strings, (name, home, at) in rows if name and bool(home) == defined}
