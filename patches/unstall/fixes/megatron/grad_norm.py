"""megatron-core's optimizer brings the gradient norm to the host to decide whether to clip.

Within NeMo's optimizer step, which only logs the norm, we keep it on the device. Any other caller gets stock's float.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from unstall.device.clipping import can_scale, clip_by_norm, root_of
from unstall.device.lazy_torch import torch
from unstall.device.scalars import is_on_gpu
from unstall.engine import Patch
from unstall.engine.fit import exists
from unstall.fixes.megatron import SOURCE
from unstall.fixes.nemo import NEMO, NEMO_2
from unstall.fixes.reviewed import reviewed

_OPTIMIZER = "megatron.core.optimizer.optimizer"
_CHAINED_NORM = f"{_OPTIMIZER}:ChainedOptimizer.get_grad_norm"
_in_nemos_step = ContextVar("inside NeMo's optimizer step", default=False)


def _step(original: Callable[..., Any], optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
    def closure_as_stock() -> Any:
        _in_nemos_step.set(False)  # a user's hook may ask for the norm
        result = closure() if closure else None
        _in_nemos_step.set(True)
        return result

    try:
        result = original(optimizer, closure_as_stock)
    finally:
        _in_nemos_step.set(False)
    if not isinstance(result, tuple):  # NeMo 2.0's release candidates return only the loss
        return result
    loss, norm, zeros = result
    # What NeMo makes of stock's Python float before it logs it.
    return loss, norm.to(torch.get_default_dtype()) if is_on_gpu(norm) else norm, zeros


def _norm(original: Callable[..., Any], gradients: Any, *args: Any, **kwargs: Any) -> Any:
    # The optimizers give only the group, by a keyword that megatron-core 0.10 renamed.
    group_only = not args and list(kwargs) in (["grad_stats_parallel_group"], ["model_parallel_group"])
    plain = isinstance(gradients, list) and all(type(gradient) is torch.Tensor for gradient in gradients)
    if not (_in_nemos_step.get() and plain and group_only):
        return original(gradients, *args, **kwargs)
    (group,) = kwargs.values()
    squared = _local_norm(gradients) ** 2.0
    torch.distributed.all_reduce(squared, group=group)
    return root_of(squared)


def _local_norm(gradients: list[Any]) -> Any:
    if not gradients:
        return torch.zeros(1, dtype=torch.float32, device="cuda")
    megatron = sys.modules["megatron.core.optimizer.clip_grads"]
    if getattr(megatron.l2_norm_impl, "__module__", None) == "megatron.core.utils":
        # The fallback for when Transformer Engine and apex are missing reads every tensor's norm back.
        return torch.stack([gradient.norm() for gradient in gradients]).norm().float().reshape(1)
    unused_flag = torch.zeros(1, dtype=torch.int32, device="cuda")
    return megatron.multi_tensor_applier(megatron.l2_norm_impl, unused_flag, [gradients], False)[0]


def _clip(
    original: Callable[..., None], parameters: Any, max_norm: float, total_norm: Any, use_decoupled_grad: bool = False
) -> None:
    if is_on_gpu(total_norm):
        found = (
            getattr(parameter, "decoupled_grad" if use_decoupled_grad else "grad", None) for parameter in parameters
        )
        gradients = [gradient for gradient in found if gradient is not None]
        if can_scale(gradients):
            return clip_by_norm(gradients, total_norm, max_norm) if gradients else None
        total_norm = total_norm.item()
    from_0_11 = {"use_decoupled_grad": True} if use_decoupled_grad else {}
    original(parameters, max_norm, total_norm, **from_0_11)


def _chained_norm(original: Callable[..., Any], optimizer: Any) -> Any:
    if len(optimizer.chained_optimizers) == 1 or optimizer.grads_states_parallel_group_is_shared():
        return original(optimizer)
    # Norms from different groups, as with expert parallelism, are combined on the host.
    token = _in_nemos_step.set(False)
    try:
        return original(optimizer)
    finally:
        _in_nemos_step.reset(token)


PATCH = Patch(
    name="grad_norm",
    layer="never_block",
    why="megatron-core's optimizer reads the gradient norm back.",
    does="Keeps megatron-core's gradient norm on the device.",
    library=NEMO,
    needed_in=NEMO_2,
    targets=(
        reviewed("nemo.core.optim.mcore_optim:McoreDistributedOptimizer.step", _step),
        reviewed(f"{_OPTIMIZER}:get_grad_norm_fp32", _norm),
        reviewed(f"{_OPTIMIZER}:clip_grad_by_total_norm_fp32", _clip),
        # Until 0.12 only expert parallelism chains optimizers, and `step` combines their norms on the host.
        reviewed(_CHAINED_NORM, _chained_norm, only_if=lambda: exists(_CHAINED_NORM)),
        reviewed(f"{_OPTIMIZER}:ChainedOptimizer.step"),
    ),
    upstream=f"{SOURCE}/optimizer/clip_grads.py#L133",
    drop_when="megatron-core clips on the device",
)
