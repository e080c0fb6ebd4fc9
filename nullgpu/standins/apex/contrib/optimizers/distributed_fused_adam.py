"""Names only: NeMo 1.23 reports all of apex as missing if it cannot import them."""

from typing import Any, NoReturn

import torch


def _missing(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "nullgpu has no stand-in for distributed Adam. Set model.optim.name=fused_adam, "
        "or put apex's own Python on PYTHONPATH."
    )


class DistributedFusedAdam(torch.optim.Optimizer):
    __new__ = _missing
    ParameterBucket = ParameterFragment = StateBucket = object  # NeMo's annotations name these


_disable_pre_forward_hook = _multi_tensor_copy = _missing
