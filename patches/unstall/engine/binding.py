"""Put one wrapper in place of one function, and take it out again."""

import functools
import importlib
import weakref
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

from unstall.engine.patch import Target

# Our wrappers, each with the function under it. Not an attribute, which functools.wraps would copy to a stranger's.
_wrapped: "weakref.WeakKeyDictionary[Any, FunctionType]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Slot:
    """The place in a module or class that holds a target."""

    owner: Any
    name: str

    @classmethod
    def find(cls, path: str) -> "Slot":
        module, _, member = path.partition(":")
        *parents, name = member.split(".")
        slot = cls(functools.reduce(getattr, parents, importlib.import_module(module)), name)
        if slot.content() is None:
            raise AttributeError(f"{path} is missing")
        return slot

    def content(self) -> Any:
        return vars(self.owner).get(self.name)

    def function(self) -> Any:
        content = self.content()
        return content.fget if isinstance(content, property) else content

    def stock_function(self) -> FunctionType:
        function = self.function()
        while function in _wrapped:
            function = _wrapped[function]
        return function


class Binding:
    def __init__(self, slot: Slot, target: Target) -> None:
        self._slot = slot
        self._original = slot.content()
        self._active = True
        self._installed = target.substitute(self._original) if target.substitute else self._wrap(target.wrapper)
        setattr(slot.owner, slot.name, self._installed)

    def _wrap(self, wrapper: Any) -> Any:
        original = self._slot.function()

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if self._active else original(*args, **kwargs)

        _wrapped[patched] = original
        return self._original.getter(patched) if isinstance(self._original, property) else patched

    def undo(self) -> None:
        """If another tool has wrapped ours since, its wrapper stays and ours only passes calls through."""
        self._active = False
        if self._slot.content() is self._installed:
            setattr(self._slot.owner, self._slot.name, self._original)


def drop_wrapper_frames(error: BaseException) -> None:
    """Takes out of its traceback the wrappers that only passed the call on. One that did the failing work stays."""
    last = error.__traceback__
    while last and (trace := last.tb_next):
        if trace.tb_next and _passed_on(trace.tb_frame, trace.tb_next.tb_frame):
            last.tb_next = trace.tb_next
        else:
            last = trace


def _passed_on(frame: FrameType, callee: FrameType) -> bool:
    if not str(frame.f_globals.get("__name__")).startswith("unstall."):
        return False
    called = (frame.f_locals.get(name) for name in ("original", "wrapper"))
    return any(getattr(function, "__code__", None) is callee.f_code for function in called)
