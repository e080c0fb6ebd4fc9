"""Decide whether a patch fits the code that is really loaded."""

import sys

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from unstall.engine.binding import Slot
from unstall.engine.fingerprint import fingerprint
from unstall.engine.patch import Library, Patch, Target


def misfit(patch: Patch) -> str | None:
    """Why the patch must be skipped, or None."""
    return _wrong_version(patch.library) or next(filter(None, map(_drift, patch.targets)), None)


def _wrong_version(library: Library) -> str | None:
    found = str(getattr(sys.modules[library.package], "__version__", "of unknown version"))
    try:
        if Version(found).base_version in SpecifierSet(library.versions):
            return None
    except InvalidVersion:
        pass
    return f"{library.package} {found} is outside {library.versions}"


def _drift(target: Target) -> str | None:
    try:
        function = Slot.find(target.path).stock_function()
    except (AttributeError, ImportError):
        return f"{target.path} is missing or is not a plain function"
    try:
        if target.fingerprint and fingerprint(function) != target.fingerprint:
            return f"{target.path} differs from the code that the patch was written for"
    except (OSError, SyntaxError):
        return f"the source of {target.path} cannot be read"
    return None
