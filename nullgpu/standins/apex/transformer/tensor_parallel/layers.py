"""megatron-core has the same two functions."""

from megatron.core.tensor_parallel.layers import (
    set_defaults_if_not_set_tensor_model_parallel_attributes,
    set_tensor_model_parallel_attributes,
)

__all__ = ["set_defaults_if_not_set_tensor_model_parallel_attributes", "set_tensor_model_parallel_attributes"]
