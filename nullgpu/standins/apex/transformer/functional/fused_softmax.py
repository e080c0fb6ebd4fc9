from collections.abc import Callable

import scaled_masked_softmax_cuda
import torch

from apex.transformer.enums import AttnMaskType


class FusedScaleMaskSoftmax(torch.nn.Module):
    """NeMo's subclass supplies the unfused path, `forward_torch_softmax`."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: AttnMaskType,
        scaled_masked_softmax_fusion: bool,
        mask_func: Callable[..., torch.Tensor],
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        self.input_in_fp16, self.input_in_float16 = input_in_fp16, input_in_fp16 or input_in_bf16
        self.mask_func, self.softmax_in_fp32, self.scale = mask_func, softmax_in_fp32, scale
        self.attn_mask_type = attn_mask_type
        self.fused = scaled_masked_softmax_fusion and self.input_in_float16

    def forward(self, scores: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        if not self.fused:
            return self.forward_torch_softmax(scores, mask)
        if self.attn_mask_type == AttnMaskType.causal:  # the fused kernel ignores the mask that it is given
            mask = scaled_masked_softmax_cuda.causal_mask(scores)
        return scaled_masked_softmax_cuda.forward(scores, mask, self.scale or 1.0)
