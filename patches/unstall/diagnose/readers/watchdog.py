"""What torch's process groups print when a collective goes wrong, from torch 1.13 on."""

import re
from dataclasses import replace

from unstall.diagnose.evidence import WORLD, Collective, Position, Sign
from unstall.diagnose.readers.lines import Line, spaced
from unstall.diagnose.readers.messages import TIMED_OUT
from unstall.diagnose.readers.notebook import Notebook
from unstall.diagnose.readers.prefixes import NOBODY, Speaker
from unstall.diagnose.readers.threads import frame_at

_N = r"\d{1,18}"
_TAG = spaced(
    rf"\[(?:PG (?:ID )?(?P<id>{_N}) )?(?:PG GUID (?P<name>\w{{1,64}}?))?(?:\([^)]{{0,80}}\))? "
    r"Rank (?P<rank>\d{1,7})\]"
)
_WORK = spaced(
    rf"WorkNCCL\((?:SeqNum=(?P<sequence>{_N}), )?OpType=(?P<operation>\w{{1,60}}), "
    rf"(?:NumelIn=(?P<size_in>\d{{1,20}}), NumelOut=(?P<size_out>\d{{1,20}}), )?(?:TensorShape=\[[^\]]{{0,80}}\]+, )?"
    rf"(?:Timeout\(ms\)=(?P<timeout>{_N})\))?(?: ran for (?P<ran>{_N}) m)?"
)
_POSITION = spaced(
    rf"[Ll]ast enqueued (?:NCCL )?work: (?P<issued>-?{_N}),(?: last completed (?:NCCL )?work: (?P<done>{_N})\D)?"
)
_DUMP_SIGNAL = spaced(r"Received a dump signal due to a collective timeout from (this local rank)?")
_FAILED_WORK = spaced(rf"(?:at (?:NCCL )?work|sequence id): ({_N})")
_FINGERPRINT = spaced(
    rf"(but )?Rank (\d{{1,7}}) is running (?:inconsistent )?collective: "
    rf"CollectiveFingerPrint\((?:SequenceNumber=({_N}),? )?"
    r"OpType=([A-Z_]{1,60})(?:, TensorShape=\[([^\]]{0,200})\](?:, TensorDtypes=(\w{1,40}))?)?"
)
_RANKS = r"(\d{1,7}(?:, \d{1,7}){0,5000})"
_ABSENT = spaced(
    rf"\[{_RANKS}\] finished collective #\d+, but didn't join|ranks \[{_RANKS}\] are the lagging"
    rf"|Ranks? {_RANKS} failed to pass monitoredBarrier"
)
# A key with a colon is a send's or a receive's, whose [0] is the lower of two ranks.
_NO_UNIQUE_ID = spaced(
    r"\[(\d{1,7})\] is setting up NCCL communicator and \w+ ncclUniqueId from \[0\].{0,60}key '[\d,]+'.{0,60}[Tt]imeout"
)
_CALLER = re.compile(r"\s*#(\d{1,3}) ?(\S{1,200}) from (\S{1,400}):(\d{1,9})\s*$")
_TRACE_FOLLOWS = spaced(r"Stack trace of the failed collective:")
_JOINED = spaced(rf"({_N})/({_N}) clients joined|world_size=({_N}), (?:worker_count|num_workers_joined)=({_N})")
_CALLERS_KEPT = 24
_CUES = re.compile(r"WorkNCCL|enqueued|Rank|didn't|lagging|joined|worker_count|UniqueId")


def operation_name(name: str) -> str:
    """One spelling for the watchdog's _ALLGATHER_BASE and the flight recorder's nccl:_all_gather_base."""
    name = name.rpartition(":")[2].partition(" ")[0].upper().replace("ALL_TO_ALL", "ALLTOALL").replace("ALL_", "ALL")
    return name.strip("_").removesuffix("_BARRIER")  # to NCCL, a barrier is an all-reduce


class WatchdogReader:
    def __init__(self, notes: Notebook) -> None:
        self._notes = notes
        self._seen: set[tuple[object, ...]] = set()
        self._timeouts: dict[Speaker, list[Collective]] = {}
        self._traced: list[Collective] = []

    def read(self, line: Line) -> None:
        if self._read_call_site(line) or not _CUES.search(line.text):
            return
        tags = list(_TAG.finditer(line.text))
        for work in _WORK.finditer(line.text):
            self._timeout(line, work, next((tag for tag in reversed(tags) if tag.start() < work.start()), None))
        if tags and tags[0]["id"]:
            self._group_status(line, tags[0])
        if fingerprints := _FINGERPRINT.findall(line.text):
            self._mismatch(line, fingerprints[0], fingerprints[-1])
        if waiter := _NO_UNIQUE_ID.search(line.text):
            # Members are in order, so a group in which a rank keeps its global number starts at rank 0.
            if line.speaker.rank == int(waiter[1]) or "/default_pg/0/" in line.text:
                self._notes.event(Speaker(rank=0), Sign.ABSENT, self._notes.source(line))
            else:
                self._notes.job_event(Sign.ABSENT, self._notes.source(line))
        # Any slow start prints the same counts while it waits, and leftovers in the store make too many join.
        joined = _JOINED.search(line.text) if TIMED_OUT.search(line.text) else None
        if joined and int(joined[1] or joined[4]) < int(joined[2] or joined[3]):
            self._notes.job_event(Sign.ABSENT, self._notes.source(line))
            self._notes.event(NOBODY, Sign.NO_RENDEZVOUS, self._notes.source(line))
        if absent := _ABSENT.search(line.text):
            for rank in re.findall(r"\d+", absent[absent.lastindex or 0]):
                self._notes.event(Speaker(group_rank=int(rank)), Sign.ABSENT, self._notes.source(line))

    def _mismatch(self, line: Line, own: tuple[str, ...], other: tuple[str, ...]) -> None:
        """What a rank says of the other's collective can be nonsense, so that never counts towards a majority."""
        of_another, rank, sequence, operation, shape, dtype = own
        if of_another:
            return
        source, size = self._notes.source(line), f"{''.join(shape.split())} {dtype}".rstrip()
        found = Collective("?", int(sequence or 0), operation_name(operation), source, size, False, int(rank))
        self._notes.collective(line.speaker._replace(group_rank=int(rank)), found)
        if other[2:4] == own[2:4] and other[4] and other[4:] != own[4:]:
            self._notes.event(NOBODY, Sign.SIZES_DIFFER, source)
        else:
            self._notes.event(NOBODY, Sign.SIGNATURE, source, "collectives_differ")

    def _read_call_site(self, line: Line) -> bool:
        """With the flight recorder on, the Python that issued the collective follows its timeout, with no prefix."""
        caller = _CALLER.match(line.text) if self._traced else None
        if caller:
            for index, known in enumerate(self._traced):
                if len(known.call_site) == int(caller[1]) < _CALLERS_KEPT:
                    self._traced[index] = replace(known, call_site=(*known.call_site, frame_at(*caller.groups()[1:])))
        elif line.text.strip():
            self._traced = self._timeouts.get(line.speaker, []) if _TRACE_FOLLOWS.search(line.text) else []
        return caller is not None

    def _timeout(self, line: Line, work: re.Match[str], tag: re.Match[str] | None) -> None:
        if not (work["ran"] or re.search(r"imed\s*out|timeout\s*:|timing", line.text)):
            return
        group_rank = int(tag["rank"]) if tag else None
        speaker = line.speaker._replace(group_rank=group_rank)
        # One timeout is printed up to three times, and not always behind the same prefix.
        same = (group_rank, *work.groups())
        repeated = same in self._seen and (line.speaker.rank is None and line.speaker.task is None)
        if repeated or (speaker, same) in self._seen or len(self._seen) > 200_000:
            return
        self._seen |= {same, (speaker, same)}
        size_in, size_out = work["size_in"], work["size_out"]
        size = "" if size_in is None else size_in if size_in == size_out else f"{size_in} in, {size_out} out"
        sequence = int(work["sequence"]) if work["sequence"] else None
        source = self._notes.source(line)
        group = (tag["name"] if tag else None) or "?"
        found = Collective(group, sequence, operation_name(work["operation"]), source, size, group_rank=group_rank)
        self._notes.collective(speaker, found)
        self._timeouts[line.speaker] = self._notes.processes[speaker].collectives
        self._notes.event(speaker, Sign.TIMED_OUT, source)
        if work["timeout"]:
            self._notes.job.settings["timeout_ms"] = work["timeout"]

    def _group_status(self, line: Line, tag: re.Match[str]) -> None:
        # The GUID is the same on all members. The id only counts the groups of one process.
        group = tag["name"] or (WORLD if tag["id"] == WORLD else f"?{tag['id']}")
        rank, source = int(tag["rank"]), self._notes.source(line)
        speaker = line.speaker._replace(group_rank=rank)
        if failed := _FAILED_WORK.search(line.text):
            self._notes.collective(speaker, Collective(group, int(failed[1]), "", source, group_rank=rank))
            # Most wordings of this line also follow an error, and none shows that the log goes on to the abort.
            self._notes.event(speaker, Sign.TIMED_OUT if "Timeout at" in line.text else Sign.PEER_LOST, source)
        if signal := _DUMP_SIGNAL.search(line.text):
            self._notes.job_event(Sign.TIMED_OUT, source)
            if signal[1]:
                self._notes.event(speaker, Sign.TIMED_OUT, source)
        if position := _POSITION.search(line.text):
            issued = int(position["issued"])
            self._notes.position(speaker, Position(group, issued if 0 <= issued < 1 << 40 else 0, source))
            if signal and position["done"] and int(position["done"]) < issued < 1 << 40:  # it waits too
                self._notes.collective(
                    speaker, Collective(group, int(position["done"]) + 1, "", source, group_rank=rank)
                )
