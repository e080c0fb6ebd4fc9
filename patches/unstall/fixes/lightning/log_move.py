"""From 2.4, each `self.log` call moves the key's stored metric to the value's device, by a walk that copies all its
attributes. That is about half of the call. We skip it when the metric is there already.
"""

from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target
from unstall.fixes.lightning import LIGHTNING, SOURCE


def _to(original: Callable[..., Any], metric: Any, *args: Any, **kwargs: Any) -> Any:
    if metric.is_tensor and len(args) == 1 and not kwargs and not metric._cache:
        states = (getattr(metric, name) for name in metric._defaults)
        held = (*states, *metric._defaults.values(), metric._forward_cache, metric._computed)
        if {tensor.device for tensor in held if isinstance(tensor, torch.Tensor)} == {args[0]}:
            return metric
    return original(metric, *args, **kwargs)


PATCH = Patch(
    name="log_move",
    layer="never_block",
    why="Each `self.log` call copies its stored metric to the device that it is already on.",
    does="Spares `self.log` the move of a metric that is already in place.",
    library=LIGHTNING,
    needed_in=">=2.4",
    targets=(Target(".trainer.connectors.logger_connector.result:_ResultMetric.to", _to),),
    upstream=f"{SOURCE.replace('2.0.7', '2.6.6')}/pytorch/trainer/connectors/logger_connector/result.py#L412",
    drop_when="Lightning moves it only when the device changes",
)
