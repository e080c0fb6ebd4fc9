from collections.abc import Callable
from typing import Any

_UNUSED_CHUNK_SIZE = 0


def multi_tensor_applier(kernel: Callable[..., Any], *args: Any) -> Any:
    return kernel(_UNUSED_CHUNK_SIZE, *args)
