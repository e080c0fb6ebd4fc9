from collections.abc import Sequence

import torch

from apex._autocast_utils import _cast_if_autocast_enabled


class FusedLayerNormAffineFunction:
    @staticmethod
    def apply(
        x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, shape: Sequence[int], eps: float
    ) -> torch.Tensor:
        x, weight, bias = _cast_if_autocast_enabled(x, weight, bias)
        with torch.autocast("cuda", enabled=False):
            return torch.nn.functional.layer_norm(x.to(weight.dtype), shape, weight, bias, eps)


class FusedLayerNorm(torch.nn.LayerNorm):
    pass


class MixedFusedLayerNorm(torch.nn.LayerNorm):
    """The output has the weight's type."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return FusedLayerNormAffineFunction.apply(x, self.weight, self.bias, self.normalized_shape, self.eps)


class MixedFusedRMSNorm(torch.nn.Module):
    def __init__(self, normalized_shape: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(normalized_shape))
        self.eps = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, weight = _cast_if_autocast_enabled(x, self.weight)
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt() * weight).to(weight.dtype)
