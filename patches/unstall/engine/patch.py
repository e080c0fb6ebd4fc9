"""The record that declares a patch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Library:
    package: str
    """The top-level import name."""
    versions: str
    """A PEP 440 range. Suffixes such as `rc0` and `+b850d14` are ignored."""


@dataclass(frozen=True)
class Target:
    path: str
    """`module:function` or `module:Class.member`. The member is a method or a property."""
    wrapper: Callable[..., Any] | None = None
    """Called with the original, then the caller's arguments. None if the patch only relies on this code."""
    fingerprint: str | None = None
    """Needed wherever the patch replaces or relies on the body. See `python -m unstall.engine.fingerprint`."""

    @property
    def module(self) -> str:
        return self.path.partition(":")[0]


@dataclass(frozen=True)
class Patch:
    name: str
    why: str
    """What goes wrong in stock, in one sentence."""
    library: Library
    targets: tuple[Target, ...]
    upstream: str
    """A link to the code concerned."""
    drop_when: str
    requires: tuple["Patch", ...] = ()


@dataclass(frozen=True)
class PatchStatus:
    name: str
    state: Literal["applied", "waiting", "skipped", "off"]
    """`waiting` is for an import; `skipped` does not fit this install; `off` was not asked for."""
    reason: str = ""
