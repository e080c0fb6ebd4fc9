"""Plain-torch stand-in for apex's fused causal softmax."""

import scaled_masked_softmax_cuda as masked
from torch import Tensor

backward = masked.backward


def forward(scores: Tensor, scale: float | Tensor) -> Tensor:
    return masked.forward(scores, masked.causal_mask(scores), scale)
