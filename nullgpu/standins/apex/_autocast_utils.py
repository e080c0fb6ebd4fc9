from typing import Any

import torch


def _cast_if_autocast_enabled(*args: Any) -> Any:
    return (
        torch.cuda.amp.autocast_mode._cast(args, torch.get_autocast_gpu_dtype())
        if torch.is_autocast_enabled()
        else args
    )
