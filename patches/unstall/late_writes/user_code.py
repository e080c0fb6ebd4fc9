"""Tell what the user's code is doing from what Lightning and NeMo do by themselves."""

import dis
import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from unstall.frames.owner import Owner, owner_of_module

_CALLS_HOOKS = re.compile(r"(pytorch_lightning|lightning\.pytorch)\.(trainer\.call$|loops\.)")
# Names by which code gets at the job's state, or at the other ranks.
_PART_OF_THE_JOB = re.compile(
    r"trainer|pl_module|lightning_module|optimizer|scheduler|parameters$|state_dict|callback_metrics|should_stop"
    r"|strategy|distributed|^dist$|all_reduce|gather|broadcast|barrier"
)


def asked_by_user() -> bool:
    """Whether any of the user's code lies between this call and the loop or hook that Lightning is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        answer = _answer_at(frame.f_globals.get("__name__") or "")
        if answer is not None:
            return answer
        frame = frame.f_back
    return False


@lru_cache(maxsize=1024)
def _answer_at(module: str) -> bool | None:
    if owner_of_module(module) is Owner.USER:
        return True
    return False if _CALLS_HOOKS.match(module) else None


def is_users(function_or_class: Any) -> bool:
    return owner_of_module(getattr(function_or_class, "__module__", None) or "") is Owner.USER


def takes_part_in_job(logger: Any) -> bool:
    """Whether the user's code in this logger may look at the job, call a collective, or raise to end the job.

    Such a logger would act differently a batch later. We judge by the code alone, so all ranks agree, and a wrong yes
    only costs stock's wait.
    """
    return any(_raises(code) or any(map(_PART_OF_THE_JOB.search, _names(code))) for code in _code_of_a_write(logger))


def _code_of_a_write(logger: Any) -> Iterator[CodeType]:
    """The user's `log_metrics` and `save`, with the methods, properties and global functions that they name."""
    namespaces = [getattr(logger, "__dict__", {}), *map(vars, type(logger).__mro__)]
    pending = [space.get(name) for space in namespaces for name in ("log_metrics", "save")]
    seen = set()
    while pending:
        member = pending.pop()
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, staticmethod | classmethod | MethodType):
            member = member.__func__
        function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
        if not isinstance(function, FunctionType) or function in seen or not is_users(function):
            continue
        seen.add(function)
        for code in _with_nested(function.__code__):
            yield code
            pending += [space.get(name) for space in (*namespaces, function.__globals__) for name in code.co_names]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _names(code: CodeType) -> tuple[str, ...]:
    return code.co_names + code.co_freevars


def _raises(code: CodeType) -> bool:
    """With a `raise` statement. An `assert` compiles to one too, but is not expected to fail."""
    counts = Counter(instruction.opname for instruction in dis.get_instructions(code))
    return counts["RAISE_VARARGS"] > counts["LOAD_ASSERTION_ERROR"]
