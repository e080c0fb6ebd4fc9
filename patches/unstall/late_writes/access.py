"""Hear of each use of an object's attributes.

The object keeps its type and its `__dict__`, so it copies and pickles as before. Its class has our three hooks only
while somebody listens to one of its instances.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

Listener = Callable[[Any, str, Callable[[], Any]], Any]
"""Gets the object, the attribute's name, and a function that makes the access. Returns the access's result."""

_HOOKS = ("__getattribute__", "__setattr__", "__delattr__")
_IMMUTABLE_TYPE = 1 << 8  # CPython's Py_TPFLAGS_IMMUTABLETYPE

_listeners: dict[int, tuple[type, Listener]] = {}  # by the object's id
_instances: Counter[type] = Counter()
_own_hooks: dict[type, dict[str, Any]] = {}
_lock = threading.RLock()  # trainers in different threads may have loggers of one class


def can_listen(target: Any) -> bool:
    return not type(target).__flags__ & _IMMUTABLE_TYPE


def listener_of(target: Any) -> Listener | None:
    entry = _listeners.get(id(target))
    return entry[1] if entry else None


def listen(target: Any, listener: Listener) -> None:
    """The caller keeps `target` alive until `stop_listening`. An object has one listener at a time."""
    cls = type(target)
    with _lock:
        _listeners[id(target)] = cls, listener
        _instances[cls] += 1
        if _instances[cls] == 1:
            _own_hooks[cls] = {name: vars(cls)[name] for name in _HOOKS if name in vars(cls)}
            for name in _HOOKS:
                type.__setattr__(cls, name, _hook(getattr(cls, name)))


def stop_listening(target: Any) -> None:
    with _lock:
        cls, _ = _listeners.pop(id(target))
        _instances[cls] -= 1
        if _instances[cls]:
            return
        del _instances[cls]
        own = _own_hooks.pop(cls)
        for name in _HOOKS:
            if name in own:
                type.__setattr__(cls, name, own[name])
            else:
                type.__delattr__(cls, name)


@contextmanager
def before_first_use(target: Any, act: Callable[[], object]) -> Iterator[None]:
    """Within the block, call `act` when `target` is first used by this thread. A `target` of None is never used."""
    thread = threading.get_ident()

    def listener(target: Any, name: str, proceed: Callable[[], Any]) -> Any:
        if threading.get_ident() == thread:
            stop_listening(target)
            act()
        return proceed()

    if can_listen(target) and listener_of(target) is None:
        listen(target, listener)
    try:
        yield
    finally:
        if listener_of(target) is listener:
            stop_listening(target)


def _hook(original: Callable[..., Any]) -> Callable[..., Any]:
    def access(target: Any, name: str, *value: Any) -> Any:
        entry = _listeners.get(id(target))
        if entry is None or name == "__class__":  # which `isinstance` reads
            return original(target, name, *value)
        return entry[1](target, name, partial(original, target, name, *value))

    return access
