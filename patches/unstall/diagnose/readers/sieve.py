"""Picks the few lines of a large log that are worth parsing, without running Python code for each line.

Lines that differ only in their numbers have one shape. A log has few shapes, so each is searched once for cues, and
set operations do the rest.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import compress

from unstall.diagnose.readers.cues import ESSENTIAL, OTHERS, cues_in
from unstall.diagnose.readers.progress import PROGRESS

READ_IN_FULL_BYTES = 2 << 20
_NEIGHBOURS = 3  # lines kept on each side: the rest of a wrapped line, a dump's title
_LAST_LINES = 60  # of a file, which say how the job ended in words of any kind
_MOST_SHAPES_BYTES = 24 << 20
_MOST_REPEATS = 20_000
_UNSHAPED_BLOCKS = 16
_PIECE = 2000
_MOST_PIECES = 30
_HEX_DIGITS = b"0123456789abcdef"


class Sieve:
    def __init__(self, read_in_full: int = READ_IN_FULL_BYTES) -> None:
        self.dropped_repeats = False
        self._allowance = read_in_full
        self._cues = ESSENTIAL + OTHERS
        self._judged: set[bytes] = set()
        self._judged_bytes = 0
        self._blocks_left_unshaped = 0
        self._wanted: dict[bytes, bytes] = {}  # by shape, its cue
        self._repeats: Counter[bytes] = Counter()
        self._new_shapes: Counter[bytes] = Counter()

    def select(self, block: bytes, is_last: bool) -> list[tuple[int, bytes]]:
        """Lines with their index in the block."""
        lines = block.removesuffix(b"\n").split(b"\n")
        self._allowance -= len(block)
        kept: Iterable[int] = range(len(lines))
        if self._allowance < 0 and len(lines) > 1:
            ending = range(len(lines))[-_LAST_LINES:] if is_last else ()
            kept = sorted({*_around(self._hits(block, lines), _NEIGHBOURS, len(lines)), *_last_steps(lines), *ending})
        return [(index, self._shortened(lines[index])) for index in kept]

    def _hits(self, block: bytes, lines: list[bytes]) -> list[int]:
        if self._blocks_left_unshaped > 0:
            self._blocks_left_unshaped -= 1
            if not cues_in([block], self._cues):
                return []
            self._blocks_left_unshaped = 0
        shapes = block.translate(None, _HEX_DIGITS).split(b"\n")[: len(lines)]
        distinct = set(shapes)
        if self._judged_bytes > _MOST_SHAPES_BYTES:
            self._judged, self._wanted, self._judged_bytes = set(), {}, 0
        if new := distinct - self._judged:
            example = dict(zip(shapes, lines, strict=True))
            found = cues_in(map(example.__getitem__, new), self._cues)
            self._wanted.update((line.translate(None, _HEX_DIGITS), cue) for line, cue in found.items())
            self._new_shapes.update(found.values())
            if not found and len(new) > len(lines) / 2:  # free text, where shapes save nothing
                self._blocks_left_unshaped = _UNSHAPED_BLOCKS
            self._judged |= new
            self._judged_bytes += sum(map(len, new)) + 100 * len(new)
        if self._wanted.keys().isdisjoint(distinct):
            return []
        hits = list(compress(range(len(lines)), map(self._wanted.__contains__, shapes)))
        self._retire_floods(Counter(map(shapes.__getitem__, hits)))
        return hits

    def _retire_floods(self, counts: Counter[bytes]) -> None:
        for shape, count in counts.items():
            if count > 1 and self._wanted[shape] not in ESSENTIAL:
                self._repeats[shape] += count
                if self._repeats[shape] > _MOST_REPEATS:
                    del self._wanted[shape]
                    self.dropped_repeats = True
        for cue, count in self._new_shapes.items():
            if count > _MOST_REPEATS and cue in self._cues and cue not in ESSENTIAL:
                self._cues.remove(cue)
                self.dropped_repeats = True

    def _shortened(self, line: bytes) -> bytes:
        """The two ends of an enormous line, and the parts near a cue. A carriage return stands for each gap."""
        if len(line) <= _MOST_PIECES * _PIECE:
            return line
        shapes = set(line.translate(None, _HEX_DIGITS).split(b"\r")[1:-1])
        cues = self._cues
        if shapes and len(shapes) < 100 and not (shapes - self._judged or shapes & self._wanted.keys()):
            cues = []  # a progress bar that has been redrawn for hours
        elif len(shapes) < 100:
            self._hits(line.replace(b"\r", b"\n"), line.split(b"\r"))
        count = len(line) // _PIECE + 1
        places = (at // _PIECE for cue in cues if (at := line.rfind(cue)) >= 0)
        kept = sorted(_around([0, count - 1, *sorted(set(places))[-_MOST_PIECES:]], 1, count))
        return b"".join(b"\r" * (n > 0 and n - 1 not in kept) + line[n * _PIECE : (n + 1) * _PIECE] for n in kept)


def _around(indices: list[int], reach: int, count: int) -> set[int]:
    return {near for index in indices for near in range(max(index - reach, 0), min(index + reach + 1, count))}


def _last_steps(lines: list[bytes]) -> set[int]:
    """The block's last progress lines, which show that the job outlived what came before."""
    found: dict[str, int] = {}
    last = len(lines) - 1
    for index in (*range(last, max(last - 20, -1), -1), *range(last, -1, -max(1, last // 60))):
        if match := PROGRESS.search(lines[index][-400:].decode(errors="replace")):
            found.setdefault(match[0], index)
            if len(found) == 3:
                break
    return set(found.values())
