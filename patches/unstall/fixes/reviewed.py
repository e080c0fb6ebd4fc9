"""Targets whose bodies matter to a patch. reviewed.json lists each body that has been read against its patch."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from unstall.engine import Target

FILE = Path(__file__).with_suffix(".json")
# Target path -> fingerprint -> the first release in which it was reviewed.
BODIES: dict[str, dict[str, str]] = json.loads(FILE.read_bytes())


def reviewed(
    path: str,
    wrapper: Callable[..., Any] | None = None,
    cured: Iterable[str] = (),
    only_if: Callable[[], bool] | None = None,
) -> Target:
    """`cured` lists the fingerprints of bodies that have been read and found free of the defect."""
    return Target(path, wrapper, frozenset(BODIES.get(path, ())), cured=frozenset(cured), only_if=only_if)
