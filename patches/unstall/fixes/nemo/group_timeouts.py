"""A job's timeout reaches only the default process group. Megatron's groups, which carry the training traffic, keep
10 or 30 minutes: a short timeout never fires there, and a long one does not cover a slow checkpoint.

We hand the default group's timeout on, unless it is torch's own default or the caller gave Megatron another.
"""

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target
from unstall.fixes.nemo import NEMO

_MINUTES = "distributed_timeout_minutes"  # from megatron-core 0.6


def _chosen_timeout() -> timedelta | None:
    distributed = torch.distributed
    if not distributed.is_initialized() or "nccl" not in str(distributed.get_backend()):
        return None
    timeout = distributed.group.WORLD._get_backend(torch.device("cuda")).options._timeout
    defaults = (
        getattr(distributed.constants, name, None) for name in ("default_pg_timeout", "default_pg_nccl_timeout")
    )
    return None if timeout in defaults else timeout


def _initialize_model_parallel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    timeout, signature = _chosen_timeout(), inspect.signature(original)
    if timeout is None or _MINUTES in signature.bind(*args, **kwargs).arguments:
        return original(*args, **kwargs)
    if _MINUTES in signature.parameters:
        return original(*args, **kwargs, **{_MINUTES: timeout / timedelta(minutes=1)})

    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda *given, **named: new_group(*given, **{"timeout": timeout} | named)
    try:
        return original(*args, **kwargs)
    finally:
        torch.distributed.new_group = new_group


PATCH = Patch(
    name="group_timeouts",
    layer="survive",
    why="The job's timeout does not reach Megatron's process groups.",
    does="Gives Megatron's process groups the job's timeout.",
    library=NEMO,
    targets=(Target("megatron.core.parallel_state:initialize_model_parallel", _initialize_model_parallel),),
    upstream="https://github.com/NVIDIA/Megatron-LM/blob/375395c187/megatron/core/parallel_state.py",
    drop_when="NeMo's strategies pass their timeout to Megatron",
)
