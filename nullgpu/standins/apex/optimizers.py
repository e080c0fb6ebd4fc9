from collections.abc import Callable
from typing import Any

import amp_C
import torch


class FusedAdam(torch.optim.Optimizer):
    """Adam, keeping its state under apex's keys so that checkpoints have the real layout."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, settings | {"weight_decay": weight_decay})
        self.adam_w_mode = adam_w_mode

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            rows = [(p.grad, p, *self._moments(p)) for p in group["params"] if p.grad is not None]
            rule = (group["lr"], *group["betas"], group["eps"], group["step"], self.adam_w_mode)
            columns = list(zip(*rows, strict=True))
            amp_C.multi_tensor_adam(0, None, columns, *rule, group["bias_correction"], group["weight_decay"])
        return loss

    def _moments(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        state = self.state[parameter]
        if not state:
            state.update({key: torch.zeros_like(parameter, dtype=torch.float32) for key in ("exp_avg", "exp_avg_sq")})
        return [state["exp_avg"], state["exp_avg_sq"]]


class FusedLAMB(torch.optim.Optimizer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("nullgpu has no stand-in for apex's FusedLAMB")
