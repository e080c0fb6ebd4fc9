"""The one wrapper of ProcessGroup's methods. It counts this rank's calls, and shows each to its subscribers.

Those methods are the one place that all Python callers pass, early aliases and coalesced calls included. Calls that
start in C++, such as DDP's gradient all-reduces, do not.

A step can make hundreds of calls, each with cold processor caches. So a subscriber decides once for each group, method
and peer whether to listen, and a call costs one dictionary look-up plus the listeners that remain.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from unstall.device.lazy_torch import torch
from unstall.device.no_compile import keep_from_compiler, with_its_callees
from unstall.engine.binding import Binding, Slot
from unstall.engine.patch import Target
from unstall.ranks.methods import DDP_BUFFERS, DROPPED_IF_EMPTY, METHODS, NO_OPERATION, POINT_TO_POINT, Method

Listener = Callable[[tuple[Any, ...]], Callable[[Any], None] | None]
"""Called before a call is made, with its positional arguments, the group first. If it raises, the call is not made.

It may return a function, which gets the call's result: its Work, or None if the method has none. A listener must not
keep the group alive.
"""
Subscriber = Callable[[Any, Method, "Channel"], Listener | None]
"""Returns the listener for one method's calls on one channel of a group, or None to ignore them."""


@dataclass(eq=False, slots=True)
class Channel:
    """Calls that pair up in order: a group's collectives, or the messages from one of its members to another."""

    name: str
    """The same on every member. Empty if torch does not list the group, or if the calls have no fixed partner."""
    members: tuple[int, ...] = ()
    """Global ranks. For messages, the sender and then the receiver."""
    is_messages: bool = False
    calls: int = 0
    """How many this rank has made since the hook was installed. A listener's own call is not yet among them."""


class _Route(NamedTuple):
    channel: Channel
    listeners: tuple[Listener, ...]
    group: "weakref.ref[Any]"
    """Removes the route when the group dies, since another object may then take its id."""


channels: dict[str, Channel] = {}
"""By name. Names start again when the process group is made anew, and the counts go on."""
latest = Channel("")
"""The channel of this process's latest call."""

_subscribers: list[Subscriber] = []
_routes: dict[str, dict[Hashable, _Route]] = {name: {} for name in (*METHODS, DDP_BUFFERS)}
_bindings: list[Binding] = []
_lock = threading.RLock()


def subscribe(subscriber: Subscriber, first: bool = False) -> None:
    """Pass `first` if its listeners may delay or refuse a call, so that the others see only calls that are made."""
    with _lock:
        if not _subscribers:
            _install()
        _subscribers.insert(0 if first else len(_subscribers), subscriber)
        ask_again()


def unsubscribe(subscriber: Subscriber) -> None:
    """Takes no lock, since a forked child calls it."""
    if subscriber in _subscribers:
        _subscribers.remove(subscriber)
    ask_again()
    if not _subscribers:
        channels.clear()
        while _bindings:
            _bindings.pop().undo()


def ask_again() -> None:
    """Forget the subscribers' choices of listeners."""
    for routes in _routes.values():
        routes.clear()


def channel_of(group: Any, direction: str = "", peer: int = 0) -> Channel:
    """Return the channel of a group's collectives, or that of this rank's `send` to or `recv` from a member."""
    world = torch.distributed.distributed_c10d._world
    name, members = world.pg_names.get(group), tuple(world.pg_group_ranks.get(group, ()))
    if peer not in range(len(members)):
        return Channel("")
    if direction:
        mine, theirs = members[group.rank()], members[peer]
        members = (mine, theirs) if direction == "send" else (theirs, mine)
        name = f"{name}:{members[0]}>{members[1]}"
    name = f"{name}@{members[0]},{members[-1]},{len(members)}"
    return channels.setdefault(name, Channel(name, members, is_messages=bool(direction)))


def _install() -> None:
    keep_from_compiler(_hooked, _peer_key, _emptiness_key, _on_ddp_buffers)
    owner = torch.distributed.ProcessGroup
    for name, method in METHODS.items():
        if name in vars(owner):
            _bindings.append(Binding(Slot(owner, name), Target(name, substitute=functools.partial(_hooked, method))))
    slot = Slot(torch.nn.parallel.DistributedDataParallel, DDP_BUFFERS)
    if slot.content():
        _bindings.append(Binding(slot, Target(slot.name, substitute=_on_ddp_buffers)))


def _on_ddp_buffers(original: Callable[..., Any]) -> Callable[..., Any]:
    """Listeners see one call, however many broadcasts it takes."""
    hooked = _hooked(Method(DDP_BUFFERS, "BROADCAST"), lambda group, *args, **kwargs: original(*args, **kwargs))

    def broadcast_buffers(model: Any, *args: Any, **kwargs: Any) -> Any:
        return hooked(model.process_group, model, *args, **kwargs)

    return broadcast_buffers


def _hooked(method: Method, original: Callable[..., Any]) -> Callable[..., Any]:
    routes, add_route = _routes[method.name], with_its_callees(_add_route)
    key_of = _peer_key if method.operation == POINT_TO_POINT else None
    if method.name in DROPPED_IF_EMPTY:
        key_of = _emptiness_key

    def collective(*args: Any, **kwargs: Any) -> Any:
        global latest
        key = id(args[0]) if key_of is None else key_of(args)
        channel, listeners, _ = routes.get(key) or add_route(method, key, args)
        waiting: tuple[Callable[[Any], None], ...] = ()
        for listener in listeners:
            afterwards = listener(args)
            if afterwards is not None:
                waiting += (afterwards,)
        channel.calls += 1
        latest = channel
        work = original(*args, **kwargs)
        for afterwards in waiting:
            afterwards(work)
        return work

    return collective


def _peer_key(args: tuple[Any, ...]) -> tuple[int, int | None]:
    return id(args[0]), args[2] if len(args) > 2 and isinstance(args[2], int) else None


def _emptiness_key(args: tuple[Any, ...]) -> tuple[int, int | None]:
    is_empty = len(args) > 1 and isinstance(args[1], torch.Tensor) and args[1].numel() == 0
    return id(args[0]), None if is_empty else 0


def _add_route(method: Method, key: Any, args: tuple[Any, ...]) -> _Route:
    """`key` is the group's id, alone or with a peer. A peer of None stands for a call that has no partner."""
    group, routes = args[0], _routes[method.name]
    peer = key[1] if isinstance(key, tuple) else 0
    if peer is None or method.operation == NO_OPERATION:
        method, channel = method._replace(operation=NO_OPERATION), Channel("")
    else:
        channel = channel_of(group, method.name if method.operation == POINT_TO_POINT else "", peer)
    with _lock:
        listeners = tuple(filter(None, [subscriber(group, method, channel) for subscriber in _subscribers]))
        route = routes[key] = _Route(channel, listeners, weakref.ref(group, lambda _: routes.pop(key, None)))
    return route
