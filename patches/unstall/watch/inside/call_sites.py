"""Finds the line that asked for a collective, and lists it in the record's catalog."""

import sys
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any

from unstall.frames.owner import Owner, is_plumbing, owner_of_frame, package_folders, recorded_path
from unstall.ranks import vote
from unstall.watch.record import CATALOG_BYTES, CATALOG_SIZE, Record

_DEEPEST = 32
_ROOM_FOR_GROUPS = 64 << 10
_MOST_MODULES = 4096  # generated code can bring new ones for ever


class CallSites:
    """Numbers each pair of an operation and a calling line, from 1."""

    def __init__(self, into: Record, catalog_lock: AbstractContextManager[Any]) -> None:
        self._record, self._lock = into, catalog_lock
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._codes: list[CodeType] = []  # keeps their ids from being reused
        self._passed_over: dict[str, bool] = {}

    def find_caller(self, frame: FrameType) -> tuple[FrameType, int]:
        """Return the first frame, from this one outwards, that does more than pass the call on, and its distance."""
        depth, passed_over = 0, self._passed_over
        while depth < _DEEPEST:
            module, outer = frame.f_globals.get("__name__", ""), frame.f_back
            passes = passed_over.get(module)
            if passes is None:
                passes = self._classify(module)
            if not passes or outer is None:
                break
            frame, depth = outer, depth + 1
        return frame, depth

    def number(self, operation: str, caller: tuple[FrameType, int] | None) -> int:
        """`caller` is on the current stack, as `find_caller` returns it. Returns 0 once the catalog is nearly full."""
        place = (operation, id(caller[0].f_code), caller[0].f_lasti, caller[1]) if caller else (operation,)
        if place not in self._numbers and self._record.fields[CATALOG_BYTES] <= CATALOG_SIZE - _ROOM_FOR_GROUPS:
            with self._lock:
                number = len(self._numbers) + 1
                self._record.add("site", number, [operation, self._describe(caller[0]) if caller else []])
                self._numbers.setdefault(place, number)
                if caller:
                    self._codes.append(caller[0].f_code)
        return self._numbers.get(place, 0)

    def _classify(self, module: str) -> bool:
        # No line of the user's lies beyond a framework's loop, or beyond a vote of ours.
        name = str(module)
        passes = is_plumbing(name) and "loops" not in name.split(".") and name != vote.__name__
        if len(self._passed_over) < _MOST_MODULES:
            self._passed_over[module] = passes
        return passes

    def _describe(self, caller: FrameType) -> list[tuple[str, str, int]]:
        """The frames out to `caller`, innermost first. One for each file says enough about how the call came about."""
        folders = package_folders()
        by_file: dict[str, FrameType] = {}
        frame: FrameType | None = sys._getframe()
        while frame and frame is not caller:
            in_torch_distributed = str(frame.f_globals.get("__name__")).startswith("torch.distributed")
            if owner_of_frame(frame) is not Owner.OURS and not in_torch_distributed:
                by_file.setdefault(frame.f_code.co_filename, frame)
            frame = frame.f_back
        by_file.pop(caller.f_code.co_filename, None)
        return [
            (each.f_code.co_name, recorded_path(each.f_code.co_filename, folders), each.f_lineno or 0)
            for each in (*by_file.values(), caller)
        ]
