"""Which ranks a check lets go, of those that hold their exit for it."""

from collections import Counter
from types import SimpleNamespace

import pytest

from unstall.watch.monitor.schedule import Schedule
from unstall.watch.record import AWAITS_CHECK, ERROR, LEAVING, Error, Leaving

HOLDS = {ERROR: Error.RAISED, LEAVING: Leaving.EXITING, AWAITS_CHECK: 1}
HAS_FAILED = HOLDS | {ERROR: Error.FAILED}
WAS_LET_GO = HOLDS | {AWAITS_CHECK: 0}
HAS_RAISED = {ERROR: Error.RAISED}


@pytest.mark.parametrize(
    ("records", "still_held"),
    [
        ([HOLDS, HOLDS], []),
        ([HOLDS, HAS_RAISED], [0]),
        ([HAS_RAISED, HOLDS], []),
        ([HOLDS, WAS_LET_GO], []),
        ([HOLDS, {}], []),
        ([HAS_FAILED, HAS_RAISED], []),
    ],
)
def test_the_stores_host_leaves_with_the_last_peer_that_raised(records, still_held):
    ranks = [SimpleNamespace(number=n, is_alive=True, fields=Counter(fields)) for n, fields in enumerate(records)]
    schedule = Schedule(SimpleNamespace(ranks=ranks, living=ranks, now=0.0, stillest_since=0.0))
    schedule.begin_check()
    schedule.end_check(1.0)
    assert [rank.number for rank in ranks if rank.fields[AWAITS_CHECK]] == still_held
