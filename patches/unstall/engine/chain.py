"""All our wrappers of one function, as one chain.

**The order.** A patch that comes later in `fixes.PATCHES` wraps outside one that comes earlier, whichever is bound
first. So `first_error` lies outside `watchdog`, and `watchdog` outside the patches whose work it watches. Wrappers with
no place in that list, such as the sync trace's, lie outside them all, the newest outermost.

The library holds one function of ours for each chain, its entry. Wrappers come and go behind the entry, so another
tool's wrapper of it, or an alias taken early, always gets the current chain.
"""

import bisect
import functools
import inspect
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from unstall.engine.slot import Slot

OUTERMOST = math.inf

# By the entry's id. Neither an attribute, which functools.wraps copies, nor equality, which wrapt's proxies forward.
_chains: "weakref.WeakValueDictionary[int, Chain]" = weakref.WeakValueDictionary()
_linked_code: set[CodeType] = set()


@dataclass(frozen=True, eq=False)
class Link:
    """One wrapper in a chain."""

    wrapper: Callable[..., Any]
    position: float
    """A higher one lies further out."""


class Chain:
    """Holds a slot from its first link's arrival until its last link's removal."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._links: list[Link] = []  # innermost first
        self._original = slot.content()
        self._stock = self._call = slot.function()

        @functools.wraps(self._stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self._call(*args, **kwargs)

        self._installed = self._original.getter(patched) if isinstance(self._original, property) else patched
        _chains[id(patched)] = self
        slot.put(self._installed)

    @classmethod
    def of(cls, slot: Slot) -> "Chain":
        """The chain that the slot's calls go through, or else a new one around what the slot holds.

        Another tool's wrapper is looked through only if it names what it wraps, as `functools.wraps` does.
        """
        function = inspect.unwrap(slot.function(), stop=lambda function: id(function) in _chains)
        chain = _chains.get(id(function))
        return chain if chain and chain._slot == slot else cls(slot)

    def add(self, link: Link) -> None:
        bisect.insort(self._links, link, key=lambda each: each.position)
        self._connect()

    def remove(self, link: Link) -> None:
        """If another tool has wrapped the entry, its wrapper stays, and an empty chain only passes calls on."""
        self._links = [each for each in self._links if each is not link]
        self._connect()
        if not self._links:
            self._slot.restore(self._original, self._installed)

    def _connect(self) -> None:
        # A partial adds no Python frame to a call. To the wrapper outside, it has stock's name and signature.
        call = self._stock
        for link in self._links:
            call = functools.update_wrapper(functools.partial(link.wrapper, call), self._stock)
        self._call = call
        functions = (self._stock, *(link.wrapper for link in self._links))
        _linked_code.update(function.__code__ for function in functions if hasattr(function, "__code__"))


def stock_function(slot: Slot) -> Any:
    """What the slot would hold without our wrappers."""
    function = slot.function()
    while id(function) in _chains:
        function = _chains[id(function)]._stock
    return function


def is_linked(code: CodeType) -> bool:
    """Whether a chain has ever passed calls to this code: a wrapper's, or that of the function under them."""
    return code in _linked_code
