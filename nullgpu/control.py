"""Settings and faults for the calling process."""

import ctypes
import math
from collections.abc import Callable

from nullgpu.library import native

values_on = True
_networks: list[object] = []  # C holds pointers to these


def set_values(on: bool) -> None:
    """Off, for speed, skips every operator on a float tensor of more than 64 elements. Scalars stay real."""
    global values_on
    native().nullgpu_set_values(on)
    values_on = on


def set_kernel_time(seconds: float) -> None:
    """Make each kernel and collective occupy its stream for this long."""
    native().nullgpu_set_kernel_seconds(seconds)


def use_cpu_clock() -> None:
    """From now on, time on the device passes only as this process uses the CPU, and a wait skips to its end.

    So the host runs as if it had a core to itself. Every rank of a job must call it, at the same step.
    """
    native().nullgpu_use_cpu_clock()


def take_busy_time() -> tuple[float, float]:
    """The seconds that the work queued since the last call takes, and the same with the idle time before each piece.

    The first call starts the count.
    """
    busy, elapsed = ctypes.c_double(), ctypes.c_double()
    native().nullgpu_take_busy_time(ctypes.byref(busy), ctypes.byref(elapsed))
    return busy.value, elapsed.value


def set_grace(seconds: float | None) -> None:
    """How long a collective waits for its peers before it returns with its stream stuck. None waits for ever."""
    native().nullgpu_set_grace_seconds(math.inf if seconds is None else seconds)


def wedge_next_collective() -> None:
    """This rank's next collective, send or receive never finishes, here or on its peers. The hosts carry on."""
    native().nullgpu_wedge_next_collective()


def use_rings() -> None:
    """From now on, a small broadcast goes from its root round the ranks in order, and each waits only for those before.

    That is our model of NCCL. Every rank of a job must call it, at the same step.
    """
    native().nullgpu_use_rings()


def cut_next_ring() -> None:
    """The link into this rank dies, in the group of its next collective. The hosts carry on.

    After `use_rings`, the ranks before the cut still finish a small broadcast. Nobody finishes any other collective.
    """
    native().nullgpu_cut_next_ring()


def wedge_teardown() -> None:
    """Aborting or destroying a communicator never returns in this process."""
    native().nullgpu_wedge_teardown()


def set_network(delivers: Callable[[], bool]) -> None:
    """Call `delivers` for each collective and each group of sends and receives. One that gets False never finishes."""
    _networks.append(ctypes.CFUNCTYPE(ctypes.c_int)(delivers))
    native().nullgpu_set_network(_networks[-1])


def set_nccl_warning(text: str) -> None:
    """What `ncclGetLastError` returns from now on, on every thread of this process. No call fails."""
    native().nullgpu_set_nccl_warning(text.encode())


def finish_queued_work() -> None:
    """Cut short whatever is queued, such as a long `torch.cuda._sleep`. A stuck collective stays stuck."""
    native().nullgpu_finish_queued_work()


def live_events() -> int:
    """The CUDA events that have been created and not destroyed, whether by Python or by PyTorch's C++."""
    return native().nullgpu_live_events()


def pinned_buffers() -> int:
    """The blocks of pinned host memory that are allocated or registered, with those that PyTorch keeps for reuse."""
    return native().nullgpu_pinned_buffers()
