"""Plain-torch stand-ins for the kernels under apex's own affine layer norms."""

from collections.abc import Sequence

import torch
from torch import Tensor


def forward_affine(x: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    return torch.native_layer_norm(x, shape, weight.to(x.dtype), bias.to(x.dtype), eps)


def forward_affine_mixed_dtypes(
    x: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, ...]:
    output, *statistics = forward_affine(x.float(), shape, weight, bias, eps)
    return output.to(weight.dtype), *statistics


def backward_affine(
    upstream: Tensor,
    mean: Tensor,
    rstd: Tensor,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor,
    bias: Tensor,
    eps: float,
) -> tuple[Tensor, ...]:
    gradients = torch.ops.aten.native_layer_norm_backward(
        upstream.float(), x.float(), shape, mean, rstd, weight.float(), bias.float(), [True, True, True]
    )
    return tuple(gradient.to(like.dtype) for gradient, like in zip(gradients, (x, weight, bias), strict=True))
