"""The one line for a job that is slow: who is being waited for, where, and since when. It is no verdict."""

import time

from unstall.diagnose.rules.live.job import Job
from unstall.diagnose.rules.live.states import State
from unstall.majority import camps, name_ranks
from unstall.watch.monitor.judgement import Judgement
from unstall.watch.monitor.live_evidence import SeenRank


def notice_text(found: Judgement, now: float) -> str:
    """`now` is the time of day, as `time.time` gives it."""
    waited, limit = found.situation.longest_wait, found.situation.limit
    since = f"since {time.strftime('%H:%M:%S', time.localtime(now - waited))} ({waited:,.0f} s)"
    living = [rank for rank in found.ranks if not rank.snapshot.is_dead]
    moving = [rank for rank in living if rank.snapshot.quiet < waited / 2]
    suspect_ranks = set(found.report.suspect_ranks) or _awaited(found)
    suspects = [rank for rank in found.ranks if rank.snapshot.rank in suspect_ranks]
    outlook = f"That may only be slow work. A verdict follows if nothing moves for {limit.report:,.0f} s."
    if suspects and not any(rank.snapshot.quiet < waited / 2 for rank in suspects):
        return f"waiting for {_who_and_where(suspects, found)}, {since}. {outlook}"
    if moving:
        return f"waiting for {_who_and_where(moving, found)}, {since}. Work there is still moving, so the job goes on."
    largest = camps(living, lambda rank: rank.snapshot.stack)[0]
    return f"no rank has moved {since}, with {_who_and_where(largest, found)}. {outlook}"


def _awaited(found: Judgement) -> set[int]:
    """Return the ranks that others wait for, and that are in no collective. They may be at work on their GPUs."""
    job = Job.of(found.report.evidence)
    return {rank for rank in job.graph.awaited if job.ranks[rank].state is State.ON_GPU}


def _who_and_where(ranks: list[SeenRank], found: Judgement) -> str:
    first = ranks[0].process
    place = found.report.place_of(first)
    where = f" in {place}" if place else ""
    return f"{name_ranks(rank.snapshot.rank for rank in ranks)}{where} at step {first.step}"
