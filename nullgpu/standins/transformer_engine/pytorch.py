from typing import Any

import torch


class _Missing(torch.nn.Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("nullgpu has no Transformer Engine layers. Set model.mcore_gpt=false.")


class Linear(_Missing):
    pass


class LayerNormLinear(_Missing):
    pass


class LayerNorm(_Missing):
    pass


class DotProductAttention(_Missing):
    pass
