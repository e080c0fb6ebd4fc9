"""Compares the calls that a group's ranks make at one point. Pure functions, and the words for what they find."""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import NamedTuple

from unstall.errors import RanksDisagree
from unstall.majority import camps, minority, name_ranks

# What a rank can report in place of an operation's name. Each is worded to follow "nothing, but".
FROM_CPP = "a collective that starts in C++, such as DDP's"
BLOCKED = "it is blocked in another call, which waits for a rank above"
FINISHED = "it has finished its run"
UNKNOWN = ""
_MOST_SIDES_SHOWN = 4


class Call(NamedTuple):
    """One rank's call in a group."""

    operation: str
    size: int = 0
    """In bytes, or 0 if it has none."""
    key: str = ""
    """The logged value that the call reduces, if any, as `describe_key` names it."""
    how: str = ""
    """The reduction and dtype."""
    site: str = ""
    """The line that first logged the key. Ranks may differ in this."""

    def without_site(self) -> "Call":
        return self._replace(site="")


class Answer(NamedTuple):
    """A rank's reply when it is asked which call it makes."""

    call: Call
    keys: tuple[str, ...] = ()
    """The keys that the rank has logged so far."""


class Side(NamedTuple):
    """The ranks that make one and the same call."""

    call: Call
    ranks: list[int]


@dataclass(frozen=True)
class Comparison:
    """The ranks of one group, sorted by the call that they make at one point."""

    sides: list[Side]
    """Smallest first. Ranks whose call is unknown are on none."""
    group_size: int
    when: str
    mixes_keys: bool
    """Whether a rank's key meets a different one that this same rank also logs."""

    @property
    def keys(self) -> set[str]:
        return {side.call.key for side in self.sides if side.call.key}

    @property
    def differs_in_keys(self) -> bool:
        return len(self.sides) > 1 and bool(self.keys)

    @property
    def cannot_pair(self) -> bool:
        """A rank that has finished proves nothing, since the program may make a matching call after the run."""
        calls = [side.call for side in self.sides if side.call.operation != FINISHED]
        return len({call.operation for call in calls}) > 1 or len({call.size for call in calls if call.size}) > 1

    @property
    def is_proof(self) -> bool:
        return self.differs_in_keys and (self.cannot_pair or self.mixes_keys)

    def has(self, operation: str) -> bool:
        return any(side.call.operation == operation for side in self.sides)

    def error(self) -> RanksDisagree:
        return RanksDisagree(
            f"ranks differ in the logged value that they reduce next, {self.when}:\n{self._lines()}\n"
            "That would hang, or mix different values. Every rank must log the same sync_dist=True keys and "
            "torchmetrics objects, in the same order and batch, and after the same collectives. Log a value that "
            "only some ranks have without sync_dist. "
            "Read trainer.callback_metrics at an epoch's end on every rank or on none.",
            "rank_divergent_logging",
            self._odd_ranks(),
        )

    def warning(self) -> str:
        return (
            f"one collective reduces different things on different ranks, {self.when}:\n{self._lines()}\n"
            "The job goes on as it would without unstall. If that is not meant, log the same sync_dist=True keys on "
            "every rank, in the same order."
        )

    def to_json(self) -> str:
        return json.dumps(astuple(self))

    @classmethod
    def from_json(cls, text: str) -> "Comparison":
        sides, *rest = json.loads(text)
        return cls([Side(Call(*call), ranks) for call, ranks in sides], *rest)

    def _odd_ranks(self) -> list[int]:
        """Ranks that reduce no key count as one side, whatever they do in its place."""
        reductions = {rank: (side.call.key, side.call.how) for side in self.sides for rank in side.ranks}
        return minority(camps(reductions, reductions.get), self.group_size)

    def _lines(self) -> str:
        lines = [f"  {name_ranks(ranks)}: {_describe(call)}" for call, ranks in self.sides[:_MOST_SIDES_SHOWN]]
        if len(self.sides) > _MOST_SIDES_SHOWN:
            lines.append(f"  and {len(self.sides) - _MOST_SIDES_SHOWN} more")
        return "\n".join(lines)


def compare(answers: Mapping[int, Answer], group_size: int, when: str) -> Comparison:
    """`answers` is by rank, and need not have the whole group."""
    calls = {rank: answer.call for rank, answer in sorted(answers.items()) if answer.call.operation != UNKNOWN}
    sides = [Side(calls[ranks[0]], ranks) for ranks in camps(calls, lambda rank: calls[rank].without_site())]
    keys = {call.key for call in calls.values()}
    mixes_keys = any(
        key != call.key and key in keys for rank, call in calls.items() if call.key for key in answers[rank].keys
    )
    return Comparison(
        sorted(sides, key=lambda side: (len(side.ranks), not side.call.key)), group_size, when, mixes_keys
    )


def describe_key(name: str, dataloader: int | None, level: str) -> str:
    """`level` is "step" or "epoch". A name's two levels are two keys, as they are to a logger."""
    of_dataloader = "" if dataloader is None else f" of dataloader {dataloader}"
    return f"{name!r}{of_dataloader}, each {level}"


def _describe(call: Call) -> str:
    if call.key:
        name, _, level = call.key.rpartition(", ")
        details = f"{call.how}, {level}" if call.how else level
        return f"{name} ({details}), logged at {call.site}"
    if call.operation in (FROM_CPP, BLOCKED, FINISHED):
        return f"nothing, but {call.operation}"
    size = f" of {call.size} bytes" if call.size else ""
    return f"nothing, but its own {call.operation}{size}"
