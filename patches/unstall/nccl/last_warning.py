"""NCCL's last warning, which it keeps even with NCCL_DEBUG unset, and what a completion error in it says."""

import ctypes
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from unstall.nccl.library import loaded_library

# Up to 2.19 "with error 12", then "with status=12", and from 2.28.7 "with status=IBV_WC_RETRY_EXC_ERR(12)".
_COMPLETION = re.compile(r"Got completion from peer ([^\s<]*)(?:<\d+>)? with (?:error |status=(?:\w+\()?)(\d+)")
_DETAILS = (re.compile(r"\bhca (\S+)"), re.compile(r"\blocalGid (\S+)"), re.compile(r"\bremoteGids? ?(\S+)"))


class CompletionError(NamedTuple):
    """A transfer that the network adapter gave up. NCCL never retries one that it has reported in these words."""

    peer: str
    """The address of the peer's socket, which need not be on the adapter that failed."""
    status: int
    """An `ibv_wc_status`."""
    adapter: str
    """This end's, such as mlx5_3. Given from 2.22."""
    local_gid: str
    remote_gid: str
    """Both only on RoCE."""


def completion_error(warning: str) -> CompletionError | None:
    found = _COMPLETION.search(warning)
    if found is None:
        return None
    details = (pattern.search(warning) for pattern in _DETAILS)
    return CompletionError(found[1], int(found[2]), *(detail[1] if detail else "" for detail in details))


def warning_reader() -> Callable[[], bytes | None] | None:
    """Return `ncclGetLastError` of the loaded library. None if torch has NCCL built in, or it is older than 2.13.

    The function takes no lock and touches no driver: it returns a static buffer. So it is called with the GIL held,
    which another thread would otherwise take for milliseconds.
    """
    library = loaded_library("ncclGetLastError")
    if library is None:
        return None
    return partial(ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)(("ncclGetLastError", library)), None)
