"""Declare, check, apply and revert patches. Knows no library."""

from unstall.engine.patch import Library, Patch, PatchStatus, Target
from unstall.engine.patch_set import engine
from unstall.engine.settings import Settings

__all__ = ["Library", "Patch", "PatchStatus", "Settings", "Target", "engine"]
