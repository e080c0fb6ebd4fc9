"""Put one wrapper in place of one function, and take it out again."""

import functools
import importlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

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
        if not isinstance(slot.function(), FunctionType):
            raise AttributeError(f"{path} is not a plain function")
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
    def __init__(self, slot: Slot, wrapper: Callable[..., Any]) -> None:
        self._slot = slot
        self._original = slot.content()
        self._active = True
        original = slot.function()

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if self._active else original(*args, **kwargs)

        _wrapped[patched] = original
        self._installed = self._original.getter(patched) if isinstance(self._original, property) else patched
        setattr(slot.owner, slot.name, self._installed)

    def undo(self) -> None:
        """If another tool has wrapped ours since, its wrapper stays and ours only passes calls through."""
        self._active = False
        if self._slot.content() is self._installed:
            setattr(self._slot.owner, self._slot.name, self._original)
