"""Without distributed Adam, NeMo brings the gradient norm to the host to decide whether to clip: four or five waits.

We keep it on the device. The norm comes from the same kernel and all-reduce. The root and the quotient are float64,
as Python's are, so the gradients get the same bits.
"""

import sys
from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target
from unstall.fixes.nemo import MODELS, NEMO, SOURCE

_STOCK_MODULE = "nemo.collections.nlp.modules.common.megatron.clip_grads"


def _clip(original: Callable[..., Any], parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
    nemo = sys.modules[_STOCK_MODULE]
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    gradients = [parameter.grad.detach() for parameter in trained]
    counted = [
        gradient
        for parameter, gradient in zip(trained, gradients, strict=True)
        if nemo.param_is_not_shared(parameter) and nemo.param_is_not_tensor_parallel_duplicate(parameter)
    ]
    if norm_type != 2 or not counted or not all(g.is_cuda and g.dtype == torch.float32 for g in gradients):
        return original(parameters, max_norm, norm_type)  # its all-reduce matches ours on the other ranks

    unused_flag = torch.zeros(1, dtype=torch.int32, device=counted[0].device)
    squared = nemo.multi_tensor_applier(nemo.amp_C.multi_tensor_l2norm, unused_flag, [counted], False)[0] ** 2.0
    torch.distributed.all_reduce(squared, group=nemo.parallel_state.get_model_parallel_group())
    norm = squared.double().sqrt()
    # Not `max_norm / tensor`, which multiplies by a reciprocal. Not a clamp either: a NaN norm must not scale.
    ratio = torch.full_like(norm, max_norm) / (norm + 1e-6)
    scale = ratio.masked_fill(~(ratio < 1), 1).float()
    # The one fused multiply by a device scalar that every torch 2.x has.
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, unused_flag.float(), scale)
    return norm.squeeze().to(torch.get_default_dtype())  # what self.log makes of stock's Python float


PATCH = Patch(
    name="grad_clip",
    why="Gradient clipping reads the norm back, unless the optimizer is distributed Adam.",
    library=NEMO,
    targets=(
        # Only the model's own name for it, whose caller just logs the result. Other callers still get a float.
        Target(f"{MODELS}.megatron_base_model:clip_grad_norm_fp32", _clip, "021cefdca758"),
        Target(f"{MODELS}.megatron_base_model:MegatronBaseModel.configure_gradient_clipping", None, "50248097981c"),
    ),
    upstream=f"{SOURCE}/collections/nlp/modules/common/megatron/clip_grads.py#L115",
    drop_when="NeMo is 2.0 or later",
)
