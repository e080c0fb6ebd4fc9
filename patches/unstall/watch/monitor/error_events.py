"""Puts the ranks' exceptions and deaths into the evidence, as events."""

import re
import signal

from unstall.diagnose.evidence import Condition, Event, Evidence, Process, Sign, Source
from unstall.diagnose.verdict import Kind
from unstall.watch.monitor.snapshot import Snapshot

_UNEQUAL_MODELS = re.compile("of the same param in process 0|DDP expects same model across all ranks")
_TIMEOUT = re.compile("(?i)timed? ?out")


def source_on(snapshot: Snapshot, text: str) -> Source:
    return Source(f"rank {snapshot.rank}", 0, " ".join(text.split()))


def add_error(snapshot: Snapshot, process: Process, in_a_mismatch: bool) -> None:
    """For an exception that is a failure, or that a rank got from its peers and has not yet handled."""
    error, activity = snapshot.error or {}, process.activity()
    source = source_on(snapshot, _error_text(snapshot))
    # After a mismatch a rank can receive nonsense, and fail in any way while it unpacks that.
    is_a_victim = error["is_symptom"] or (in_a_mismatch and activity is not None and bool(activity.call))
    if _is_a_check_of_all_ranks(snapshot):
        process.condition = Condition.WAITING
    elif is_a_victim:
        process.condition = Condition.WAITING
        process.events.append(Event(Sign.TIMED_OUT if _TIMEOUT.search(source.text) else Sign.PEER_LOST, source))
    else:
        process.condition = Condition.GONE
        process.events.append(Event(Sign.ERROR, source, source.text[:400]))


def add_departure(snapshot: Snapshot, process: Process, peers_are_in_its_run: bool) -> None:
    """For anything else that has left the trainer, such as SystemExit. It matters only if others wait for the rank."""
    text = _error_text(snapshot)
    if snapshot.raised_a("SIGTERMException"):
        process.events.append(Event(Sign.STOP_SIGNAL, source_on(snapshot, text)))
    elif peers_are_in_its_run:
        process.events.append(Event(Sign.ABSENT, source_on(snapshot, f"left the trainer by {text}")))


def add_death(snapshot: Snapshot, process: Process, in_a_mismatch: bool, was_first: bool) -> None:
    activity = process.activity()
    # gloo aborts a rank that receives too much, and torch's own watchdog one that has waited too long.
    is_a_victim = in_a_mismatch or not snapshot.crashed_in_python or (activity is not None and activity.waits)
    if snapshot.crash == "Aborted" and is_a_victim:
        process.condition = Condition.WAITING
        process.events.append(Event(Sign.ABORTED, source_on(snapshot, "was aborted, probably by torch.distributed")))
    elif snapshot.crash or was_first:
        how = snapshot.crash or _how_it_died(snapshot.status)
        process.events.append(Event(Sign.ERROR, source_on(snapshot, f"died at step {process.step:,}: {how}"), how))
    else:
        process.condition = Condition.UNCLEAR
        process.events.append(Event(Sign.ENDED_BY_LAUNCHER, source_on(snapshot, "was ended along with others")))


def add_accusations(with_errors: list[Snapshot], heard: int, evidence: Evidence) -> None:
    """A guard of ours, and DDP's comparison of the models, raise on ranks other than the one at fault."""
    raisers = [snapshot for snapshot in with_errors if _is_a_check_of_all_ranks(snapshot)]
    if not raisers:
        return
    error = raisers[0].error or {}
    source = source_on(raisers[0], error["message"])
    suspects = error["suspects"] if "kind" in error else _odd_models(raisers, heard)
    evidence.events.append(Event(Sign.GUARD, source, error.get("kind", Kind.SIZE_MISMATCH.value)))
    by_rank = {process.rank: process for process in evidence.processes}
    for rank in suspects:
        if rank not in by_rank:
            by_rank[rank] = Process(rank)
            evidence.processes.append(by_rank[rank])
        by_rank[rank].events.append(Event(Sign.ACCUSED, source))


def _is_a_check_of_all_ranks(snapshot: Snapshot) -> bool:
    error = snapshot.error or {}
    return "kind" in error or bool(_UNEQUAL_MODELS.search(error["message"]))


def _odd_models(raisers: list[Snapshot], heard: int) -> list[int]:
    """DDP compares each model with rank 0's and raises on the other side, though rank 0's may be the odd one."""
    world, ranks = raisers[0].world, [snapshot.rank for snapshot in raisers]
    shapes = {(snapshot.error or {})["message"].partition("params[")[2] for snapshot in raisers}
    if heard == world and 2 * len(ranks) < world:
        return ranks
    if heard == world and 2 * len(ranks) > world and len(shapes) == 1:
        return sorted(set(range(world)).difference(ranks))
    return []


def _error_text(snapshot: Snapshot) -> str:
    error = snapshot.error or {}
    return f"{error['types'][0]}: {error['message']}".removesuffix(": ")


def _how_it_died(status: int | None) -> str:
    if status is None:
        return "it vanished with no trace, as after SIGKILL"
    names = {-number: number.name for number in signal.Signals}
    return f"ended by {names[status]}" if status in names else f"it exited with status {status}"
