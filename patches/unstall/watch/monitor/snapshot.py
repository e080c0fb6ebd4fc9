"""One rank at one moment, and the form in which nodes exchange that."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from unstall.diagnose.evidence import Frame
from unstall.diagnose.readers.threads import shared
from unstall.watch import record
from unstall.watch.record import Error, Leaving, Phase

Frames = tuple[Frame, ...]
_SIZES_MAY_DIFFER = ("ALLTOALL", "GATHER", "SCATTER")


@dataclass(frozen=True, eq=False)
class Call:
    """Made by `call` alone, so equal ones are one object."""

    operation: str
    size: str
    site: Frames
    shape: str  # what all members must agree on


@lru_cache(maxsize=1 << 16)
def call(operation: str, size: str, site: Frames) -> Call:
    return Call(operation, size, site, operation if operation in _SIZES_MAY_DIFFER else f"{operation} {size}")


class History(NamedTuple):
    """A rank's recent calls in one group."""

    members: range | list[int]
    issued: int
    first: int  # the sequence number of calls[0]
    calls: tuple[Call, ...]
    turns: tuple[int, ...] = ()  # each call's place among all that the rank has made; dropped in a large job

    def at(self, sequence: int) -> Call | None:
        return self.calls[sequence - self.first] if 0 <= sequence - self.first < len(self.calls) else None

    def between(self, first: int, last: int) -> "History":
        first = max(first, self.first)
        return History(self.members, self.issued, first, self.calls[first - self.first : max(0, last + 1 - self.first)])


@dataclass
class Snapshot:
    rank: int
    world: int
    host: str
    monitor: str
    fields: list[int]
    quiet: float = 0.0
    """Seconds since its record last changed, by its own node's clock."""
    is_stopped: bool = False
    dead_for: float | None = None
    status: int | None = None
    """Its exit status, or minus the signal, where that could be seen."""
    crash: str = ""
    """faulthandler's name for a fatal signal."""
    crashed_in_python: bool = False
    """As opposed to a thread of a library's own."""
    error: dict[str, Any] | None = None
    answered: bool = False
    """If not, and it runs, some thread holds the GIL."""
    calls_peers: bool = False
    """It is inside torch.distributed now. After an error, `stack` is where that was raised."""
    in_our_code: bool = False
    in_a_guard: bool = False
    """One of ours, which may be about to raise an error that says more than a verdict could."""
    statement: str = ""
    has_device: bool = False
    device: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    recent: list[str] = field(default_factory=list)
    is_trimmed: bool = False
    stack: Frames = ()
    threads: dict[str, Frames] = field(default_factory=dict)
    histories: dict[str, History] = field(default_factory=dict)

    @property
    def phase(self) -> Phase:
        return Phase(self.fields[record.PHASE])

    @property
    def is_dead(self) -> bool:
        return self.dead_for is not None

    @property
    def is_exiting(self) -> bool:
        return self.fields[record.LEAVING] == Leaving.EXITING

    @property
    def batches_done(self) -> int:
        """By the device, if it could be asked."""
        return self.device.get("done", self.fields[record.BATCHES_DONE])

    @property
    def device_lags(self) -> bool:
        return self.batches_done < self.fields[record.BATCHES_DONE]

    @property
    def raised(self) -> bool:
        """An error, as opposed to SystemExit or KeyboardInterrupt."""
        return self.error is not None and "Exception" in self.error["types"]

    @property
    def failed_by_error(self) -> bool:
        is_decisive = self.fields[record.ERROR] == Error.DECISIVE
        return self.raised and (is_decisive or (self.is_dead and self.is_exiting and bool(self.status)))

    @property
    def died_silently(self) -> bool:
        """Killed in the midst of training. Afterwards a script may well end with os._exit."""
        in_training = self.phase not in (Phase.OUTSIDE, Phase.TEARDOWN)
        return self.is_dead and in_training and not self.crash and self.error is None


def pack(snapshots: list[Snapshot]) -> dict[str, Any]:
    """Stacks and calls repeat between ranks, so each is stored once."""
    stacks: dict[Frames, int] = {}
    calls: dict[Call, int] = {}

    def stack(frames: Frames) -> int:
        return stacks.setdefault(frames, len(stacks))

    def history(of: History) -> list[Any]:
        members = of.members
        compact = {"range": [members.start, members.stop, members.step]} if isinstance(members, range) else members
        return [compact, of.issued, of.first, [calls.setdefault(each, len(calls)) for each in of.calls], of.turns]

    ranks = [
        vars(snapshot)
        | {
            "stack": stack(snapshot.stack),
            "threads": {name: stack(frames) for name, frames in snapshot.threads.items()},
            "histories": {name: history(of) for name, of in snapshot.histories.items()},
        }
        for snapshot in snapshots
    ]
    return {"ranks": ranks, "calls": [[c.operation, c.size, stack(c.site)] for c in calls], "stacks": list(stacks)}


def unpack(packed: dict[str, Any]) -> list[Snapshot]:
    stacks = [shared(tuple(Frame(*frame) for frame in frames)) for frames in packed["stacks"]]
    calls = [call(operation, size, stacks[site]) for operation, size, site in packed["calls"]]
    snapshots = [Snapshot(**values) for values in packed["ranks"]]
    for snapshot, values in zip(snapshots, packed["ranks"], strict=True):
        snapshot.stack = stacks[values["stack"]]
        snapshot.threads = {name: stacks[index] for name, index in values["threads"].items()}
        snapshot.histories = {
            name: History(members_of(members), issued, first, _shared_calls(*(calls[i] for i in indices)), tuple(turns))
            for name, (members, issued, first, indices, turns) in values["histories"].items()
        }
    return snapshots


@lru_cache(maxsize=256)
def _shared_calls(*calls: Call) -> tuple[Call, ...]:
    """A group's members have made the same ones, and so have those of like groups."""
    return calls


def members_of(compact: Any) -> range | list[int]:
    return range(*compact["range"]) if isinstance(compact, dict) else compact
