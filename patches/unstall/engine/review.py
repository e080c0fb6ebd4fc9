"""Find the bodies in this environment that a patch replaces or relies on, and has not been read against."""

import importlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from unstall.engine.chain import stock_function
from unstall.engine.fingerprint import fingerprint
from unstall.engine.fit import loaded_version, version_misfit
from unstall.engine.patch import Patch
from unstall.engine.slot import Slot


@dataclass(frozen=True)
class Body:
    """A target's function, as one release has it."""

    path: str
    release: str
    function: Any

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.function)

    @property
    def source(self) -> str:
        return inspect.getsource(self.function)


def unreviewed_bodies(patches: Sequence[Patch]) -> list[Body]:
    """Each once, though several patches or packages may share it. Imports the libraries."""
    bodies: dict[tuple[str, str], Body] = {}
    for patch in patches:
        for package in patch.library.packages:
            for body in _unreviewed(patch, package):
                bodies.setdefault((body.path, body.fingerprint), body)
    return list(bodies.values())


def _unreviewed(patch: Patch, package: str) -> Iterator[Body]:
    for target in patch.targets:
        if target.fingerprints is None:
            continue
        try:
            importlib.import_module(package)
            function = stock_function(Slot.find(target.path_in(package)))
        except Exception:  # not installed, or gone: `unstall status` says which
            continue
        if not version_misfit(patch, package) and fingerprint(function) not in target.fingerprints | target.cured:
            yield Body(target.path, f"{package} {loaded_version(package)}", function)
