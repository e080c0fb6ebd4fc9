"""When a node's monitor checks the job: at once if a rank is in trouble, and from time to time while one is quiet."""

from typing import NamedTuple

from unstall.watch import record
from unstall.watch.monitor.node import Node
from unstall.watch.monitor.rank import Rank
from unstall.watch.record import Error, Phase
from unstall.watch.settings import POLL_SECONDS

SETTLED_SECONDS = 0.5
# How long past the first check a dead rank's parent waits for proof that the rank has left its peers stuck.
_PROOF_WAIT_SECONDS = 8.0


class _Trouble(NamedTuple):
    """A change in any of these is new trouble."""

    rank: int
    is_alive: bool
    leaving: int
    run: int


class Schedule:
    """Remembers what the last check covered, and says when the next is due."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._not_before = 0.0  # of the next check, unless the job moves meanwhile
        self._last_move = 0.0
        self._checked: set[_Trouble] = set()
        self._polled_at = node.now

    def troubles(self) -> set[_Trouble]:
        return {
            _Trouble(rank.number, rank.is_alive, rank.fields[record.LEAVING], rank.fields[record.RUNS_BEGUN])
            for rank in self._node.ranks
            if _is_in_trouble(rank)
        }

    def has_new_trouble(self) -> bool:
        return bool(self.troubles() - self._checked)

    def may_poll(self) -> bool:
        """Whether to look now for a check that another node has opened. True once in POLL_SECONDS, or for trouble."""
        if self._node.now - self._polled_at < POLL_SECONDS and not self.has_new_trouble():
            return False
        self._polled_at = self._node.now
        return True

    def begin_check(self) -> None:
        self._checked = self.troubles()

    def forget_check(self) -> None:
        """For a check whose decision left this node out."""
        self._checked = set()

    def end_check(self, seconds_to_next: float) -> None:
        """Also lets go the ranks that have held their exit for this check.

        Rank 0 often hosts the store, and torch prints C++ stacks in ranks that outlive it. So unless it has surely
        failed, it goes together with the peers that have yet to hold theirs. Its own wait is limited to a few seconds.
        """
        node = self._node
        self._last_move, self._not_before = node.stillest_since, node.now + seconds_to_next
        checked = {trouble.rank for trouble in self._checked}
        more_will_hold = any(_will_hold_its_exit(rank) for rank in node.living if rank.number not in checked)
        for rank in node.ranks:
            stays = rank.number == 0 and more_will_hold and not _has_surely_failed(rank)
            if rank.number in checked and not stays:
                rank.fields[record.AWAITS_CHECK] = 0

    def release_waiting_parents(self, has_reported: bool) -> None:
        """Let `unstall run --wait` return for each dead rank that has its verdict, or is not going to get one."""
        node = self._node
        if self.has_new_trouble():
            return
        for rank in node.ranks:
            if rank.died_at is not None:
                has_waited = node.now - rank.died_at >= node.limits.first_check() + _PROOF_WAIT_SECONDS
                if has_reported or has_waited or not _is_in_trouble(rank):
                    rank.release_waiting_parent()

    def has_moved_on(self) -> bool:
        """Whether every rank has moved since the last check, which ends that stall. True once for each such move."""
        if self._node.stillest_since <= self._last_move:
            return False
        self._last_move, self._not_before = self._node.stillest_since, 0.0
        return True

    def is_due(self, has_failed: bool) -> bool:
        node = self._node
        if node.now < self._not_before:
            return False
        is_outside = all(
            rank.phase is Phase.OUTSIDE and rank.fields[record.ERROR] != Error.RAISED for rank in node.living
        )
        if is_outside and not self._checked:
            return False
        is_still = node.quiet >= SETTLED_SECONDS and node.now - node.stillest_since >= node.limits.first_check()
        return has_failed or is_still or self._has_overdue_rank()

    def may_signal(self) -> bool:
        """Whether things are bad enough to send a signal to a rank that does not answer."""
        return self._has_overdue_rank() or any(map(_has_surely_failed, self._node.ranks))

    def _has_overdue_rank(self) -> bool:
        node = self._node
        least = min((node.limits.of(rank.phase).notice for rank in node.living), default=0.0)
        return any(node.now - rank.moved_at >= least for rank in node.living if rank.is_in_a_run)


def _will_hold_its_exit(rank: Rank) -> bool:
    is_past_that = rank.fields[record.LEAVING] and not rank.fields[record.AWAITS_CHECK]
    return rank.fields[record.ERROR] == Error.RAISED and not is_past_that


def _has_surely_failed(rank: Rank) -> bool:
    return rank.fields[record.ERROR] == Error.FAILED or not (rank.is_alive or rank.fields[record.LEAVING])


def _is_in_trouble(rank: Rank) -> bool:
    may_have_failed = rank.fields[record.AWAITS_CHECK] if rank.is_alive else rank.fields[record.ERROR]
    return _has_surely_failed(rank) or bool(may_have_failed)
