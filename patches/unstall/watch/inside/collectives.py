"""Writes each collective to the record, before torch issues it.

The methods of ProcessGroup are the one place that all Python callers pass, early aliases and coalesced calls included.
"""

import itertools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.device.no_compile import keep_from_compiler
from unstall.engine.binding import Binding, Slot
from unstall.engine.patch import Target
from unstall.watch import record
from unstall.watch.record import (
    BATCHES_BEGUN,
    CATALOG_BYTES,
    CATALOG_SIZE,
    COLLECTIVES,
    ENTRY,
    RING_ENTRIES,
    RING_START,
    Record,
)

OUR_FOLDER = __file__.rpartition("watch/inside")[0]

POINT_TO_POINT = "SEND/RECV"
GRADIENTS, BUFFERS = "DDP's gradients", "DDP's buffers"
# Method -> its operation, and the argument whose first tensor has the same size on every member. Names differ by
# release. Gathers and scatters are sized by one rank's share, so that their forms compare equal.
METHODS: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), ("ALLREDUCE", 0)),
    "broadcast": ("BROADCAST", 0),
    "reduce": ("REDUCE", 0),
    **dict.fromkeys(("allgather", "allgather_coalesced"), ("ALLGATHER", 0)),
    **dict.fromkeys(("_allgather_base", "all_gather_single"), ("ALLGATHER", 1)),
    **dict.fromkeys(("allgather_into_tensor_coalesced", "all_gather_single_coalesced"), ("ALLGATHER", 1)),
    "reduce_scatter": ("REDUCE_SCATTER", 1),
    **dict.fromkeys(("_reduce_scatter_base", "reduce_scatter_single"), ("REDUCE_SCATTER", 0)),
    **dict.fromkeys(("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"), ("REDUCE_SCATTER", 0)),
    **dict.fromkeys(("gather", "gather_single", "gather_into_tensor"), ("GATHER", 1)),
    "scatter": ("SCATTER", 0),
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single"), ("ALLTOALL", 1)),
    **dict.fromkeys(("barrier", "monitored_barrier"), ("BARRIER", None)),
    **dict.fromkeys(("send", "recv"), (POINT_TO_POINT, 0)),
}
# NCCL drops one of these if it is empty. NeMo 2's progress printer relies on that, and makes one on rank 0 alone.
DROPPED_IF_EMPTY = ("_allgather_base", "all_gather_single")
_PLUMBING = {"torch", "pytorch_lightning", "lightning", "lightning_fabric", "lightning_utilities", "torchmetrics"}
_DECORATORS = {"contextlib", "functools", "typing_extensions", "warnings", "_py_warnings", "wrapt"}
_DEEPEST = 32
_ROOM_FOR_GROUPS = 64 << 10
_Channel = tuple[int, Iterator[int]]
_NO_ROOM: _Channel = (0, itertools.count(1))


def replace_methods(replacement: Callable[[str, Any], Any]) -> list[Binding]:
    """Puts `replacement(name, original)` in place of each method that this torch has."""
    owner = torch.distributed.ProcessGroup
    return [
        Binding(Slot(owner, name), Target(name, substitute=lambda original, name=name: replacement(name, original)))  # type: ignore[misc]
        for name in METHODS
        if name in vars(owner)
    ]


class CollectiveLog:
    def __init__(self, into: Record) -> None:
        self._record = into
        self._count = itertools.count()  # a counter's next() is atomic, and autograd's threads issue collectives too
        self._channels: dict[Any, _Channel] = {}  # by the group's id, with the direction for sends and receives
        self._by_name: dict[str, _Channel] = {}
        self._sites: dict[tuple[int, int, int, str], int] = {}
        self._codes: list[CodeType] = []  # keeps their ids from being reused
        self._dtypes: dict[Any, int] = {None: 0}
        self._is_plumbing: dict[str, bool] = {}
        self._lock = threading.RLock()
        self._bindings: list[Binding] = []
        self.active = True

    def install(self) -> None:
        keep_from_compiler(*vars(CollectiveLog).values(), Record.add, _compact, _short)
        self._bindings = replace_methods(self._recorded)
        slot = Slot(torch.nn.parallel.DistributedDataParallel, "_distributed_broadcast_coalesced")
        if slot.content():
            self._bindings.append(Binding(slot, Target(slot.name, self._broadcast_buffers)))

    def remove(self) -> None:
        self.active = False
        while self._bindings:
            self._bindings.pop().undo()

    def note_gradients(self, group: Any) -> None:
        """DDP reduces its buckets from C++, out of our sight. One entry stands for them all."""
        self._write(group, id(group), "ALLREDUCE", GRADIENTS, 0, -1, None)

    def _broadcast_buffers(self, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        self._write(model.process_group, id(model.process_group), "BROADCAST", BUFFERS, 0, -1, None)
        return original(model, *args, **kwargs)

    def _recorded(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        operation, sized_by = METHODS[name]
        has_root, has_peer, write = name in ("broadcast", "reduce"), operation == POINT_TO_POINT, self._write
        may_be_dropped = name in DROPPED_IF_EMPTY

        def recorded_collective(group: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                tensor = args[sized_by] if sized_by is not None and sized_by < len(args) else None
                while type(tensor) is list:
                    tensor = tensor[0] if tensor else None
                dtype, elements = (None, 0) if tensor is None else (tensor.dtype, tensor.numel())
                root = getattr(args[-1], "rootRank", -1) if has_root and args else -1
                key = (id(group), name, args[1]) if has_peer else id(group)
                if elements or not may_be_dropped:
                    write(group, key, operation, dtype, elements, root, sys._getframe(1))
            except Exception:  # such as arguments that torch is about to refuse, in better words
                pass
            return original(group, *args, **kwargs)

        return recorded_collective

    def _write(self, group: Any, key: Any, operation: str, dtype: Any, elements: int, root: int, caller: Any) -> None:
        if not self.active:
            return
        channel, sequences = self._channels.get(key) or self._add_channel(group, key)
        frame, depth, is_plumbing = caller, 0, self._is_plumbing
        while frame and depth < _DEEPEST:
            passes = is_plumbing.get(frame.f_code.co_filename)
            if not (self._classify(frame) if passes is None else passes) or (outer := frame.f_back) is None:
                break
            frame, depth = outer, depth + 1
        place = (id(frame.f_code), frame.f_lasti, depth, operation) if frame else (0, 0, -1, operation)
        site = self._sites.get(place) or self._add_site(place, caller)
        kind = self._dtypes.get(dtype)
        if kind is None:
            kind = self._add_dtype(dtype)
        into, index, sequence = self._record, next(self._count), next(sequences)
        fields, offset = into.fields, RING_START + index % RING_ENTRIES * ENTRY.size
        ENTRY.pack_into(into.memory, offset, channel, sequence, site, kind, elements, root, fields[BATCHES_BEGUN])
        into.issued[channel] = sequence
        fields[COLLECTIVES] = index + 1

    def _classify(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        passes = package in _PLUMBING or package in _DECORATORS or file.startswith(OUR_FOLDER)
        passes = (
            passes and "/loops/" not in file and not file.startswith(OUR_FOLDER + "device")
        )  # no user's line lies beyond
        if len(self._is_plumbing) < 4096:  # generated code can bring new file names for ever
            self._is_plumbing[file] = passes
        return passes

    def _add_channel(self, group: Any, key: Any) -> _Channel:
        world = torch.distributed.distributed_c10d._world
        name, members = world.pg_names.get(group), list(world.pg_group_ranks.get(group, ()))
        if members and isinstance(key, tuple):
            mine, peer = members[group.rank()], members[key[2]]
            members = [mine, peer] if key[1] == "send" else [peer, mine]
            name = f"{name}:{members[0]}>{members[1]}"
        with self._lock:
            channel = _NO_ROOM  # also for a group that torch does not list, and for one with nobody to wait for
            if len(members) > 1:
                # Names start again at 0 when the process group is made anew.
                label, number = f"{name}@{members[0]},{members[-1]},{len(members)}", len(self._by_name) + 1
                described = {"name": label, "members": _compact(members)}
                if label in self._by_name:
                    channel = self._by_name[label]
                elif number < record.CHANNELS and self._record.add("channel", number, described):
                    channel = self._by_name[label] = (number, itertools.count(1))
            self._channels[key] = channel
        weakref.finalize(group, self._channels.pop, key, None).atexit = False
        return channel

    def _add_site(self, place: tuple[int, int, int, str], caller: FrameType | None) -> int:
        if self._record.fields[CATALOG_BYTES] > CATALOG_SIZE - _ROOM_FOR_GROUPS:
            return 0
        frames = [frame for frame, _ in itertools.islice(traceback.walk_stack(caller), place[2] + 1)] if caller else []
        # One frame a file says enough about how the call came about.
        innermost = {frame.f_code.co_filename: frame for frame in reversed(frames)}
        where = [
            [frame.f_code.co_name, _short(file), frame.f_lineno or 0]
            for frame in frames
            if innermost[file := frame.f_code.co_filename] is frame
            if frame is frames[-1] or not (file.startswith(OUR_FOLDER) or "/torch/distributed/" in file)
        ]
        with self._lock:
            number = len(self._sites) + 1
            self._record.add("site", number, [place[3], where])
            self._sites[place] = number
            self._codes += [frame.f_code for frame in frames[-1:]]
        return number

    def _add_dtype(self, dtype: Any) -> int:
        with self._lock:
            number = self._dtypes.setdefault(dtype, len(self._dtypes))
            self._record.add("dtype", number, str(dtype).removeprefix("torch."))
        return number


def _compact(members: list[int]) -> Any:
    regular = range(members[0], members[0] + (members[1] - members[0]) * len(members), members[1] - members[0] or 1)
    return {"range": [regular.start, regular.stop, regular.step]} if list(regular) == members else members


def _short(file: str) -> str:
    return file.replace(OUR_FOLDER, "unstall/").rpartition("site-packages/")[2]
