"""The methods of ProcessGroup through which ranks communicate. Their names differ by release."""

from collections.abc import Sequence
from typing import Any, NamedTuple

POINT_TO_POINT = "SEND/RECV"
NO_OPERATION = ""
DDP_BUFFERS = "_distributed_broadcast_coalesced"  # a method of DistributedDataParallel, whose broadcasts start in C++


class Method(NamedTuple):
    """One method of ProcessGroup, and the operation that it starts."""

    name: str
    operation: str
    """`NO_OPERATION` if a call has no fixed partner among the other ranks' calls."""
    sized_by: int | None = None
    """The argument whose first tensor has the same size on every member. The group is argument 0."""

    def tensor(self, args: Sequence[Any]) -> Any:
        """Return that tensor, or None."""
        found = args[self.sized_by] if self.sized_by is not None and self.sized_by < len(args) else None
        while isinstance(found, list):
            found = found[0] if found else None
        return found


def _methods(operation: str, sized_by: int | None, *names: str) -> dict[str, Method]:
    return {name: Method(name, operation, sized_by) for name in names}


# Gathers and scatters are sized by one rank's share, so that their forms compare equal.
METHODS = {
    **_methods("ALLREDUCE", 1, "allreduce", "allreduce_coalesced"),
    **_methods("BROADCAST", 1, "broadcast"),
    **_methods("REDUCE", 1, "reduce"),
    **_methods("ALLGATHER", 1, "allgather", "allgather_coalesced"),
    **_methods("ALLGATHER", 2, "_allgather_base", "all_gather_single"),
    **_methods("ALLGATHER", 2, "allgather_into_tensor_coalesced", "all_gather_single_coalesced"),
    **_methods("REDUCE_SCATTER", 2, "reduce_scatter"),
    **_methods("REDUCE_SCATTER", 1, "_reduce_scatter_base", "reduce_scatter_single"),
    **_methods("REDUCE_SCATTER", 1, "reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
    **_methods("GATHER", 2, "gather", "gather_single", "gather_into_tensor"),
    **_methods("SCATTER", 1, "scatter"),
    **_methods("ALLTOALL", 2, "alltoall", "alltoall_base", "all_to_all_single"),
    **_methods("BARRIER", None, "barrier", "monitored_barrier"),
    **_methods(POINT_TO_POINT, 1, "send", "recv"),
    **_methods(NO_OPERATION, None, "recv_anysource", "_start_coalescing", "_end_coalescing"),
}
# NCCL drops one of these if it is empty. NeMo 2's progress printer relies on that, and makes one on rank 0 alone.
DROPPED_IF_EMPTY = ("_allgather_base", "all_gather_single")
