import torch

from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction


def _fast_layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, epsilon: float) -> torch.Tensor:
    return FusedLayerNormAffineFunction.apply(x, weight, bias, weight.shape, epsilon)


class FastLayerNormFN:
    apply = staticmethod(_fast_layer_norm)


class FastLayerNorm(torch.nn.LayerNorm):
    @property
    def epsilon(self) -> float:
        return self.eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _fast_layer_norm(x, self.weight, self.bias, self.eps)
