"""A pipeline stage that computes no loss copies a zero to the device each step, and that copy waits.

We let its schedule report one zero loss made on the device. NeMo averages that to the same zero.
"""

from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target
from unstall.fixes.nemo import MODELS, NEMO, SOURCE, WITH_NLP_GPT
from unstall.fixes.reviewed import reviewed


def _get_schedule(original: Callable[..., Any]) -> Callable[..., Any]:
    schedule = original()

    def run(**kwargs: Any) -> Any:
        losses = schedule(**kwargs)
        return losses if losses or kwargs.get("forward_only") else [{"avg": torch.zeros(1, device="cuda")}]

    return run


PATCH = Patch(
    name="pipeline_loss",
    layer="never_block",
    why="Every pipeline stage but the last uploads a zero loss.",
    does="Makes a `collections.nlp` pipeline stage's zero loss on the device.",
    library=NEMO,
    needed_in=WITH_NLP_GPT,
    targets=(
        Target(f"{MODELS}.megatron_gpt_model:get_forward_backward_func", _get_schedule),
        reviewed(f"{MODELS}.megatron_gpt_model:MegatronGPTModel.fwd_bwd_step"),
    ),
    upstream=f"{SOURCE}/collections/nlp/models/language_modeling/megatron_gpt_model.py#L539",
    drop_when="NeMo makes the zero on the device",
)
