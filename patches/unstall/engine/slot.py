"""The place in a library that a patch changes."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Slot:
    """A name in a module or class, which holds a target."""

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

    def put(self, content: Any) -> None:
        setattr(self.owner, self.name, content)

    def restore(self, original: Any, installed: Any) -> None:
        """Put `original` back, unless another tool has since put something of its own in place of `installed`."""
        if self.content() is installed:
            self.put(original)
