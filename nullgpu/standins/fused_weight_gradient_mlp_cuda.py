"""Plain-torch stand-in for the kernel behind `gradient_accumulation_fusion`."""

from torch import Tensor


def wgrad_gemm_accum_fp32(inputs: Tensor, upstream: Tensor, main_grad: Tensor) -> None:
    main_grad.add_(upstream.flatten(0, -2).float().T @ inputs.flatten(0, -2).float())


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
