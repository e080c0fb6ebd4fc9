from typing import Any


def listify_model(model: Any) -> list[Any]:
    return model if isinstance(model, list) else [model]
