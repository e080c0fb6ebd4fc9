"""Until torch 2.2, `torch.cuda.synchronize` holds the GIL, so no other thread of a stuck rank can answer for it."""

import functools
from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch


def holds_the_gil() -> bool:
    return bool(torch.__version__ < "2.2")


def responsive(original: Callable[..., None]) -> Callable[..., None]:
    """It first waits, without the GIL, for the stream that a collective would be holding up."""

    @functools.wraps(original)
    def synchronize(device: Any = None) -> None:
        stream = torch.cuda.current_stream(device)
        if not stream.query():
            stream.record_event().synchronize()
        original(device)

    return synchronize
