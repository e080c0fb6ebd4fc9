"""Finds out through the store which call each rank of a group makes at one point.

Ranks that did not predict their call come to a meeting, and go on as soon as all have come with the same call. A rank
that did predict its call does not come, and may by then be blocked in it. So the first to come soon posts a question,
which a thread in every rank answers. It then posts the comparison of the answers for the others at the meeting.
"""

import hashlib
import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from unstall.key_guard.comparison import FINISHED, UNKNOWN, Answer, Call, Comparison, compare
from unstall.ranks.background import UnlistedThread
from unstall.ranks.store import Store, poll_period, polls

_LINGER_PERIODS = 10
_LAST_ROUND_PERIODS = 8


class Question(NamedTuple):
    """Asks for each member's call at one point in a group."""

    group: str
    number: int
    repeat: int
    """How many calls were announced before under this number, and then not made."""
    asker: int
    call: Call
    """The call that the asker is about to make."""
    calls_made: dict[str, int]
    """How many calls the asker has made in each channel."""


class RollCall:
    """One rank's part in those meetings. `answer` runs in a thread, and returns None until the call is known."""

    def __init__(self, store: Store, rank: int, world_size: int, answer: Callable[[Question], Answer | None]) -> None:
        self._store, self._rank, self._world_size, self._answer = store, rank, world_size, answer
        self._period = poll_period(world_size)
        self._last_meeting: dict[str, tuple[str, str]] = {}
        self._questions_seen = 0
        self._unanswered: list[str] = []
        self._final_numbers: dict[str, int] | None = None
        self._in_use = threading.Lock()
        self._is_closed = False
        self._leaving = threading.Event()
        self._thread = UnlistedThread(self._serve)

    def meet(
        self, question: Question, members: Sequence[int], mine: Answer, when: str, limit: float
    ) -> Comparison | None:
        """Return None if all members came with the same call, or if the store has gone.

        After `limit` seconds, the comparison covers those that have answered.
        """
        with self._in_use, suppress(RuntimeError):
            return None if self._is_closed else self._meet(question, members, mine, when, limit)
        return None

    def is_first_to(self, action: str) -> bool:
        """Return True to one rank at most."""
        with self._in_use, suppress(RuntimeError):
            return not self._is_closed and self._store.increment(action) == 1
        return False

    def leave(self, final_numbers: dict[str, int] | None) -> None:
        """Pass the collectives made in each group, or None if the run failed. A frozen store cannot block this."""
        self._final_numbers = final_numbers
        self._leaving.set()
        self._thread.join(2 * _LINGER_PERIODS * self._period)

    def _meet(
        self, question: Question, members: Sequence[int], mine: Answer, when: str, limit: float
    ) -> Comparison | None:
        store, size = self._store, len(members)
        meeting = f"{question.group}/{question.number}.{question.repeat}"
        agreeing = f"{meeting}/{hashlib.sha256(repr(mine.call.without_site()).encode()).hexdigest()[:24]}"
        previous, self._last_meeting[question.group] = self._last_meeting.get(question.group, ()), (meeting, agreeing)
        store.increment(agreeing)  # first, so that this count is final once all have arrived
        arrival = store.increment(meeting)
        if arrival == size:  # so nobody is still at the previous meeting
            for counter in previous:
                store.discard_counter(counter)
        for waited in polls(limit + self._period, size):
            if store.count(agreeing) == size:
                return None
            if waited < self._period / 8:
                continue
            if arrival > 1 and (text := store.peek(f"{meeting}/comparison")):
                return Comparison.from_json(text)
            if arrival == 1 and (waited > self._period or store.count(meeting) == size):
                comparison = self._ask(question, members, mine, when, limit, lambda: store.count(agreeing) == size)
                if comparison:
                    store.post(f"{meeting}/comparison", comparison.to_json())
                return comparison
        return compare({self._rank: mine}, size, when)

    def _ask(
        self,
        question: Question,
        members: Sequence[int],
        mine: Answer,
        when: str,
        limit: float,
        all_agree: Callable[[], bool],
    ) -> Comparison | None:
        store = self._store
        name = f"question/{store.increment('questions')}"
        store.post(name, json.dumps([None if len(members) == self._world_size else members, question]))
        answers, deadline = {self._rank: mine}, limit
        for waited in polls(limit, len(members)):
            if all_agree():
                break
            for rank in members:
                if rank not in answers and (answer := self._read_answer(name, question, rank)):
                    answers[rank] = answer
            if compare(answers, len(members), when).is_proof:  # the rest may never get here
                deadline = min(deadline, waited + _LAST_ROUND_PERIODS * self._period)
            if len(answers) == len(members) or waited > deadline:
                break
        store.post(name, "closed")
        for rank in members:
            store.discard_note(f"{name}/{rank}")
        return None if all_agree() else compare(answers, len(members), when)

    def _read_answer(self, name: str, question: Question, rank: int) -> Answer | None:
        farewell = self._store.peek(f"left/{rank}")  # first, since the rank may answer just before it leaves
        if text := self._store.peek(f"{name}/{rank}"):
            call, keys = json.loads(text)
            return Answer(Call(*call), tuple(keys))
        if not farewell:
            return None
        made = (json.loads(farewell) or {}).get(question.group, question.number)
        return Answer(Call(FINISHED if made < question.number else UNKNOWN))

    def _serve(self) -> None:
        """Answer questions until this rank leaves, or rank 0 is about to.

        Rank 0 usually hosts the store, and torch prints a C++ stack for each request to a host that has gone. So rank 0
        does not leave before the other ranks have stopped using the store.
        """
        with suppress(RuntimeError):
            while not self._leaving.wait(self._period) and not self._store.count("closing"):
                self._answer_questions()
            if self._leaving.is_set():
                self._store.post(f"left/{self._rank}", json.dumps(self._final_numbers))
            if self._rank == 0:
                self._wait_for_the_others()
            else:
                with self._in_use:
                    self._is_closed = True
                    self._store.increment("stopped")
        self._is_closed = True

    def _wait_for_the_others(self) -> None:
        """First give them time to finish by themselves, with their last reductions checked."""
        if self._final_numbers is None or not self._others_stop_soon():
            self._store.increment("closing")
            self._others_stop_soon()

    def _others_stop_soon(self) -> bool:
        seconds, others = _LINGER_PERIODS * self._period, self._world_size - 1
        return any(self._store.count("stopped") == others for _ in polls(seconds, 1))

    def _answer_questions(self) -> None:
        before, self._questions_seen = self._questions_seen, self._store.count("questions")
        self._unanswered += [f"question/{index + 1}" for index in range(before, self._questions_seen)]
        self._unanswered = [name for name in self._unanswered if not self._settle(name)]

    def _settle(self, name: str) -> bool:
        """Answer the question if possible. Return whether it needs no further look."""
        text = self._store.peek(name)
        if text in ("", "closed"):
            return text == "closed"
        members, fields = json.loads(text)
        question = Question(*fields)
        if question.asker == self._rank or (members and self._rank not in members):
            return True
        answer = self._answer(question._replace(call=Call(*question.call)))
        if answer:
            self._store.post(f"{name}/{self._rank}", json.dumps(answer))
        return answer is not None
