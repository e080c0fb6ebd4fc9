"""Keeps long NeMo and Lightning training jobs moving. Importing this package changes nothing."""

from unstall.api import apply, revert, status
from unstall.engine import PatchStatus
from unstall.errors import UnstallError

__all__ = ["PatchStatus", "UnstallError", "apply", "revert", "status"]
