"""How long each phase may go without progress."""

from collections import deque
from typing import NamedTuple

from unstall.watch.record import Phase
from unstall.watch.settings import WatchSettings


class Limit(NamedTuple):
    report: float
    exit: float


NEVER = Limit(float("inf"), float("inf"))
_LEAST = {
    Phase.STARTUP: Limit(1800, 10800),  # building dataset indices can take hours
    Phase.STEP: Limit(10, 300),  # a file system that pauses for a minute or two is no reason to restart
    Phase.VALIDATION: Limit(300, 1800),
    Phase.CHECKPOINT: Limit(600, 3600),
    Phase.TEARDOWN: Limit(600, 3600),
}
_REPORT_FACTOR, _EXIT_FACTOR = 3, 18
_RECENT_STEPS = 2000
_FIRST_LOOK = 5.0


class Limits:
    def __init__(self) -> None:
        self.settings = WatchSettings()
        self._slow_steps: deque[tuple[int, float]] = deque()  # (forget at, seconds), each slower than the next
        self._slowest = dict.fromkeys(_LEAST, 0.0)

    def observe(self, phase: Phase, seconds: float, batches_done: int) -> None:
        if phase is not Phase.STEP:
            self._slowest[phase] = max(self._slowest.get(phase, 0.0), seconds)
        steps = self._slow_steps
        while steps and steps[0][0] < batches_done:
            steps.popleft()
        if phase is Phase.STEP and seconds > 1:
            while steps and steps[-1][1] <= seconds:
                steps.pop()
            # The first steps compile and warm up, so they are forgotten sooner.
            steps.append((batches_done + min(_RECENT_STEPS, 2 * batches_done + 5), seconds))
        self._slowest[Phase.STEP] = steps[0][1] if steps else 0.0

    def of(self, phase: Phase) -> Limit:
        if phase is Phase.OUTSIDE:
            return NEVER
        least, slowest, name = _LEAST[phase], self._slowest[phase], phase.name.lower()
        report = self.settings.report_limits.get(name) or max(least.report, _REPORT_FACTOR * slowest)
        exit_ = self.settings.exit_limits.get(name) or max(least.exit, _EXIT_FACTOR * slowest, report)
        return Limit(min(report, exit_), exit_)  # no job is ended without a verdict

    def first_look(self) -> float:
        """When to look for proof of a fault, which need not wait for any limit."""
        return min(max(_FIRST_LOOK, self._slowest[Phase.STEP]), *(self.of(phase).report for phase in _LEAST))
