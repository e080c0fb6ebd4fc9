"""The other patches and the watchdog use CUDA events, and an event call during a graph's capture spoils it.

We note each capture, so that they hold still. Late writes are made before it begins, so that code inside it finds the
loggers up to date. `torch.cuda.graph` has just waited for the device, so that costs nothing.
"""

from collections.abc import Callable
from typing import Any

from unstall.device import capture
from unstall.engine import Patch, Target
from unstall.fixes.torch import SOURCE, TORCH
from unstall.late_writes.write_queue import catch_up_all

_GRAPH = ".cuda.graphs:CUDAGraph"


def _capture_begin(original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    catch_up_all()
    capture.begin(graph)
    try:
        original(graph, *args, **kwargs)
    except BaseException:
        capture.end(graph)
        raise


def _capture_end(original: Callable[..., None], graph: Any) -> None:
    try:
        original(graph)
    finally:
        capture.end(graph)


PATCH = Patch(
    name="graph_capture",
    layer="never_block",
    why="An event call of the other patches or the watchdog would spoil a CUDA graph that is being captured.",
    does="Keeps our CUDA events out of a graph's capture.",
    library=TORCH,
    targets=(Target(f"{_GRAPH}.capture_begin", _capture_begin), Target(f"{_GRAPH}.capture_end", _capture_end)),
    upstream=f"{SOURCE}/cuda/graphs.py",
    drop_when="no other patch uses events",
)
