from apex import normalization
from apex.contrib.layer_norm import layer_norm


class FastLayerNorm(layer_norm.FastLayerNorm):
    def __init__(self, hidden_size: int, eps: float = 1e-5, *, sequence_parallel_enabled: bool = False) -> None:
        super().__init__(hidden_size, eps)
        # NeMo all-reduces the gradients of parameters with this mark.
        self.weight.sequence_parallel_enabled = self.bias.sequence_parallel_enabled = sequence_parallel_enabled


class MixedFusedLayerNorm(FastLayerNorm, normalization.MixedFusedLayerNorm):
    pass
