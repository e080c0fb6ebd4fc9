"""Step 4 of a live verdict: what to do about it. How far the watchdog goes depends on what it can prove."""

from dataclasses import dataclass
from enum import IntEnum

from unstall.watch.limits import Limit


class Action(IntEnum):
    """Each includes a stronger statement than the one before."""

    WAIT = 0
    NOTICE = 1  # one line
    REPORT = 2  # a verdict and a report
    END = 3  # the same, and end the job


@dataclass(frozen=True)
class Situation:
    """What a check has established."""

    limit: Limit
    quiet: float = 0.0
    """Seconds since any rank made progress."""
    stuck_for: float = 0.0
    """The same, or since the rank that all wait for did."""
    longest_wait: float = 0.0
    """The same, or since a waiting rank did. Others may be moving meanwhile."""
    has_failed: bool = False
    """A rank has crashed, was killed, or has an exception that is proven to be a failure."""
    is_deadlocked: bool = False
    """Every rank waits, and their records prove that the waits cannot end."""
    has_lost_a_rank: bool = False
    """A failed rank has gone or is blocked. Others remain, and none is doing work that should finish first."""
    waits_for_an_error: bool = False
    """The same, where that rank has an error of its own and another rank is seen to wait."""
    has_broken_link: bool = False
    """NCCL has reported a completion error since the stalled group last finished a collective."""
    misses_a_node: bool = False
    """A node has not answered, and is being given a few more checks."""


def action_for(situation: Situation, may_end: bool) -> Action:
    """`may_end` is whether the user has set `on_stall=exit`. The first row that applies wins."""
    limit, all_heard = situation.limit, not situation.misses_a_node
    rows = (
        # Not a policy for stalls: the error has ended the job already, and without a launcher its ranks would stay.
        (situation.waits_for_an_error, Action.END),
        (may_end and situation.has_lost_a_rank, Action.END),
        (may_end and situation.is_deadlocked, Action.END),
        (may_end and situation.has_broken_link and situation.quiet >= limit.report and all_heard, Action.END),
        (may_end and situation.quiet >= limit.exit and all_heard, Action.END),
        (situation.has_failed or situation.is_deadlocked, Action.REPORT),
        (situation.stuck_for >= limit.report, Action.REPORT),
        (situation.longest_wait >= limit.notice, Action.NOTICE),
    )
    return next((action for applies, action in rows if applies), Action.WAIT)
