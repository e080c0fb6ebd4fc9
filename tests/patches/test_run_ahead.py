import pytest

import unstall
from toys import StuckDevice, fit


def optimizer_steps_reached(**settings):
    stuck = StuckDevice(step=2, seconds=2)
    fit(callbacks=[stuck], **settings)
    return stuck.reached


@pytest.mark.portable
def test_stock_never_leaves_the_stuck_step():
    assert optimizer_steps_reached() == [0]


@pytest.mark.portable
def test_patched_reaches_the_next_optimizer_step_and_no_further():
    unstall.apply()
    assert optimizer_steps_reached() == [0, 1]


@pytest.mark.portable
@pytest.mark.parametrize(("skip", "reached"), [(["run_ahead"], [0, 1, 2, 3]), ([], [0, 1])])
def test_with_no_logger_only_the_limit_holds_the_host_back(skip, reached):
    unstall.apply(skip=skip)
    assert optimizer_steps_reached(logger=False) == reached
