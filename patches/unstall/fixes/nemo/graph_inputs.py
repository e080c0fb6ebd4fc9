"""CUDAGraphCallback copies each batch into the same buffers, on a side stream that never waits for the main one.

In stock, a host sync in each step happens to keep batch N+1 from overwriting batch N while step N reads it. We have
removed those syncs, so we make the side stream wait for the step. The host does not wait.
"""

from collections.abc import Callable, Iterator
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target
from unstall.fixes.nemo import NEMO, SOURCE_2


def _batches(original: Callable[..., Iterator[Any]], loader: Any) -> Iterator[Any]:
    loader.stream.wait_stream(torch.cuda.current_stream())  # for the last step of the epoch before
    for batch in original(loader):
        yield batch
        loader.stream.wait_stream(torch.cuda.current_stream())


PATCH = Patch(
    name="graph_inputs",
    layer="never_block",
    why="With no syncs, `CUDAGraphCallback` refills its inputs while the last step still reads them.",
    does="Has `CUDAGraphCallback` refill its inputs only after the last step.",
    library=NEMO,
    needed_in=">=1.23",
    # No fingerprint: to skip this patch on a changed body would bring the race back.
    targets=(Target("nemo.utils.callbacks.cuda_graph:StaticBufferLoader.__iter__", _batches),),
    upstream=f"{SOURCE_2}/utils/callbacks/cuda_graph.py#L88",
    drop_when="its side stream waits for the main one",
)
