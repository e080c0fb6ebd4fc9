"""PyTorch's flight recorder: each rank's recent collectives, and the members of its groups."""

import json
import math
import re
from typing import Any

from unstall.diagnose.evidence import WORLD, Collective, Position, Source
from unstall.diagnose.inputs import Unreadable
from unstall.diagnose.readers.notebook import Notebook
from unstall.diagnose.readers.prefixes import Speaker, speaker_of_file
from unstall.diagnose.readers.threads import frame_at
from unstall.diagnose.readers.watchdog import operation_name
from unstall.frames.frame import shared

_FINISHED_KEPT = 8  # in each group: a mismatch can let some ranks finish
_PENDING_KEPT = 4
_CALLERS_KEPT = 24


def read_flight_recorder(file: str, dump: Any) -> Notebook:
    if not isinstance(dump, dict) or not {"entries", "pg_config"} & dump.keys():
        raise Unreadable("is no flight-recorder dump: it has no entries")
    notes = Notebook(file)
    for name, config in dump.get("pg_config", {}).items():
        members = json.loads(config["ranks"]) if isinstance(config["ranks"], str) else config["ranks"]
        if members and name:
            notes.job.groups[str(name)] = [int(rank) for rank in members]
    notes.job.world_size = len(notes.job.groups.get(WORLD, ())) or None
    version = dump.get("comm_lib_version") or dump.get("nccl_version")
    if isinstance(version, str) and re.fullmatch(r"2\.\d{1,3}\.\d{1,3}", version):
        notes.job.settings["nccl"] = version

    process = notes.processes[_speaker(file)]
    by_group: dict[str, list[dict[str, Any]]] = {}
    for entry in dump.get("entries", ()):
        group = entry.get("process_group") or [entry["pg_id"]]
        by_group.setdefault(str(group[0]), []).append(entry)
    for group, entries in by_group.items():
        finished = [entry for entry in entries if _is_finished(entry)][-_FINISHED_KEPT:]
        pending = [entry for entry in entries if not _is_finished(entry)][:_PENDING_KEPT]
        process.collectives += (_collective(file, group, entry) for entry in finished + pending)
        if numbered := [entry for entry in entries if not entry.get("is_p2p")]:
            last = _collective(file, group, numbered[-1])
            process.positions.append(Position(group, last.sequence or 0, last.source))
    if not process.pending():
        process.positions += (at for at in _counted(file, dump, by_group) if at.group not in by_group)
    return notes


def _counted(file: str, dump: dict[str, Any], by_group: dict[str, list[dict[str, Any]]]) -> list[Position]:
    """A dump may hold only unfinished entries, so that of a rank that stopped has nothing but each group's count."""
    status, names = dump.get("pg_status", {}), dump.get("pg_config", {})
    if len(status) != len(names) or not all(str(key).isdecimal() for key in (*status, *names)):
        return []
    # Counts go by the process's own ids for its groups. Ids and names both rise in the order of creation.
    key_of = dict(zip(map(str, sorted(names, key=int)), sorted(status, key=int), strict=True))
    if any(str(key_of.get(group)) != str(entries[0].get("pg_id")) for group, entries in by_group.items()):
        return []
    counts = {group: int(status[key]["last_enqueued_collective"]) for group, key in key_of.items()}
    return [
        Position(group, count, Source(file, 0, f"group {group}: the last collective issued is #{count}"))
        for group, count in counts.items()
        if count >= 0
    ]


def _speaker(file: str) -> Speaker:
    """A dump does not hold its rank. torch appends it to the file's name."""
    if match := re.search(r"(?<![\d.])(\d{1,7})(?:\.(?:pkl|pickle|json|gz))*$", file):
        return Speaker(rank=int(match[1]))
    return speaker_of_file(file)._replace(dump=f"the dump {file}")


def _is_finished(entry: dict[str, Any]) -> bool:
    # gloo never updates the state, and NCCL also retires what has timed out.
    return entry.get("state") == "completed" or (entry["profiling_name"].startswith("gloo") and entry["retired"])


def _collective(file: str, group: str, entry: dict[str, Any]) -> Collective:
    operation = operation_name(str(entry["profiling_name"]))
    sequence = (
        None if entry.get("is_p2p") else int(entry["collective_seq_id" if "collective_seq_id" in entry else "seq_id"])
    )
    size_in, size_out = (_elements(entry.get(side) or ()) for side in ("input_sizes", "output_sizes"))
    size = str(size_in) if size_in == size_out else f"{size_in} in, {size_out} out"
    size = " ".join([size, *map(str, (entry.get("input_dtypes") or ())[:1])])
    callers = [frame for frame in entry.get("frames") or () if str(frame["filename"]).endswith(".py")]
    call_site = tuple(frame_at(str(f["name"]), str(f["filename"]), f["line"]) for f in callers[:_CALLERS_KEPT])
    finished = bool(_is_finished(entry))
    text = f"group {group}, #{sequence}: {operation} of {size}, {'finished' if finished else 'not finished'}"
    return Collective(group, sequence, operation, Source(file, 0, text), size, finished, None, shared(call_site))


def _elements(shapes: Any) -> int:
    return sum(math.prod(map(int, shape[:16])) for shape in shapes[:4096])
