"""Let a group's ranks check through the store that they are about to make the same reduction.

A rank that has noticed nothing unusual does not come, and may by then be blocked in a collective. So the first to come
soon asks for every rank's account, and a thread in each rank answers. A long wait proves nothing: an error needs two
accounts that differ. A rank that is blocked on the asker can never come, so its account is that it reduces nothing.
"""

import contextlib
import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from unstall.errors import RanksDisagree
from unstall.fixes.lightning._notes import discard, peek, post
from unstall.fixes.lightning._reductions import Position, Reduction, disagreement
from unstall.fixes.lightning._traffic import Traffic

_REFUSED = -(2**40)
_LINGER_PERIODS = 10

Members = Sequence[int]
"""Global ranks: a tuple, or a range for the whole world."""


class RollCall:
    def __init__(
        self, store: Any, rank: int, size: int, limit: float, account: Callable[[Members, Reduction], Reduction | None]
    ) -> None:
        """`account` gives this rank's side of another's reduction, or None until it gets there. A thread calls it."""
        self._store, self._rank, self._size, self._limit, self._account = store, rank, size, limit, account
        self._period = max(0.25, size / 512)  # so that all ranks together ask the store at most 512 times a second
        self.traffic = Traffic(rank)
        self._last_meeting: dict[Members, str] = {}
        self._farewell = ""
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._answer_questions, name="unstall-roll-call", daemon=True)
        self._thread.start()

    def meet(self, members: Members, mine: Reduction, when: str) -> None:
        """Returns once all `members` agree. If the store or a rank fails, the collective that follows reports it."""
        meeting = hashlib.sha256(repr((members, mine._replace(site=""))).encode()).hexdigest()[:24]
        previous, self._last_meeting[members] = self._last_meeting.get(members), meeting
        with _unless_the_store_fails():
            arrivals = self._store.add(meeting, 1)
            if arrivals == len(members) and previous:
                self._store.delete_key(previous)
            if arrivals == 1 and not self._wait(meeting, len(members), self._period):
                self._inquire(meeting, members, mine, when)
            self._wait(meeting, len(members), self._limit)

    def leave(self, failed: bool) -> None:
        with _unless_the_store_fails():
            self._farewell = "failed" if failed else ""
            if not failed:  # a peer may yet ask about the last epoch, and this process may hold the store
                self._store.add("finished", 1)
                if not self._wait("finished", self._size, _LINGER_PERIODS * self._period):
                    self._farewell = f"left/{self._rank}"
        self._leaving.set()
        self._thread.join(1)

    def _wait(self, counter: str, target: int, seconds: float) -> bool:
        for waited in self._polls(seconds):
            peer_failed = waited > self._period and peek(self._store, "failed") and not peek(self._store, "verdict")
            count = self._store.add(counter, 0)
            if count < 0:
                raise RanksDisagree(*json.loads(self._store.get("verdict")))
            if count >= target or peer_failed:
                return True
        return False

    def _polls(self, seconds: float) -> Iterator[float]:
        start = time.monotonic()
        while (waited := time.monotonic() - start) < seconds:
            yield waited
            time.sleep(min(self._period, max(self._size * 5e-5, waited / 8)))

    def _inquire(self, meeting: str, members: Members, mine: Reduction, when: str) -> None:
        question = f"question/{self._store.add('questions', 1)}"
        asked = None if len(members) == self._size else members
        post(self._store, question, json.dumps([asked, mine, self._rank, self.traffic.given()]))
        accounts, last_round = {self._rank: mine}, None
        for _ in self._polls(self._limit):
            if (
                self._store.add(meeting, 0) >= len(members)
                or peek(self._store, "failed")
                or peek(self._store, "verdict")
            ):
                break
            accounts |= self._collect(question, [rank for rank in members if rank not in accounts], mine)
            if error := disagreement(accounts, len(members), when):
                last_round = last_round or time.monotonic() + 8 * self._period  # the rest may never get here
                if len(accounts) == len(members) or time.monotonic() > last_round:
                    post(self._store, "verdict", json.dumps([str(error), error.kind, error.suspect_ranks]))
                    break
            elif len(accounts) == len(members):
                break
        post(self._store, question, "closed")
        self._store.add(meeting, _REFUSED if peek(self._store, "verdict") else len(members))
        for rank in members:
            discard(self._store, f"{question}/{rank}")

    def _collect(self, question: str, ranks: list[int], mine: Reduction) -> dict[int, Reduction]:
        accounts = {}
        for rank in ranks:
            left = peek(self._store, f"left/{rank}")  # first, since it may answer just before it leaves
            if answer := peek(self._store, f"{question}/{rank}"):
                accounts[rank] = _reduction(json.loads(answer))
            elif left:
                accounts[rank] = Reduction(mine.number, mine.position)
        return accounts

    def _answer_questions(self) -> None:
        asked, unanswered = 0, []
        with _unless_the_store_fails():
            while not self._leaving.wait(self._period):
                before, asked = asked, self._store.add("questions", 0)
                unanswered += [f"question/{number + 1}" for number in range(before, asked)]
                unanswered = [question for question in unanswered if not self._answer(question)]
            if self._farewell:  # not from the main thread, which a frozen store must not keep from exiting
                post(self._store, self._farewell, "yes")

    def _answer(self, question: str) -> bool:
        text = peek(self._store, question)
        if text in ("", "closed"):
            return text == "closed"
        ranks, fields, asker, given = json.loads(text)
        members = tuple(ranks) if ranks else range(self._size)
        if self._rank not in members:
            return True
        account = self._account(members, theirs := _reduction(fields))
        if account is None and self.traffic.waits_for(asker, given):
            account = Reduction(theirs.number, theirs.position)
        if account:
            post(self._store, f"{question}/{self._rank}", json.dumps(account))
        return account is not None


def _reduction(fields: list[Any]) -> Reduction:
    number, position, *rest = fields
    return Reduction(number, Position(*position), *rest)


@contextlib.contextmanager
def _unless_the_store_fails() -> Iterator[None]:
    try:
        yield
    except RanksDisagree:
        raise
    except RuntimeError:
        pass
