"""Lightning puts a barrier before each `sync_dist` all-reduce, and an NCCL barrier waits for the device.

The all-reduce already needs every rank and is ordered on the stream, so we issue it alone.
"""

from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Library, Patch
from unstall.fixes.lightning import LIGHTNING, SOURCE
from unstall.fixes.reviewed import reviewed


def _reduce(original: Callable[..., Any], result: Any, group: Any = None, reduce_op: Any = None) -> Any:
    distributed = torch.distributed
    backend = distributed.get_backend(group)
    if (result.device.type, backend) not in (("cuda", "nccl"), ("cpu", "gloo")):
        return original(result, group, reduce_op)
    if isinstance(reduce_op, str):
        name = "AVG" if reduce_op == "mean" else reduce_op.upper()
        if (name, backend) == ("AVG", "gloo"):  # gloo can only sum
            distributed.all_reduce(result, distributed.ReduceOp.SUM, group)
            return result.copy_(result / distributed.get_world_size(group))
        reduce_op = getattr(distributed.ReduceOp, name)
    distributed.all_reduce(result, reduce_op, group)
    return result


PATCH = Patch(
    name="sync_dist",
    layer="never_block",
    why="A barrier before each `sync_dist=True` reduction waits for the device.",
    does="Drops the barrier before each `sync_dist` reduction.",
    library=Library(("lightning_fabric", "lightning.fabric"), LIGHTNING.versions),
    targets=(reviewed(".utilities.distributed:_sync_ddp", _reduce),),
    upstream=f"{SOURCE}/fabric/utilities/distributed.py#L160",
    drop_when="Lightning drops the barrier",
)
