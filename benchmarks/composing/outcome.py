"""What came of a program, and how the patched outcome differs from stock's."""

import re
from dataclasses import dataclass
from itertools import zip_longest

# A verdict's line, and a line of the C++ stack that torch prints with a warning about its store.
_ALARMS = ("confidence)", "frame #")
_ERROR_LINE = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Disagree)\b.*)", re.MULTILINE)


@dataclass
class Outcome:
    """What the ranks of one program did, on one side."""

    statuses: list[int | None]
    """None for a rank that hung."""
    notes: list[list[str]]
    """By rank."""
    files: list[str]
    """All that the program's folder holds afterwards. A report would be among them."""
    output: str
    left_a_process: bool = False

    @property
    def is_healthy(self) -> bool:
        return set(self.statuses) == {0} and not self.left_a_process

    @property
    def ending(self) -> str:
        errors = list(dict.fromkeys(_ERROR_LINE.findall(self.output)))
        return "\n    ".join([f"exit statuses {self.statuses}", *errors[:3]])


def differences(stock: Outcome, patched: Outcome) -> list[str]:
    """Of a program that is healthy in stock. For each rank, only the first value that differs."""
    if stock.statuses != patched.statuses:
        return [patched.ending]
    found = ["a process outlived the job"] if patched.left_a_process else []
    for rank, both in enumerate(zip(stock.notes, patched.notes, strict=True)):
        for expected, actual in zip_longest(*both, fillvalue="nothing more"):
            if expected != actual:
                found.append(f"rank {rank} saw\n    {actual}\n  and in stock\n    {expected}")
                break
    if stock.files != patched.files:
        found.append(f"files on one side only: {', '.join(sorted(set(stock.files) ^ set(patched.files)))}")
    found += [f"it printed {alarm!r}" for alarm in _ALARMS if alarm in patched.output and alarm not in stock.output]
    return found
