"""Every `self.log` call in training inspects the signature of `training_step` anew. It also detaches and clones
the private copy that it has just made of the value. We remember the signature's answer, and keep the one copy.

That pays for the host time that the other patches add to a step.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target
from unstall.fixes.lightning import LIGHTNING, SOURCE
from unstall.fixes.reviewed import reviewed

_RESULT = ".trainer.connectors.logger_connector.result"
_answers: WeakKeyDictionary[FunctionType, dict[Any, bool]] = WeakKeyDictionary()


def _has_parameter(original: Callable[..., bool], hook: Any, *args: Any, **kwargs: Any) -> bool:
    function = getattr(hook, "__func__", None)  # NeMo's is a method behind one of wrapt's proxies
    if not isinstance(function, FunctionType):
        return original(hook, *args, **kwargs)
    answers, question = _answers.setdefault(function, {}), (type(hook), args, *kwargs.items())
    if question not in answers:
        answers[question] = original(hook, *args, **kwargs)
    return answers[question]


def _detach(original: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    if type(value) is torch.Tensor and not (value.requires_grad or args or kwargs):
        return value
    return original(value, *args, **kwargs)


def _update(original: Callable[..., None], metric: Any, value: Any, batch_size: int) -> None:
    meta = metric.meta
    only_kept = metric.is_tensor and meta.on_step and not (meta.on_epoch or meta.sync.should)
    plain = type(value) is torch.Tensor and value.dtype in (torch.float32, torch.float64) and not value.requires_grad
    if not (only_kept and plain):
        return original(metric, value, batch_size)
    metric.value = metric._forward_cache = value


PATCH = Patch(
    name="log_overhead",
    layer="never_block",
    why="Each `self.log` call inspects `training_step`'s signature again, and copies its value twice.",
    does="Spares `self.log` a repeated look at a signature, and a copy.",
    library=LIGHTNING,
    targets=(
        reviewed(".core.module:is_param_in_hook_signature", _has_parameter),
        reviewed(".core.module:LightningModule._LightningModule__to_tensor"),  # makes the private copy
        Target(f"{_RESULT}:recursive_detach", _detach),
        reviewed(f"{_RESULT}:_ResultMetric.update", _update),
    ),
    upstream=f"{SOURCE}/pytorch/utilities/signature_utils.py#L18",
    drop_when="Lightning does each once",
)
