"""Each layer takes only the options that it implements, so any other is a TypeError."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _megatron() -> Any:
    from megatron.core import tensor_parallel  # late: megatron-core imports this module

    return tensor_parallel


def _parameter(values: Tensor, sequence_parallel: bool) -> nn.Parameter:
    parameter = nn.Parameter(values)
    parameter.sequence_parallel = sequence_parallel  # NeMo all-reduces the gradients of those with this mark
    return parameter


def _normalize(x: Tensor, weight: Tensor, bias: Tensor, eps: float, zero_centered: bool) -> Tensor:
    dtype = torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else x.dtype
    return nn.functional.layer_norm(x.float(), weight.shape, weight.float() + zero_centered, bias.float(), eps).to(
        dtype
    )


class LayerNorm(nn.Module):
    def __init__(
        self, hidden_size: int, eps: float, sequence_parallel: bool, zero_centered_gamma: bool, **placement: Any
    ) -> None:
        super().__init__()
        zeros = torch.zeros(hidden_size, device=placement["device"], dtype=placement.get("params_dtype"))
        self.weight = _parameter(zeros + (not zero_centered_gamma), sequence_parallel)
        self.bias = _parameter(zeros, sequence_parallel)
        self._norm_settings = eps, zero_centered_gamma

    def forward(self, x: Tensor) -> Tensor:
        return _normalize(x, self.weight, self.bias, *self._norm_settings)


class Linear(nn.Module):
    """Tensor parallel, through megatron-core's own operators."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        parallel_mode: str,
        tp_size: int,
        tp_group: Any,
        sequence_parallel: bool,
        fuse_wgrad_accumulation: bool,
        get_rng_state_tracker: Callable[[], Any],
        init_method: Callable[[Tensor], Any],
        bias: bool,
        return_bias: bool,
        params_dtype: torch.dtype,
        device: Any,
    ) -> None:
        super().__init__()
        self._by_row, self._return_bias, self._fuse = parallel_mode == "row", return_bias, fuse_wgrad_accumulation
        self._tp_size, self._sequence_parallel = tp_size, sequence_parallel and tp_size > 1
        shape = [out_features, in_features]
        shape[self._by_row] //= tp_size
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=params_dtype))
        with get_rng_state_tracker().fork():
            init_method(self.weight)
        _megatron().set_tensor_model_parallel_attributes(self.weight, True, int(self._by_row), 1)
        self.bias = (
            _parameter(self.weight.new_zeros(shape[0]), self._sequence_parallel and self._by_row) if bias else None
        )
        if bias and not self._by_row:
            _megatron().set_tensor_model_parallel_attributes(self.bias, True, 0, 1)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Any:
        megatron, by_column = _megatron(), not self._by_row
        output = megatron.linear_with_grad_accumulation_and_async_allreduce(
            megatron.copy_to_tensor_model_parallel_region(x) if by_column and not self._sequence_parallel else x,
            self.weight,
            bias=None,
            gradient_accumulation_fusion=self._fuse,
            async_grad_allreduce=False,
            sequence_parallel=by_column and self._sequence_parallel,
        )
        if self._by_row and self._sequence_parallel:
            output = megatron.mappings.reduce_scatter_to_sequence_parallel_region(output)
        elif self._by_row:
            output = megatron.mappings.reduce_from_tensor_model_parallel_region(output)
        if self.bias is None:
            return output
        return (output, self.bias.to(output.dtype)) if self._return_bias else output + self.bias.to(output.dtype)


class LayerNormLinear(Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        normalization: str,
        zero_centered_gamma: bool,
        eps: float = 1e-5,
        return_layernorm_output: bool = False,
        **linear: Any,
    ) -> None:
        if normalization != "LayerNorm" or return_layernorm_output:
            raise NotImplementedError("nullgpu's Transformer Engine stand-in has only a plain LayerNorm")
        super().__init__(in_features, out_features, **linear)
        zeros = self.weight.new_zeros(in_features)
        self.layer_norm_weight = _parameter(zeros + (not zero_centered_gamma), self._sequence_parallel)
        self.layer_norm_bias = _parameter(zeros, self._sequence_parallel)
        self._norm_settings = eps, zero_centered_gamma

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Any:
        return super().forward(_normalize(x, self.layer_norm_weight, self.layer_norm_bias, *self._norm_settings))


class DotProductAttention(nn.Module):
    """Causal self-attention on [sequence, batch, head, channel] tensors."""

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int,
        *,
        attention_dropout: float,
        attn_mask_type: str,
        get_rng_state_tracker: Callable[[], Any],
        sequence_parallel: bool,
        tp_size: int,
        tp_group: Any,
        layer_number: int,
        num_gqa_groups: int | None = None,
        attention_type: str = "self",
    ) -> None:
        if (attn_mask_type, attention_type) != ("causal", "self"):
            raise NotImplementedError("nullgpu's Transformer Engine stand-in has only causal self-attention")
        super().__init__()
        self._dropout = attention_dropout
        self._random_state = contextlib.nullcontext if sequence_parallel else lambda: get_rng_state_tracker().fork()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, attn_mask_type: str = "causal"
    ) -> Tensor:
        heads = query.shape[2]
        inputs = [x.repeat_interleave(heads // x.shape[2], dim=2).permute(1, 2, 0, 3) for x in (query, key, value)]
        with self._random_state():
            dropout = self._dropout * self.training
            context = nn.functional.scaled_dot_product_attention(*inputs, dropout_p=dropout, is_causal=True)
        return context.permute(2, 0, 1, 3).flatten(2).contiguous()  # with one head, flatten gives a strided view
