"""Switch the patches on and off in this process."""

from collections.abc import Iterable

from unstall.engine import PatchStatus, Settings, engine
from unstall.fixes import PATCHES


def apply(*, skip: Iterable[str] = (), only: Iterable[str] | None = None, vote_lag: int = 1) -> list[PatchStatus]:
    """Patch the libraries that are loaded now, and the others when they are imported. Call it before `fit`.

    `skip` leaves patches out. `only` applies just those named and what they need, and raises if one does not fit.
    `vote_lag=0` reads each stop vote at once, at the price of a host sync. `UNSTALL=off` and `UNSTALL_SKIP` beat
    these arguments. Calling it again with the same arguments does nothing.
    """
    engine.apply(PATCHES, Settings.choose(PATCHES, skip, only, vote_lag))
    return status()


def revert() -> None:
    """Go back to stock behaviour. Call it outside `fit`."""
    engine.revert()


def status() -> list[PatchStatus]:
    """Each patch's state, and the reason if it is not applied."""
    return [engine.status(patch) for patch in PATCHES]
