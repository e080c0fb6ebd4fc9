"""Watches until the last rank has gone: look when the node is quiet, judge, report, and end the job if told to."""

import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from unstall.watch import record
from unstall.watch.monitor import histories
from unstall.watch.monitor.announcer import Announcer
from unstall.watch.monitor.exchange import Exchange
from unstall.watch.monitor.judgement import Doubt, judge
from unstall.watch.monitor.node import Node
from unstall.watch.monitor.rank import Rank
from unstall.watch.monitor.snapshot import Snapshot
from unstall.watch.record import Error, Phase
from unstall.watch.settings import WatchSettings

_TICK = 0.25
_SETTLED, _LONGEST_SETTLING = 0.5, 1.5


class Ruling(NamedTuple):
    has_reported: bool
    has_failed: bool
    status: int  # to end the job with, or 0
    next_look: float  # in seconds from now
    doubt: Doubt


class Monitor:
    def __init__(self, folder: Path) -> None:
        self._node = Node(folder)
        self._exchange: Exchange | None = None
        self._announcer = Announcer()
        self._doubt = Doubt()
        self._not_before = 0.0  # of the next look, on the node's clock, unless the job moves meanwhile
        self._last_move = 0.0
        self._troubles: set[tuple[int, ...]] = set()
        self._reported_at: dict[int, int] | None = None  # each rank's progress then
        self._has_failed = False

    def run(self) -> None:
        node = self._node
        while node.ranks:
            first = min(node.ranks, key=lambda rank: rank.number)
            self._about, self._settings = first.about, WatchSettings(**first.about["settings"])
            node.limits.settings = self._settings
            is_last_round = not node.living
            self._notice_recovery()
            if ruling := self._confer():
                self._follow(ruling)
                if ruling.status:
                    break
            if is_last_round:
                break
            node.tick(_TICK if node.living else 0)
        if self._has_failed and self._settings.on_stall == "exit":
            node.end_leftovers()
        elif self._has_failed:
            node.end_latecomers()
        elif self._exchange and self._reported_at is None:
            self._exchange.tidy()

    def _confer(self) -> Ruling | None:
        if self._exchange is None and self._spans_nodes():
            self._exchange = Exchange(self._settings.report_dir, self._about["job"])
        exchange = self._exchange
        if exchange and (inquiry := exchange.opened_by_another()):
            return self._answer(exchange, inquiry)
        if self._has_new_trouble():
            # Let the others reach the place where they will wait.
            self._node.wait_until(lambda: not self._node.living or self._node.quiet >= _SETTLED, _LONGEST_SETTLING)
        elif not self._is_time_to_look():
            return None
        if exchange is None:
            return self._rule(self._snapshots(), self._reported_at is not None)
        inquiry = exchange.opened_by_another()
        if inquiry is None and (opened := exchange.open()):
            return self._preside(exchange, opened)
        inquiry = inquiry or exchange.opened_by_another()
        ruling = self._answer(exchange, inquiry) if inquiry else None
        return ruling or self._rule(self._snapshots(), self._reported_at is not None)

    def _spans_nodes(self) -> bool:
        ranks = self._node.ranks
        has_trained = any(rank.fields[record.BATCHES_DONE] for rank in ranks)
        return self._about["nodes"] > 1 or (
            has_trained and len(ranks) < self._about["world"] and all(r.is_alive for r in ranks)
        )

    def _current_troubles(self) -> set[tuple[int, ...]]:
        def is_in_trouble(rank: Rank) -> bool:
            fields = rank.fields
            if rank.is_alive:
                return fields[record.ERROR] == Error.DECISIVE
            return bool(fields[record.ERROR] or not fields[record.LEAVING])

        return {
            (rank.number, rank.is_alive, rank.fields[record.LEAVING], rank.fields[record.RUNS_BEGUN])
            for rank in filter(is_in_trouble, self._node.ranks)
        }

    def _has_new_trouble(self) -> bool:
        return bool(self._current_troubles() - self._troubles)

    def _is_time_to_look(self) -> bool:
        node = self._node
        if node.stillest_since > self._last_move and not self._has_failed:
            self._last_move, self._not_before, self._doubt = node.stillest_since, 0.0, Doubt()
        if all(rank.fields[record.PHASE] == Phase.OUTSIDE for rank in node.living) and not self._troubles:
            return False
        is_still = node.quiet >= _SETTLED and node.now - node.stillest_since >= node.limits.first_look()
        return node.now >= self._not_before and (self._has_failed or is_still)

    def _snapshots(self) -> list[Snapshot]:
        node = self._node
        self._troubles = self._current_troubles()
        limits = (node.limits.of(Phase(rank.fields[record.PHASE])).report for rank in node.living)
        is_overdue = node.now - node.stillest_since >= min(limits, default=0)
        return node.snapshots(may_signal=is_overdue or bool(self._troubles))

    def _patience(self) -> float:
        return 2.0 + self._about["world"] / 512

    def _answer(self, exchange: Exchange, inquiry: int) -> Ruling | None:
        snapshots = self._snapshots()
        histories.trim(snapshots)
        exchange.answer(inquiry, self._node.name, snapshots, self._reported_at is not None)
        self._node.wait_until(lambda: exchange.ruling(inquiry), 2 * self._patience() + 4, every=0.2)
        ruling = exchange.ruling(inquiry)
        if ruling is None or not {snapshot.rank for snapshot in snapshots} & set(ruling["ranks"]):
            self._troubles = set()  # nobody has judged them
        # A late answer is no reason for a second verdict.
        return Ruling(*ruling["ruling"]) if ruling and not _are_apart(ruling["stage"], _stage(snapshots)) else None

    def _preside(self, exchange: Exchange, inquiry: int) -> Ruling:
        deadline, answers = self._node.now + self._patience(), {"": (self._snapshots(), self._reported_at is not None)}

        def all_have_answered() -> bool:
            exchange.read_answers(inquiry, answers)
            return sum(len(snapshots) for snapshots, _ in list(answers.values())) >= self._about["world"]

        self._node.wait_until(all_have_answered, deadline - self._node.now, every=0.1)
        heard = _of_this_attempt([snapshots for snapshots, _ in list(answers.values())])
        ruling = self._rule(heard, any(has_reported for _, has_reported in list(answers.values())))
        ranks = [snapshot.rank for snapshot in heard]
        exchange.rule(inquiry, {"ruling": ruling, "ranks": ranks, "stage": _stage(answers[""][0])})
        return ruling

    def _rule(self, snapshots: list[Snapshot], has_reported: bool) -> Ruling:
        if not snapshots:
            return Ruling(has_reported, False, 0, _TICK, self._doubt)
        snapshots.sort(key=lambda snapshot: snapshot.rank)
        found = judge(snapshots, self._node.limits, self._settings.on_stall == "exit", self._doubt)
        if (found.should_report or found.should_end) and not has_reported:
            self._announcer.verdict(found, snapshots, self._settings, self._about["launch"])
            has_reported = True
        status = self._announcer.end(self._settings, self._about["launch"]) if found.should_end else 0
        return Ruling(has_reported, found.has_failed, status, found.next_look, found.doubt)

    def _follow(self, ruling: Ruling) -> None:
        node = self._node
        self._last_move, self._not_before = node.stillest_since, node.now + ruling.next_look
        self._doubt = Doubt(*ruling.doubt)
        self._has_failed = ruling.has_failed or bool(ruling.status)
        if ruling.has_reported and self._reported_at is None:
            self._reported_at = {rank.number: rank.fields[record.MARKS] for rank in node.ranks}
        judged = {number for number, *_ in self._troubles}
        for rank in node.ranks:
            if rank.number in judged and rank.fields[record.ERROR] == Error.DECISIVE:
                rank.fields[record.JUDGED] = 1
        if ruling.status:
            node.end(ruling.status)

    def _notice_recovery(self) -> None:
        before = self._reported_at
        ranks = self._node.ranks
        if before is None or self._current_troubles() or any(rank.fields[record.ERROR] for rank in ranks):
            return
        still = [rank for rank in ranks if rank.fields[record.MARKS] <= before.get(rank.number, -1)]
        if len(still) < len(ranks) and all(map(_has_finished, still)):
            self._reported_at, self._has_failed = None, False
            self._announcer.recovery()


def _has_finished(rank: Rank) -> bool:
    return bool(rank.fields[record.LEAVING]) or rank.fields[record.PHASE] == Phase.OUTSIDE


def _stage(snapshots: list[Snapshot]) -> str:
    if any(snapshot.fields[record.BATCHES_DONE] for snapshot in snapshots):
        return "has trained"
    return "has joined" if any(snapshot.versions for snapshot in snapshots) else "is joining"


def _are_apart(*stages: str) -> bool:
    """Kubernetes restarts pods one by one. A node that is still joining cannot belong with one that has trained."""
    return set(stages) == {"has trained", "is joining"}


def _of_this_attempt(nodes: list[list[Snapshot]]) -> list[Snapshot]:
    """The first node is the judge's own."""
    kept = [snapshots for snapshots in nodes if not _are_apart(_stage(nodes[0]), _stage(snapshots))]
    return list({snapshot.rank: snapshot for snapshots in reversed(kept) for snapshot in snapshots}.values())


def main(folder: str) -> None:
    # A scheduler sends these to every process of a job. The ranks may need minutes to act on them.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    try:
        Monitor(Path(folder)).run()
    except Exception as error:
        with suppress(OSError):
            sys.stderr.write(f"unstall: warning: the watchdog failed ({error!r}). The job goes on without it.\n")
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # a thread may be stuck in the file system
