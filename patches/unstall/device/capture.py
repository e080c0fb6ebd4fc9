"""Know when a CUDA graph is being captured, so that we make no event call then.

In CUDA's default capture mode, a query or a wait by any thread of the process spoils the capture. An event that is
recorded on the capturing stream becomes part of the graph, and can never be read.

torch answers only for the calling thread's stream. The `graph_capture` patch tells us of the other threads' captures.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unstall.device.lazy_torch import torch

graphs: set[weakref.ref[Any]] = set()
"""Those being captured. Unlike a WeakSet, it can be tested with no Python call."""
_before_a_capture = threading.Lock()


def begin(graph: Any) -> None:
    with _before_a_capture:
        graphs.add(weakref.ref(graph, graphs.discard))


def end(graph: Any) -> None:
    graphs.discard(weakref.ref(graph))


def is_capturing() -> bool:
    return bool(graphs) or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@contextmanager
def hold_back_captures() -> Iterator[None]:
    """For a thread of our own. Without it, a capture could begin between `is_capturing` and the thread's query."""
    with _before_a_capture:
        yield
