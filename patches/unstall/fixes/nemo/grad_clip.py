"""Without distributed Adam, NeMo brings the gradient norm to the host to decide whether to clip: four or five waits.

We keep it on the device. The norm comes from the same kernel and all-reduce.
"""

import sys
from collections.abc import Callable
from typing import Any

from unstall.device.clipping import can_scale, clip_by_norm, root_of
from unstall.device.lazy_torch import torch
from unstall.engine import Patch
from unstall.fixes.nemo import MODELS, NEMO, SOURCE, WITH_NLP_GPT
from unstall.fixes.reviewed import reviewed

_STOCK_MODULE = "nemo.collections.nlp.modules.common.megatron.clip_grads"
_CLIPS_ON_THE_DEVICE = ("51c516fd4559", "2a3c00975d60")  # NeMo's bodies from April 2024


def _clip(original: Callable[..., Any], parameters: Any, max_norm: float, norm_type: float = 2, **fsdp: bool) -> Any:
    nemo = sys.modules[_STOCK_MODULE]
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    gradients = [parameter.grad for parameter in trained]
    counted = [
        gradient
        for parameter, gradient in zip(trained, gradients, strict=True)
        if nemo.param_is_not_shared(parameter) and nemo.param_is_not_tensor_parallel_duplicate(parameter)
    ]
    if norm_type != 2 or any(fsdp.values()) or not counted or not can_scale(gradients):
        return original(parameters, max_norm, norm_type, **fsdp)  # its all-reduce matches ours on the other ranks

    unused_flag = torch.zeros(1, dtype=torch.int32, device=counted[0].device)
    squared = nemo.multi_tensor_applier(nemo.amp_C.multi_tensor_l2norm, unused_flag, [counted], False)[0] ** 2.0
    torch.distributed.all_reduce(squared, group=nemo.parallel_state.get_model_parallel_group())
    norm = root_of(squared)
    clip_by_norm(gradients, norm, max_norm)
    return norm.to(torch.get_default_dtype())  # what self.log makes of stock's Python float


PATCH = Patch(
    name="grad_clip",
    layer="never_block",
    why="Gradient clipping reads the norm back, unless the optimizer is distributed Adam.",
    does="Clips the gradients of NeMo's `collections.nlp` models on the device.",
    library=NEMO,
    needed_in=WITH_NLP_GPT,
    targets=(
        # Only the model's own name for it, whose caller just logs the result. Other callers still get a float.
        reviewed(f"{MODELS}.megatron_base_model:clip_grad_norm_fp32", _clip, cured=_CLIPS_ON_THE_DEVICE),
        reviewed(f"{MODELS}.megatron_base_model:MegatronBaseModel.configure_gradient_clipping"),
    ),
    upstream=f"{SOURCE}/collections/nlp/modules/common/megatron/clip_grads.py#L115",
    drop_when="NeMo is 2.0 or later",
)
