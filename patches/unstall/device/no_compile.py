"""Keeps torch.compile from tracing our bookkeeping, as it would any Python that runs after a graph break."""

from collections.abc import Callable
from types import CodeType
from typing import Any

from unstall.device.lazy_torch import torch


def keep_from_compiler(*functions: Any) -> None:
    """With the functions defined inside them. Unlike torch.compiler.disable, it adds nothing to a call."""
    codes = [function.__code__ for function in functions if hasattr(function, "__code__")]
    while codes:
        _skip(code := codes.pop())
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def with_its_callees(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that `keep_from_compiler` covers. Older releases would still trace the functions that it calls."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        return function

    def untraced(*args: Any) -> Any:
        compiler = frames.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            frames.set_eval_frame(compiler)

    _skip(untraced.__code__)
    return untraced


def _skip(code: CodeType) -> None:
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # newer releases can also skip all that it calls
        frames.set_code_exec_strategy(
            code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        )
    elif hasattr(frames, "skip_code"):
        frames.skip_code(code)
