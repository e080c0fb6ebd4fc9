"""Until torch 2.2, `torch.cuda.synchronize` holds the GIL, so no other thread of a stuck rank can answer for it."""

from collections.abc import Callable

from unstall.device import runtime
from unstall.device.lazy_torch import torch
from unstall.device.no_compile import keep_from_compiler
from unstall.engine.binding import Binding, Slot
from unstall.engine.patch import Target


def bind() -> list[Binding]:
    """Make it wait without the GIL first, on those releases."""
    if torch.__version__ >= "2.2":
        return []
    keep_from_compiler(_synchronize)
    return [Binding(Slot(torch._C, "_cuda_synchronize"), Target("_cuda_synchronize", _synchronize))]


def _synchronize(original: Callable[[], None]) -> None:
    runtime.wait_for_device()
    original()
