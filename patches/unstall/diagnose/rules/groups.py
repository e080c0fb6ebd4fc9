"""Sorts collectives into process groups. Sequence numbers mean something only within one."""

from collections import defaultdict
from dataclasses import dataclass, field

from unstall.diagnose.evidence import WORLD, Collective, Evidence, Process

Issued = tuple[Process, Collective]
"""A collective, with the process that issued it."""
_SENDS_AND_RECEIVES = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED")


@dataclass
class Group:
    """A process group, with the collectives that its members are seen to have issued."""

    name: str
    entries: list[Issued] = field(default_factory=list)
    members: list[int] | None = None  # None where they are not known
    certain: bool = True  # False if its entries could come from several groups

    def waits(self) -> list[Issued]:
        """Each process's oldest unfinished collective."""
        oldest: dict[int, Issued] = {}
        for process, collective in self.entries:
            known = oldest.get(id(process))
            if not collective.finished and (not known or (collective.sequence or 0) < (known[1].sequence or 0)):
                oldest[id(process)] = (process, collective)
        return list(oldest.values())


def groups_of(evidence: Evidence) -> list[Group]:
    by_name: dict[str, list[Issued]] = defaultdict(list)
    for process in evidence.processes:
        for collective in process.collectives:
            if collective.operation not in _SENDS_AND_RECEIVES:
                by_name[collective.group].append((process, collective))
    world = list(range(min(evidence.world_size, 1 << 20))) if evidence.world_size else None
    groups = []
    for name, entries in by_name.items():
        if name.startswith("?"):
            groups += _unnamed_groups(name, entries, evidence, world)
        else:
            groups.append(Group(name, entries, evidence.groups.get(name, world if name == WORLD else None)))
    return groups


def _unnamed_groups(name: str, entries: list[Issued], evidence: Evidence, world: list[int] | None) -> list[Group]:
    pairs = {(p.rank, c.group_rank) for p, c in entries if p.rank is not None and c.group_rank is not None}
    size = max((collective.group_rank or 0 for _, collective in entries), default=0) + 1
    if all(process.rank is not None for process, _ in entries) and all(rank == within for rank, within in pairs):
        if world and size * 2 > len(world):
            return [
                Group(WORLD if name == "?" else name, entries, world, certain="model_parallel" not in evidence.settings)
            ]
        return [Group(name, entries, certain=False)]
    if stride := _stride(pairs, size):
        by_first: dict[int, list[Issued]] = defaultdict(list)
        for process, collective in entries:
            if process.rank is not None and collective.group_rank is not None:
                by_first[process.rank - collective.group_rank * stride].append((process, collective))
        return [Group(f"of rank {first}", found, certain=name != "?") for first, found in by_first.items()]
    # Without global ranks, one sequence number is one group, unless some rank within a group turns up twice there.
    by_sequence: dict[int | None, list[Issued]] = defaultdict(list)
    for entry in entries:
        by_sequence[entry[1].sequence].append(entry)
    apart = (found for found in by_sequence.values() if len({c.group_rank for _, c in found}) == len(found))
    return [Group(name, found, certain=False) for found in apart]


def _stride(pairs: set[tuple[int, int]], size: int) -> int | None:
    """The distance between neighbours, if exactly one regular layout such as Megatron's explains every pair."""
    rank, within = max(pairs, key=lambda pair: pair[1], default=(0, 0))
    if within == 0:
        return None
    strides = range(1, min(rank // within, 8192) + 1)
    fits = [stride for stride in strides if all(rank // stride % size == within for rank, within in pairs)]
    return fits[0] if len(fits) == 1 else None
