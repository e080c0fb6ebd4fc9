"""Step 1 of a live verdict: one state for each rank."""

from dataclasses import dataclass
from enum import Enum, auto

from unstall.diagnose.evidence import Condition, Event, Phase, Process, Sign
from unstall.diagnose.rules.quotes import STOPPED_WAITING
from unstall.frames.activity import Activity, Doing
from unstall.frames.symptoms import is_local_nccl_error


class State(Enum):
    """What a rank is doing at the moment of a check."""

    FAILED = auto()  # by an error or a crash of its own
    NCCL_FAILED = auto()  # NCCL refused a call on this rank, with no word of a peer or a timeout
    DEAD = auto()  # it has exited with no failure
    STOPPED = auto()  # by a signal
    WORKING = auto()  # on the host, with an idle GPU
    ON_GPU = auto()  # it waits for its GPU, or may be doing so
    IN_COLLECTIVE = auto()  # it waits for peers, or was doing so when an error ended the wait
    UNSEEN = auto()  # a guard or a log names it, and the watchdog has no record of it


_BY_CONDITION = {
    Condition.GONE: State.DEAD,
    Condition.STOPPED: State.STOPPED,
    Condition.BUSY: State.WORKING,
    Condition.HOLDS_GIL: State.WORKING,
    None: State.UNSEEN,
}


@dataclass(frozen=True, slots=True)
class RankState:
    """One rank's state, with the evidence that it rests on."""

    process: Process
    state: State
    phase: Phase | None
    """By its stack, or else by its record. None outside the trainer."""
    activity: Activity | None
    fault: Event | None
    """What shows that it has failed."""

    @property
    def waits(self) -> bool:
        return self.state in (State.ON_GPU, State.IN_COLLECTIVE)

    @property
    def waits_for_nobody(self) -> bool:
        return self.state in (State.DEAD, State.STOPPED, State.WORKING)

    @property
    def has_finished(self) -> bool:
        """Whether it came to the end of its run, with nothing amiss."""
        process = self.process
        is_past_the_run = process.phase in (Phase.TEARDOWN, None)
        return is_past_the_run and process.condition is not Condition.WAITING and not process.events

    @property
    def is_exiting(self) -> bool:
        """As opposed to running more of the program, from where it may yet join a collective."""
        return self.state is State.DEAD or self.activity is None or self.activity.phase is Phase.TEARDOWN


def state_of(process: Process) -> RankState:
    activity = process.activity()
    errors = [event for event in process.saw(Sign.ERROR) if not event.outlived]
    nccl_errors = [event for event in process.saw(Sign.PEER_LOST) if is_local_nccl_error(event.source.text)]
    if errors:
        state = State.FAILED
    elif nccl_errors:
        state = State.NCCL_FAILED
    elif process.condition in _BY_CONDITION:
        state = _BY_CONDITION[process.condition]
    elif process.pending() or process.saw(*STOPPED_WAITING) or (activity and activity.doing is Doing.IN_COLLECTIVE):
        state = State.IN_COLLECTIVE
    else:
        state = State.ON_GPU
    phase = (activity.phase if activity else None) or process.phase
    return RankState(process, state, phase, activity, next(iter(errors + nccl_errors), None))
