"""Plain-torch stand-in for apex's fused attention softmax. A true mask entry hides a score."""

import torch
from torch import Tensor


def forward(scores: Tensor, mask: Tensor | None, scale: float | Tensor) -> Tensor:
    scaled = scores.float() * scale
    if mask is None:
        return scaled.softmax(-1).to(scores.dtype)
    hidden = mask.bool()
    # The second fill zeroes a row that is wholly hidden.
    return scaled.masked_fill(hidden, torch.finfo(scaled.dtype).min).softmax(-1).masked_fill(hidden, 0).to(scores.dtype)


def backward(upstream: Tensor, probabilities: Tensor, scale: float | Tensor) -> Tensor:
    gradient = torch._softmax_backward_data(upstream.float(), probabilities.float(), -1, torch.float32)
    return (gradient * scale).to(upstream.dtype)


def get_batch_per_block(queries: int, keys: int, batches: int, heads: int) -> int:
    return 1


def causal_mask(scores: Tensor) -> Tensor:
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu_(1)
