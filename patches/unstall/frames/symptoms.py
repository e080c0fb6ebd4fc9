"""Whether an exception is its rank's own failure, or only shows a peer's or the network's trouble."""

import re
import traceback

from unstall.errors import RanksDisagree

_COMMUNICATION = re.compile(
    r"gloo/transport|\bNCCL (?:[Ee]rror|communicator)|\bnccl\w+Error|WorkNCCL|\[c10d\]|TCPStore|monitoredBarrier"
)
# An object store's client says these too, so they count only if they come from torch or from us.
_ANY_SOCKET = re.compile(
    r"(?i)socket timeout|connection (?:closed|reset)|broken pipe|failed to recv|wait timeout after"
)
_TALKS_TO_PEERS = ("torch.distributed", "torch.autograd", "torch.nn.parallel", "unstall.")
_OWN = re.compile(r"out of memory|DataLoader worker")
_LOCAL_TO_NCCL = re.compile(
    r"nccl(?:System|Internal|UnhandledCuda)Error|ncclInvalid(?:Usage|Argument)|unhandled (?:system|cuda) error"
)
_CAUSED_BY_A_PEER = re.compile(
    r"(?i)remote|peer|duplicate gpu|timed? ?out|abort|connection (?:closed|reset|refused)|broken pipe"
)


def causes(error: BaseException) -> list[BaseException]:
    """The error, then those that it was raised from or during."""
    found = [error]
    while len(found) < 20 and (cause := found[-1].__cause__ or found[-1].__context__) is not None:
        found.append(cause)
    return found


def message_of(error: BaseException) -> str:
    try:
        return str(error)[:4000]
    except Exception:
        return "(its text cannot be made)"


def is_symptom(error: BaseException) -> bool:
    """By the error at the root, since a program may wrap it in one of its own."""
    root = causes(error)[-1]
    message = message_of(root)
    if not isinstance(root, RuntimeError) or isinstance(error, RanksDisagree) or _OWN.search(message):
        return False
    if type(root).__module__.startswith("torch.distributed") or _COMMUNICATION.search(message):
        return True
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(root.__traceback__)]
    return bool(_ANY_SOCKET.search(message) and modules and modules[-1].startswith(_TALKS_TO_PEERS))


def is_own(error: BaseException) -> bool:
    """Whether the trouble began on this rank."""
    return not is_symptom(error) or is_local_nccl_error(message_of(error))


def is_local_nccl_error(message: str) -> bool:
    """Whether NCCL says that a call failed on this rank, with no word of a peer, a timeout or an abort."""
    return bool(_LOCAL_TO_NCCL.search(message)) and not _CAUSED_BY_A_PEER.search(message)
