"""Works out which global rank each speaker is, and merges all notes into one body of evidence.

A number in a log may be a rank, a node, a rank within a node or a rank within a group. It is taken for a global rank
only where nothing contradicts that.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from unstall.diagnose.evidence import Collective, Evidence, Process, Sign
from unstall.diagnose.readers.notebook import Notebook, latest_stacks
from unstall.diagnose.readers.prefixes import NOBODY, Speaker

_MOST_RANKS_IN_A_NODE = 8
_DURATION = re.compile(r"ran\s*for\s*(\d+)\s*m")
_Key = tuple[object, ...]


def merge(notebooks: list[Notebook]) -> Evidence:
    evidence = Evidence()
    spoken: list[tuple[Speaker, Process]] = []
    for notes in notebooks:
        job = notes.job
        evidence.world_size = max(evidence.world_size or 0, job.world_size or 0) or None
        evidence.groups |= job.groups
        evidence.settings |= job.settings
        evidence.events += job.events
        evidence.notes += job.notes
        spoken += ((Speaker(rank=process.rank, dump=process.label), process) for process in job.processes)
        owner = notes.owner if _has_one_author(notes) else NOBODY
        spoken += ((speaker.over(owner), process) for speaker, process in notes.processes.items())

    spoken = _join_native_stacks(spoken)
    directory = _Directory(spoken, evidence)
    merged: dict[int | str, Process] = {}
    for speaker, process in spoken:
        rank = directory.rank_of(speaker)
        label = "" if rank is not None else directory.label_of(speaker)
        process.host = process.host or speaker.host
        if rank is None and not (speaker.dump or speaker.pid or speaker.local_rank is not None):
            # Each timeout here may be another process's, even under the same rank within a group.
            evidence.events += process.events
            for found in process.collectives:
                label = f"the process at {found.source.file}:{found.source.line}"
                if found.operation:
                    merged[label] = Process(None, label, process.host, collectives=[found])
            continue
        merged.setdefault(label if rank is None else rank, Process(rank, label)).absorb(process)
    for process in merged.values():
        process.stacks = latest_stacks(process.stacks)
        process.events = list(dict.fromkeys(process.events))
        _name_groups(process)
    evidence.processes = sorted(merged.values(), key=lambda process: (process.rank is None, process.rank or 0))
    evidence.notes = list(dict.fromkeys(evidence.notes + sorted(directory.assumptions)))
    return evidence


def _join_native_stacks(spoken: list[tuple[Speaker, Process]]) -> list[tuple[Speaker, Process]]:
    """Gives gdb's dump the name of py-spy's of the same pid, unless that pid turns up on several nodes."""
    dumps: dict[_Key, list[int]] = defaultdict(list)
    for index, (speaker, process) in enumerate(spoken):
        if process.stacks and speaker.pid is not None:
            has_python = any(frame.is_python for stack in process.stacks for frame in stack.frames)
            dumps[has_python, speaker.task, speaker.host, speaker.pid].append(index)
    joined = list(spoken)
    for (is_python, *place), native in dumps.items():
        python = dumps.get((True, *place), [])
        if not is_python and len(native) == len(python) == 1:
            speaker, process = spoken[native[0]]
            joined[native[0]] = (speaker._replace(dump=spoken[python[0]][0].dump), process)
    return joined


def _has_one_author(notes: Notebook) -> bool:
    """A file named after a rank may still hold the whole job's output, or a dump of several processes."""
    speakers = notes.processes
    dumps = {
        speaker.pid or speaker.dump for speaker, process in speakers.items() if process.stacks and not process.events
    }
    ranks = {speaker.rank for speaker in speakers} - {None}
    timed_out = {speaker.group_rank for speaker, process in speakers.items() if process.saw(Sign.TIMED_OUT)} - {None}
    return len(ranks) <= 1 and len(timed_out) <= 1 and len(dumps) <= 1


def _keys(speaker: Speaker) -> Iterator[_Key]:
    """The ways in which another line could name the same process, the most exact first."""
    if speaker.pid is not None:
        yield "pid", speaker.task, speaker.host, speaker.pid
        yield "bare pid", speaker.pid
    if speaker.local_rank is not None:
        yield "local", speaker.task, speaker.host, speaker.local_rank
    if speaker.task is not None:
        yield "task", speaker.task
    elif speaker.host and speaker.pid is None and speaker.local_rank is None:
        yield "host", speaker.host


def _shared_names(spoken: list[tuple[Speaker, Process]], ranks: dict[_Key, set[int]]) -> set[object]:
    """Kinds of name that several ranks share here, as a task's number is when the task is torchrun."""
    users: dict[_Key, set[object]] = defaultdict(set)
    for speaker, process in spoken:
        for key in _keys(speaker):
            if process.stacks and not process.events:
                users[(*key, "dumps")].add(speaker.pid or speaker.dump)
            for collective in process.collectives:
                users[(*key, collective.sequence)].add(collective.group_rank)
    shared = {key[0] for key, seen in users.items() if len(seen) > 1}
    shared |= {key[0] for key, seen in ranks.items() if len(seen) > 1}
    tasks = [speaker for speaker, _ in spoken if speaker.task is not None]
    highest_task = max((speaker.task or 0 for speaker in tasks), default=0)
    highest_rank = max((max(speaker.rank or 0, speaker.group_rank or 0) for speaker in tasks), default=0)
    if highest_rank > 2 * highest_task or any(speaker.local_rank is not None for speaker in tasks):
        shared.add("task")
    if len({speaker.host for speaker, _ in spoken} - {""}) < 2:
        shared.add("host")
    return shared - {"bare pid"}


def _shows_one_node(speakers: list[Speaker], world_size: int | None) -> bool:
    if len({speaker.host for speaker in speakers} - {""}) > 1 or (world_size or 0) > _MOST_RANKS_IN_A_NODE:
        return False
    local = [speaker for speaker in speakers if speaker.local_rank is not None]
    agree = all(s.rank in (None, s.local_rank) and (s.group_rank or 0) <= (s.local_rank or 0) for s in local)
    return agree and not any(speaker.task for speaker in speakers)


def _shows_several_groups(spoken: list[tuple[Speaker, Process]]) -> bool:
    """Whether a rank differs from its rank within the group, or two processes print the same one."""
    durations: dict[_Key, set[str]] = defaultdict(set)
    for speaker, process in spoken:
        if None not in (speaker.rank, speaker.group_rank) and speaker.rank != speaker.group_rank:
            return True
        for collective in process.collectives:
            # From torch 2.1, which added sizes, a rank reports one timeout and aborts.
            key = (collective.group_rank, None if collective.size else collective.sequence)
            durations[key].update(_DURATION.findall(collective.source.text))
    return any(len(seen) > 1 for seen in durations.values())


class _Directory:
    def __init__(self, spoken: list[tuple[Speaker, Process]], evidence: Evidence) -> None:
        self.assumptions: set[str] = set()
        self._ranks: dict[_Key, set[int]] = defaultdict(set)
        speakers, size = [speaker for speaker, _ in spoken], evidence.world_size
        for speaker in speakers:
            if speaker.rank is not None:
                for key in _keys(speaker):
                    self._ranks[key].add(speaker.rank)
        # A node's ranks are consecutive, so one that shows both its numbers gives away those of its neighbours.
        self._first_ranks: dict[_Key, set[int]] = defaultdict(set)
        for speaker in speakers:
            if speaker.rank is not None and speaker.local_rank is not None and speaker.rank >= speaker.local_rank:
                self._first_ranks[speaker.task, speaker.host].add(speaker.rank - speaker.local_rank)
        self._shared = _shared_names(spoken, self._ranks)
        if evidence.settings.get("launcher") == "torchrun":
            self._shared |= {"task", "host"}
        self._one_node = _shows_one_node(speakers, size) and "several_hosts" not in evidence.settings
        self._tasks_are_ranks = "task" not in self._shared and all(
            ranks == {key[1]} for key, ranks in self._ranks.items() if key[0] == "task"
        )
        # Any group but the whole world has at most half of the ranks.
        highest = max((speaker.group_rank or 0 for speaker in speakers), default=0)
        self._sure_of_the_group = size is not None and (highest + 1) * 2 > size
        may_be_the_world = self._sure_of_the_group or "model_parallel" not in evidence.settings
        self._one_group = may_be_the_world and not _shows_several_groups(spoken)
        for speaker in speakers:
            if self._one_group and speaker.rank is None and speaker.group_rank is not None:
                for key in _keys(speaker):
                    if key[0] in ("pid", "local") and not self._ranks[key]:
                        self._ranks[key].add(speaker.group_rank)

    def rank_of(self, speaker: Speaker) -> int | None:
        if speaker.rank is not None:
            return speaker.rank
        for key in _keys(speaker):
            is_usable = self._is_only_owner_of_pid(speaker) if key[0] == "bare pid" else key[0] not in self._shared
            if is_usable and len(self._ranks.get(key, ())) == 1:
                return next(iter(self._ranks[key]))
        firsts = self._first_ranks.get((speaker.task, speaker.host), ())
        if speaker.local_rank is not None and len(firsts) == 1 and (speaker.task is not None or speaker.host):
            return min(firsts) + speaker.local_rank
        if speaker.local_rank is not None and self._one_node:
            self.assumptions.add("Local ranks are taken for global ones, because the input shows only one node.")
            return speaker.local_rank
        if speaker.task is not None and speaker.local_rank is None and self._tasks_are_ranks:
            return speaker.task
        if speaker.group_rank is not None and self._one_group:
            if not self._sure_of_the_group:
                self.assumptions.add("[Rank N] counts within a group. It is taken for the global rank here.")
            return speaker.group_rank
        return None

    def _is_only_owner_of_pid(self, speaker: Speaker) -> bool:
        """Containers hand out the same pids on every node."""
        return self._one_node or (speaker.task is None and not speaker.host)

    def label_of(self, speaker: Speaker) -> str:
        if speaker.dump:
            return speaker.dump
        parts = {"host": speaker.host or None, "task": speaker.task, "pid": speaker.pid}
        if speaker.pid is None:
            parts["local rank"] = speaker.local_rank
        return " ".join(f"{name} {value}" for name, value in parts.items() if value is not None)


def _name_groups(process: Process) -> None:
    """A timeout's line has no group. A status line or a flight recorder gives it, for the same sequence number."""
    named = {c.sequence: c for c in process.collectives if c.group != "?" and not c.finished}
    best: dict[_Key, Collective] = {}
    for collective in sorted(process.collectives, key=lambda c: (c.group_rank is None, bool(c.operation))):
        if collective.group == "?" and collective.sequence in named:
            collective = replace(collective, group=named[collective.sequence].group)
        key = (collective.group, collective.sequence, collective.group_rank if collective.group == "?" else None)
        known = best.get(key)
        best[key] = replace(collective, call_site=collective.call_site or known.call_site) if known else collective
    process.collectives = list(best.values())
