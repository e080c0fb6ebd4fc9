"""An exception as plain data, and whether it is the rank's own or only shows a peer's or the network's trouble."""

import re
from typing import Any

from unstall.errors import RanksDisagree
from unstall.watch.stacks import frames_of_traceback

_COMMUNICATION = re.compile(
    r"gloo/transport|\bNCCL (?:[Ee]rror|communicator)|\bnccl\w+Error|WorkNCCL|\[c10d\]|TCPStore|monitoredBarrier"
)
# An object store's client says these too, so they count only if they come from torch or from us.
_ANY_SOCKET = re.compile(
    r"(?i)socket timeout|connection (?:closed|reset)|broken pipe|failed to recv|wait timeout after"
)
_TALKS_TO_PEERS = re.compile(r"/torch/(?:distributed|autograd|nn/parallel)/|/unstall/(?:fixes|watch|device)/")
_OWN = re.compile(r"out of memory|DataLoader worker")


def describe(error: BaseException) -> dict[str, Any]:
    types, frames = [kind.__name__ for kind in type(error).__mro__], frames_of_traceback(error.__traceback__)
    message = _message(error)
    note = {"types": types, "message": message, "frames": frames, "is_symptom": _is_symptom(error)}
    if isinstance(error, RanksDisagree):
        note |= {"kind": error.kind, "suspects": error.suspect_ranks}
    return note


def chain(error: BaseException | None) -> list[BaseException]:
    """It, and the errors that it was raised from."""
    found: list[BaseException] = []
    while error is not None and len(found) < 20:
        found.append(error)
        error = error.__cause__ or error.__context__
    return found


def _message(error: BaseException) -> str:
    try:
        return str(error)[:4000]
    except Exception:
        return "(its text cannot be made)"


def _is_symptom(error: BaseException) -> bool:
    """By the error at the root, since a program may wrap it in one of its own."""
    root = chain(error)[-1]
    message, frames = _message(root), frames_of_traceback(root.__traceback__)
    if not isinstance(root, RuntimeError) or isinstance(error, RanksDisagree) or _OWN.search(message):
        return False
    if type(root).__module__.startswith("torch.distributed") or _COMMUNICATION.search(message):
        return True
    return bool(_ANY_SOCKET.search(message) and frames and _TALKS_TO_PEERS.search(frames[0][1]))
