"""Which of a running rank's threads shows where that rank is. The threads are as `capture.other_threads` gives them."""

import re
from collections.abc import Callable
from typing import Any

from unstall.frames.capture import RawStack
from unstall.frames.owner import Owner, owner_of_file

_WAITS_IN_FILE = re.compile(r"/(?:threading|queues?|selectors|connection|socket|ssl)\.py$|^torch/")
_WAITS_IN_STATEMENT = re.compile(
    r"\b(?:sleep|wait\w*|get|join|acquire|read\w*|recv\w*|accept|poll|select|synchronize)\("
)
_STARTED_BY_PYTHON = ("_bootstrap", "<module>")


def training_stack(threads: list[dict[str, Any]], trains: int) -> RawStack:
    """Return the stack of the thread with the id `trains`, continued into the backward pass if it waits for one."""
    stack: RawStack = next((thread["frames"] for thread in threads if thread["id"] == trains), [])
    if _is_in_backward(stack):
        # On a GPU, backward runs in a thread of torch's own, which Python did not start.
        for thread in threads:
            frames = thread["frames"]
            if thread["id"] != trains and frames and frames[-1][0] not in _STARTED_BY_PYTHON:
                return frames + stack
    return stack


def is_in_torch_distributed(stack: RawStack) -> bool:
    return any(file.endswith("/distributed_c10d.py") for _, file, _ in stack[:6])


def gil_holders_stack(
    threads: list[dict[str, Any]], training: RawStack, cut: Callable[[str], str], statement: Callable[[RawStack], str]
) -> RawStack:
    """For a rank that runs no Python although `training` has let go of the GIL, return the one thread that is awake.

    `cut` shortens a path to start at its package, and `statement` gives a stack's innermost line of code.
    """

    def is_asleep(stack: RawStack) -> bool:
        file = cut(stack[0][1])
        is_ours = owner_of_file(file) is Owner.OURS
        return is_ours or bool(_WAITS_IN_FILE.search(file) or _WAITS_IN_STATEMENT.search(statement(stack)))

    if not (is_in_torch_distributed(training) or _is_in_backward(training)):
        return []
    stacks = [thread["frames"] for thread in threads]
    awake = [stack for stack in stacks if stack and stack[-1][0] == "_bootstrap" and not is_asleep(stack)]
    return awake[0] if len(awake) == 1 else []


def _is_in_backward(stack: RawStack) -> bool:
    return bool(stack) and "/torch/autograd/" in stack[0][1]
