"""To average the loss, NeMo 2 asks of each microbatch whether it had any tokens, and each answer waits for the device.

We zero the empty ones on the device, in place of leaving them out, and hand NeMo's formula the same total.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Patch
from unstall.fixes.nemo import NEMO, NEMO_2, SOURCE_2
from unstall.fixes.reviewed import reviewed

_KEY = "loss_sum_and_ub_size"


def _reduce(original: Callable[..., Any], reduction: Any, microbatches: Any) -> Any:
    if not microbatches or "avg" in microbatches[0]:
        return original(reduction, microbatches)
    rows = torch.stack([microbatch[_KEY] for microbatch in microbatches])
    totals = rows.masked_fill(~(rows[:, 1:] > 0), 0).sum(0)  # not a product: an empty one's loss may be NaN
    if "all_reduce" not in inspect.unwrap(original).__code__.co_names:  # until NeMo 2.4, the caller reduces them
        return totals
    group = sys.modules["megatron.core.parallel_state"].get_data_parallel_group(with_context_parallel=True)
    torch.distributed.all_reduce(totals, group=group)
    loss_sum, tokens = totals
    return loss_sum / tokens


PATCH = Patch(
    name="token_count",
    layer="never_block",
    why="Averaging the loss reads each microbatch's token count back.",
    does="Averages the microbatches' losses on the device.",
    library=NEMO,
    needed_in=NEMO_2,
    targets=(reviewed("nemo.lightning.megatron_parallel:MaskedTokenLossReduction.reduce", _reduce),),
    upstream=f"{SOURCE_2}/lightning/megatron_parallel.py#L1842",
    drop_when="NeMo masks empty microbatches on the device",
)
