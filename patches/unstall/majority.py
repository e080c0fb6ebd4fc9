"""Ranks grouped by what they did: which of them are the odd ones out, and how to name them in a message."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def camps(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Group the items that agree on the key, the largest group first."""
    found: dict[Hashable, list[Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return sorted(found.values(), key=len, reverse=True)


def minority(split: Sequence[Sequence[Item]], total: int | None = None) -> list[Item]:
    """Return the items outside the largest camp, or none unless that camp holds more than half of `total`.

    A tie does not say who is wrong. `total` is for when some have not been heard from; it defaults to all the items.
    """
    if total is None:
        total = sum(len(camp) for camp in split)
    for largest in split:
        if 2 * len(largest) > total:
            return [item for camp in split if camp is not largest for item in camp]
    return []


def rank_ranges(ranks: Iterable[int], most: int = 12) -> str:
    """`0-2, 5` for [0, 1, 2, 5]. Ranks past the first `most` ranges are only counted."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    rest = sum(last - first + 1 for first, last in runs[most:])
    return f"{text} and {rest:,} more" if rest else text


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    distinct = set(ranks)
    noun = "ranks" if len(distinct) > 1 else "rank"
    return f"{noun} {rank_ranges(distinct)}"
