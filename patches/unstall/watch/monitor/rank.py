"""The monitor's hold on one rank: its record, its process, and the ways to ask it for its stacks."""

import ctypes
import linecache
import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from unstall.diagnose.evidence import Frame
from unstall.diagnose.readers.threads import frame_at, shared
from unstall.watch import node_folder, record, stacks
from unstall.watch.inside.collectives import BUFFERS, GRADIENTS, POINT_TO_POINT
from unstall.watch.inside.responder import DUMP_SIGNAL, LOOK
from unstall.watch.monitor import processes
from unstall.watch.monitor.bounded import Bounded
from unstall.watch.monitor.snapshot import Call, Frames, History, Snapshot, call, members_of
from unstall.watch.record import Entry, Files, Leaving, Phase, Record, read_json
from unstall.watch.stacks import OUR_FOLDER

_CRASH = re.compile(r"Fatal Python error: (.*)")
_LONGEST_HISTORY = 1024
_SOURCES = Bounded(0.5)


class Rank:
    def __init__(self, folder: Path, number: int, now: float) -> None:
        self.number = number
        self._files = Files.of(folder, number)
        self._record = Record(self._files.record)
        self.fields = self._record.fields
        self._catalog: dict[str, dict[int, Any]] = defaultdict(dict)
        self._catalog_read = 0
        self._about: dict[str, Any] = {}
        self.bell = node_folder.ring(self._files.bell)
        self.process = processes.identify(self.about["pid"])
        self.moved_at = self.marked_at = now
        self.died_at: float | None = None
        self.is_stopped = False
        self._status: int | None = None
        self._seen = (0, 0)
        self._marked_in = Phase.OUTSIDE
        self._dump_read = 0
        if self.bell is None:
            self.note_death(now)

    @property
    def about(self) -> dict[str, Any]:
        self._read_catalog()
        return self._about

    @property
    def is_alive(self) -> bool:
        return self.died_at is None

    @property
    def is_watched(self) -> bool:
        return self.fields[record.LEAVING] != Leaving.UNWATCHED

    def observe(self, now: float) -> tuple[Phase, float] | None:
        """If a batch or phase has ended since the last call: its phase, and how long it took."""
        fields = self.fields
        before, self._seen = self._seen, (fields[record.MARKS], fields[record.COLLECTIVES])
        if self._seen == before:
            found = processes.stat_of(self.process)
            if found is None or found.is_dead or found.is_dying:  # a child that inherited the bell keeps it open
                self.note_death(now)
            self.is_stopped = bool(found and found.state in "Tt")
            return None
        self.moved_at, self.is_stopped = now, False
        if self._seen[0] == before[0]:
            return None
        lasted = (self._marked_in, now - self.marked_at)
        self.marked_at, self._marked_in = now, Phase(fields[record.PHASE])
        if self._marked_in is Phase.STARTUP and fields[record.BATCHES_BEGUN] > fields[record.BATCHES_DONE]:
            self._marked_in = Phase.STEP  # the first step is all that we know about the second
        return lasted

    def note_death(self, now: float) -> None:
        self.died_at, self.is_stopped = now, False
        if (found := processes.stat_of(self.process)) and found.wait_status:
            with suppress(ValueError):
                self._status = os.waitstatus_to_exitcode(found.wait_status)
        if self.bell is not None:
            os.close(self.bell)
            self.bell = None

    def request(self, byte: int) -> None:
        with suppress(OSError):
            if self.bell is not None:
                os.write(self.bell, bytes([byte]))

    def ask_for_stacks(self) -> None:
        self._files.answer.unlink(missing_ok=True)
        self._dump_read = self._files.dump.stat().st_size if self.is_alive else 0
        self.request(LOOK)

    def has_begun_to_answer(self) -> bool:
        return self._files.answer.exists()

    def answer(self) -> dict[str, Any] | None:
        return read_json(self._files.answer)

    def force_a_dump(self) -> None:
        """Only for a rank that has not answered, and so runs no Python: dumping a running thread can crash it.

        The signal goes to our own thread there, since it would break a wait of the main thread's in torch's store.
        """
        if (thread := self.about.get("responder")) and hasattr(libc := ctypes.CDLL(None), "tgkill"):
            libc.tgkill(self.process.pid, thread, DUMP_SIGNAL)

    def snapshot(self, now: float, monitor: str) -> Snapshot:
        about, fields, answer = self.about, list(self.fields), self.answer() if self.is_alive else None
        dump = self._files.dump.read_bytes().decode(errors="replace")
        crash = _CRASH.search(dump) if not self.is_alive else None
        error = read_json(self._files.error) if fields[record.ERROR] else None
        if answer:
            threads = answer["threads"]
        else:
            threads = stacks.threads_in_dump(
                dump[crash.start() :] if crash else dump[self._dump_read :] * self.is_alive
            )
        frames = stacks.of_training(threads, about["thread"])
        calls_peers = self.is_alive and stacks.is_in_a_collective(frames)
        if self.is_alive and not answer:
            frames = stacks.of_the_gils_holder(threads, frames, _statement) or frames
        if error and ("Exception" in error["types"] or not frames):
            frames = error["frames"]
        snapshot = Snapshot(self.number, about["world"], about["host"], monitor, fields, now - self.moved_at)
        snapshot.is_stopped, snapshot.answered = self.is_stopped, self.is_alive and self.has_begun_to_answer()
        snapshot.calls_peers = calls_peers
        snapshot.dead_for = None if self.died_at is None else now - self.died_at
        snapshot.status, snapshot.crash = self._exit_status(), crash[1] if crash else ""
        snapshot.crashed_in_python = any(thread.get("is_current") and thread["frames"] for thread in threads)
        snapshot.error = error and {name: value for name, value in error.items() if name != "frames"}
        snapshot.has_device, snapshot.device = about.get("has_device", False), (answer and answer["device"]) or {}
        snapshot.versions = about.get("versions", {})
        snapshot.stack = _frames(frames)
        snapshot.threads = {t["name"] or f"thread {n}": _frames(t["frames"]) for n, t in enumerate(threads, 1)}
        if frames:
            snapshot.in_our_code = frames[0][1].startswith(OUR_FOLDER)
            snapshot.statement = _statement(frames)
            # A wrapper that has passed the call on to torch is waiting like any other rank.
            is_ours = frames[0][1].startswith(OUR_FOLDER + "fixes") and "original(" not in snapshot.statement
            snapshot.in_a_guard = is_ours and not error
        self._add_collectives(snapshot)
        return snapshot

    def _exit_status(self) -> int | None:
        with suppress(OSError, IndexError):
            return self._files.status.read_bytes()[-1]
        return self._status

    def _read_catalog(self) -> None:
        end = self.fields[record.CATALOG_BYTES]
        for table, key, value in self._record.catalog(self._catalog_read, end):
            if table == "about":
                self._about |= value
            else:
                self._catalog[table][key] = value
        self._catalog_read = end

    def _add_collectives(self, snapshot: Snapshot) -> None:
        issued, entries = list(self._record.issued), self._record.entries()
        self._read_catalog()
        channels, by_channel = self._catalog["channel"], defaultdict(list)
        entries = [entry for entry in entries if entry.channel in channels]
        for turn, entry in enumerate(entries):
            # Whatever the device has finished, it has agreed on. Two such batches stay, to show what is usual.
            if entry.batch >= snapshot.fields[record.DEVICE_DONE] - 1 and entry.sequence <= issued[entry.channel]:
                by_channel[entry.channel].append((turn, entry))
        for number, channel in channels.items():
            kept = sorted(by_channel[number], key=lambda pair: pair[1].sequence)[-_LONGEST_HISTORY:]
            first = issued[number] + 1 - len(kept)
            if [entry.sequence for _, entry in kept] != list(range(first, first + len(kept))):  # read mid-write
                kept, first = [], issued[number] + 1
            calls, turns = tuple(self._call(entry) for _, entry in kept), tuple(turn for turn, _ in kept)
            history = History(members_of(channel["members"]), issued[number], first, calls, turns)
            snapshot.histories[channel["name"]] = history
        for entry in entries[-4:]:
            made, group = self._call(entry), channels[entry.channel]["name"].partition("@")[0]
            place = f" from {made.site[-1].file}:{made.site[-1].line}" if made.site else ""
            snapshot.recent.append(f"group {group} #{entry.sequence}: {made.operation} {made.size}{place}")

    def _call(self, entry: Entry) -> Call:
        operation, frames = self._catalog["site"].get(entry.site, ("", ()))
        dtype = self._catalog["dtype"].get(entry.dtype)
        size = dtype if dtype in (BUFFERS, GRADIENTS) else f"{entry.elements} {dtype}" if dtype else ""
        if operation == POINT_TO_POINT and "nccl" not in self._about.get("versions", {}).get("backend", ""):
            size = ""  # gloo matches by tag, and may receive into a larger buffer
        if not operation:  # the catalog was full
            return call("", "", ())
        if entry.root >= 0:
            operation += f" (root {entry.root})"
        return call(operation, size, _frames(frames))


def _frames(frames: stacks.Frames) -> Frames:
    kept: list[Frame] = [frame_at(*frame) for frame in frames if not frame[1].startswith(OUR_FOLDER)]
    return shared(tuple(kept))


def _statement(frames: stacks.Frames) -> str:
    return (_SOURCES(lambda: linecache.getline(*frames[0][1:])) or "").strip()[:200]
