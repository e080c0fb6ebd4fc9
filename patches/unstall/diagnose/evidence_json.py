"""Evidence as JSON and back, so that a saved report can be judged again with more files beside it."""

import dataclasses
import enum
import types
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

from unstall.diagnose.evidence import Evidence, Frame
from unstall.diagnose.inputs import Unreadable

FORMAT = 1
_Frames = tuple[Frame, ...]


def evidence_to_json(evidence: Evidence) -> dict[str, Any]:
    """Each distinct stack is stored once, under `frames`, and is referred to by its index there."""
    table: dict[_Frames, int] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return value.value
        if dataclasses.is_dataclass(value):
            return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if type(value) is tuple:
            return table.setdefault(value, len(table))
        if hasattr(value, "_asdict"):
            return value._asdict()
        return [encode(item) for item in value] if isinstance(value, list) else value

    encoded = encode(evidence)
    return {**encoded, "frames": [[frame._asdict() for frame in frames] for frames in table]}


def evidence_from_report(report: dict[str, Any]) -> Evidence:
    if report.get("format") != FORMAT:
        raise Unreadable(f"is a report of format {report.get('format')!r}, and this unstall reads format {FORMAT}")
    stored = report["evidence"]
    table = [tuple(_decode(frame, Frame, []) for frame in frames) for frames in stored.get("frames", ())]
    return _decode(stored, Evidence, table)


_hints = cache(get_type_hints)


def _decode(value: Any, kind: Any, table: list[_Frames]) -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _decode(value, inner[0], table)
    if origin is tuple:
        return table[value]
    if origin is list:
        return [_decode(item, inner[0], table) for item in value]
    if origin is dict:
        return {key: _decode(item, inner[1], table) for key, item in value.items()}
    if issubclass(kind, enum.Enum):
        return kind(value)
    if kind in (int, str, bool):
        if type(value) is not kind:
            raise TypeError(f"{value!r} is no {kind.__name__}")
        return value
    return kind(**{name: _decode(value[name], hint, table) for name, hint in _hints(kind).items() if name in value})
