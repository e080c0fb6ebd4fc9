"""Decides whether a quiet job has stalled, and whether to end it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from unstall.diagnose import Kind, Report
from unstall.diagnose import evidence as model
from unstall.diagnose.evidence import Condition, Process, Sign
from unstall.diagnose.rules.activity import State, activity_of
from unstall.watch import record
from unstall.watch.monitor.findings import evidence_from
from unstall.watch.monitor.limits import NEVER, Limit, Limits
from unstall.watch.monitor.snapshot import Snapshot
from unstall.watch.record import Phase

_MISMATCHES = (Kind.RANK_DIVERGENT_LOGGING, Kind.OP_MISMATCH, Kind.SIZE_MISMATCH)
_WORKING = (Condition.BUSY, Condition.HOLDS_GIL, Condition.STOPPED)
# A script's own torch.save is a checkpoint too, although Lightning knows nothing of it.
_PHASE_BY_STACK = {model.Phase.CHECKPOINT: Phase.CHECKPOINT, model.Phase.INDEX_BUILD: Phase.STARTUP}
_DEBUGGER = re.compile(r"(?:^|/)(?:bdb|pdb|pydevd\w*)\.py$")
_PROOF_SECONDS = 2.0
_GUARD_SECONDS = 2.0
_UNANSWERED_LOOKS = 3
_LONGEST_BETWEEN_LOOKS = 300.0
_Seen = list[tuple[Snapshot, Process]]


class Doubt(NamedTuple):
    """What carries over between looks at one silence. A node that misses one may be the one that is saving."""

    unanswered: int = 0  # looks in a row
    report: float = 0.0  # the limits when every rank was last heard
    exit: float = 0.0


@dataclass
class Judgement:
    report: Report
    quiet: float
    """Seconds since any rank made progress."""
    stuck_for: float
    limit: Limit
    has_failed: bool
    """A rank is dead or dying, or the ranks provably cannot go on."""
    should_end: bool
    doubt: Doubt

    @property
    def next_look(self) -> float:
        """Seconds from now. Looks grow rarer, but one falls on each limit."""
        if 0 < self.doubt.unanswered < _UNANSWERED_LOOKS and self.quiet >= self.limit.exit:
            return 0.5
        if self.has_failed and self.quiet < 60:
            return 3.0
        due = (self.limit.report - self.stuck_for, self.limit.exit - self.quiet)
        return min(max(self.quiet, 1.0), _LONGEST_BETWEEN_LOOKS, *(seconds for seconds in due if seconds > 0))

    @property
    def should_report(self) -> bool:
        return self.has_failed or self.stuck_for >= self.limit.report


def judge(snapshots: list[Snapshot], limits: Limits, may_end: bool, doubt: Doubt | None = None) -> Judgement:
    evidence = evidence_from(snapshots)
    report = Report.of(evidence)
    seen = list(zip(snapshots, evidence.processes, strict=False))
    living = [(snapshot, process) for snapshot, process in seen if not snapshot.is_dead]
    quiet = min((snapshot.quiet for snapshot, _ in living if not snapshot.is_stopped), default=0.0)
    limit, proof = _limit(living, limits), _PROOF_SECONDS
    doubt = doubt or Doubt()
    if len(snapshots) < snapshots[0].world:
        limit = Limit(max(limit.report, doubt.report), max(limit.exit, doubt.exit))
        doubt = doubt._replace(unanswered=doubt.unanswered + 1)
    else:
        doubt = Doubt(0, *limit)
    if any(snapshot.in_a_guard for snapshot, _ in living):
        limit, proof = Limit(limit.report + _GUARD_SECONDS, limit.exit + _GUARD_SECONDS), 4 * _GUARD_SECONDS
    interrupted = any(snapshot.error and "KeyboardInterrupt" in snapshot.error["types"] for snapshot in snapshots)
    broken = [] if interrupted else [s for s, process in seen if s.failed_by_error or _was_killed(s, process, living)]
    all_wait = bool(living) and all(process.condition is Condition.WAITING for _, process in living)
    is_deadlock = all_wait and quiet >= proof and _cannot_go_on(report, seen)

    # Let a rank finish unwinding, saving or exporting first, unless it needs the others for that.
    lost = [s for s in broken if s.is_dead or s.is_exiting or not s.raised or (s.calls_peers and quiet >= proof)]
    is_needed = any(_outlasts_a_failure(snapshot, process) for snapshot, process in living)
    is_stranded = bool(lost) and not is_needed and any(not snapshot.raised for snapshot, _ in living)
    # Ending a job whose rank has raised is not a policy for stalls: without a launcher, nothing else would.
    by_error = any(snapshot.raised and not (snapshot.error or {})["is_symptom"] for snapshot in lost)
    is_overdue = quiet >= limit.exit and not 0 < doubt.unanswered < _UNANSWERED_LOOKS
    should_end = (may_end and (is_deadlock or is_overdue)) or (is_stranded and (may_end or by_error))
    stuck_for = _stuck_for(report, living, quiet, limit)
    return Judgement(report, quiet, stuck_for, limit, bool(broken) or is_deadlock, should_end, doubt)


def _stuck_for(report: Report, living: _Seen, quiet: float, limit: Limit) -> float:
    """Hosts run on for a while after one has stuck, so a rank that they all wait for is timed by itself.

    That time may include a wait of its own, which is why it can bring a report forward but never an exit.
    """
    working = [(snapshot, process) for snapshot, process in living if process.condition in _WORKING]
    if not working or {id(process) for _, process in working} != set(map(id, report.verdict.suspects)):
        return quiet
    own = min(snapshot.quiet for snapshot, _ in working)
    return own if quiet < own <= quiet + limit.report else quiet


def _was_killed(snapshot: Snapshot, process: Process, living: _Seen) -> bool:
    """If all went at once, someone ended the job on purpose."""
    return bool(snapshot.crash or (snapshot.died_silently and (living or process.saw(Sign.ERROR))))


def _cannot_go_on(report: Report, seen: _Seen) -> bool:
    if report.verdict.kind in _MISMATCHES or any(report.evidence.saw(Sign.RAN_OUT)):
        return True
    awaited = {collective.group: collective.sequence or 0 for _, process in seen for collective in process.pending()}
    return any(at.issued < awaited.get(at.group, 0) for s, process in seen if s.is_dead for at in process.positions)


def _outlasts_a_failure(snapshot: Snapshot, process: Process) -> bool:
    needs_nobody = not (process.pending() or snapshot.device_lags or _is_in_a_collective(process))
    is_working = process.condition in _WORKING or needs_nobody  # alone, it may well be waiting for its own GPU
    if is_working and snapshot.phase in (Phase.TEARDOWN, Phase.OUTSIDE) and not snapshot.raised:
        return True
    # A save copies from the GPU, so it looks like a wait although the GPU is keeping up.
    is_copying = snapshot.device.get("busy") is False and not snapshot.raised and not _is_in_a_collective(process)
    return (process.condition in _WORKING or is_copying) and Phase.CHECKPOINT in _phases(snapshot, process)


def _limit(living: _Seen, limits: Limits) -> Limit:
    """That of the ranks which are furthest behind, since the others wait for them wherever they have got to."""
    if not living or any(_DEBUGGER.search(frame.file) for s, _ in living for frame in s.stack[:12]):
        return NEVER
    last_place = min(_place(*pair) for pair in living)
    laggards = [(snapshot, process) for snapshot, process in living if _place(snapshot, process) == last_place]
    if any(process.condition in _WORKING for _, process in laggards):
        laggards = [(snapshot, process) for snapshot, process in laggards if not _is_in_a_collective(process)]
    phases = {phase for pair in laggards for phase in _phases(*pair)}
    if any(process.condition in _WORKING and Phase.CHECKPOINT in _phases(s, process) for s, process in living):
        phases.add(Phase.CHECKPOINT)
    return Limit(*map(max, zip(*map(limits.of, phases), strict=True)))


def _is_in_a_collective(process: Process) -> bool:
    activity = activity_of(process)
    return process.condition is Condition.WAITING and bool(activity and activity.state is State.IN_COLLECTIVE)


def _place(snapshot: Snapshot, process: Process) -> tuple[int, ...]:
    fields = snapshot.fields
    waits_to_save = fields[record.RUNS_DONE] == fields[record.RUNS_BEGUN] and _is_in_a_collective(process)
    has_left = snapshot.phase in (Phase.TEARDOWN, Phase.OUTSIDE) or waits_to_save
    return fields[record.RUNS_BEGUN], has_left, fields[record.EPOCHS_DONE], snapshot.batches_done


def _phases(snapshot: Snapshot, process: Process) -> set[Phase]:
    activity = activity_of(process)
    if snapshot.failed_by_error and snapshot.phase is Phase.TEARDOWN:
        return {Phase.STEP}
    if snapshot.device_lags and process.condition is Condition.WAITING:
        return {Phase.STEP}  # the host has only run ahead into whatever follows
    by_stack = _PHASE_BY_STACK.get(activity.phase) if activity and activity.phase and not snapshot.raised else None
    starts_an_epoch = snapshot.fields[record.BATCHES_DONE] == snapshot.fields[record.DONE_AT_EPOCH_END]
    if starts_an_epoch and activity and activity.phase is model.Phase.DATA:
        by_stack = Phase.VALIDATION  # its data workers are starting
    if by_stack and snapshot.phase is not Phase.OUTSIDE:
        return {by_stack} if snapshot.phase is Phase.STEP else {by_stack, snapshot.phase}
    return {snapshot.phase}
