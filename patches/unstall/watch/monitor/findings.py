"""Turns snapshots into the evidence that the diagnoser's rules judge."""

import re
import signal

from unstall.diagnose import evidence as model
from unstall.diagnose.evidence import Collective, Condition, Event, Evidence, Position, Process, Sign, Source, Stack
from unstall.diagnose.rules.activity import State, activity_of, is_users
from unstall.diagnose.verdict import Kind, rank_ranges
from unstall.watch import record
from unstall.watch.monitor import histories
from unstall.watch.monitor.histories import Snag
from unstall.watch.monitor.snapshot import Snapshot
from unstall.watch.record import Phase

_PHASES: dict[Phase, model.Phase] = {
    phase: model.Phase(phase.name.lower()) for phase in Phase if phase is not Phase.OUTSIDE
}
# By how much one death must precede the others to count as their cause. Other nodes' answers arrive with a delay.
_LEAD_ON_A_NODE, _LEAD_ACROSS_NODES = 0.05, 2.0
_UNEQUAL_MODELS = re.compile("of the same param in process 0|DDP expects same model across all ranks")


def evidence_from(snapshots: list[Snapshot]) -> Evidence:
    """Its processes are in the order of the snapshots."""
    evidence = Evidence([_process(snapshot) for snapshot in snapshots], snapshots[0].world)
    for snapshot in snapshots:
        evidence.settings |= snapshot.versions
    by_rank = {snapshot.rank: process for snapshot, process in zip(snapshots, evidence.processes, strict=True)}
    snags = histories.snags(snapshots)
    for snag in snags:
        _add_snag(snag, snapshots, by_rank, evidence)
    in_a_mismatch = {rank for snag in snags if snag.is_mismatch for rank in snag.issued}
    killed = first_killed(snapshots)
    _explain_unequal_models(snapshots)
    for snapshot in snapshots:
        process = by_rank[snapshot.rank]
        process.condition = _condition(snapshot, process)
        if snapshot.error:
            _add_error(snapshot, process, snapshot.rank in in_a_mismatch, evidence, by_rank)
        elif snapshot.crash or snapshot.died_silently:
            _add_death(snapshot, process, snapshot.rank in in_a_mismatch, snapshot is killed)
        if fault := snapshot.device.get("fault"):
            process.events.append(Event(Sign.FABRIC_ERROR, _source(snapshot, f"its GPU reports: {fault}")))
    behind = {rank for snag in snags for rank in snag.issued if rank not in snag.calls}
    _add_shortfalls(snapshots, by_rank, behind | in_a_mismatch)
    evidence.notes += _notes(snapshots)
    return evidence


def first_killed(snapshots: list[Snapshot]) -> Snapshot | None:
    """A launcher answers one death by killing the rest, so only a clear first one can be blamed."""
    dead = sorted((s for s in snapshots if s.died_silently), key=lambda snapshot: -(snapshot.dead_for or 0))
    own_errors = (s.raised and s.error and not s.error["is_symptom"] for s in snapshots)
    if not dead or snapshots[0].world == 1 or any(own_errors) or any(snapshot.crash for snapshot in snapshots):
        return None
    if len(dead) == len(snapshots) < snapshots[0].world:  # the other nodes may have gone just as suddenly
        return None
    first = dead[0]
    neighbours = [snapshot.rank for snapshot in snapshots if snapshot.monitor == first.monitor]
    if len(dead) > 1 and [snapshot.rank for snapshot in dead[:2]] == sorted(neighbours)[:2]:
        return None  # torchrun kills its ranks in order, each once the last has gone
    for other in dead[1:]:
        lead = _LEAD_ON_A_NODE if other.monitor == first.monitor else _LEAD_ACROSS_NODES
        if (first.dead_for or 0) - (other.dead_for or 0) < lead:
            return None
    return first


def _explain_unequal_models(snapshots: list[Snapshot]) -> None:
    """DDP compares each model with rank 0's and raises on the other side, though rank 0's may be the odd one."""
    errors = {s.rank: s.error for s in snapshots if s.error and _UNEQUAL_MODELS.search(s.error["message"])}
    shapes = {error["message"].partition("params[")[2] for error in errors.values()}
    world, suspects = snapshots[0].world, []
    if len(snapshots) == world and 2 * len(errors) < world:
        suspects = list(errors)
    elif len(snapshots) == world < 2 * len(errors) and len(shapes) == 1:
        suspects = sorted(set(range(world)) - errors.keys())
    for error in errors.values():
        error |= {"kind": Kind.SIZE_MISMATCH.value, "suspects": suspects}


def _source(snapshot: Snapshot, text: str) -> Source:
    return Source(f"rank {snapshot.rank}", 0, " ".join(text.split()))


def _process(snapshot: Snapshot) -> Process:
    phase = Phase(snapshot.error["phase"]) if snapshot.error and snapshot.raised else snapshot.phase
    process = Process(snapshot.rank, host=snapshot.host, phase=_PHASES.get(phase), step=snapshot.fields[record.STEP])
    if snapshot.stack:
        process.stacks.append(Stack(snapshot.stack, Source("stacks.txt"), statement=snapshot.statement))
    return process


def _add_snag(snag: Snag, snapshots: list[Snapshot], by_rank: dict[int, Process], evidence: Evidence) -> None:
    evidence.groups[snag.group] = list(snag.members)
    group = f"group {snag.group.partition('@')[0]} (ranks {rank_ranges(evidence.groups[snag.group], most=4)})"
    witnesses = histories.witnesses(snag, snapshots)
    overtaken = histories.is_overtaken(snag, snapshots)
    skipped = histories.is_skipped(snag, snapshots)
    for rank, issued in snag.issued.items():
        source = Source(f"rank {rank}", 0, f"has issued {issued:,} collectives in {group}")
        by_rank[rank].positions.append(Position(snag.group, issued, source))
    for rank, call in snag.calls.items():
        operation, size, site = (call.operation, call.size, call.site) if call else ("", "", ())
        text = f"#{snag.sequence:,} in {group} is {operation or 'no longer on record'}{f' of {size}' if size else ''}"
        source = Source(f"rank {rank}", 0, text + (f", from {site[-1].file}:{site[-1].line}" if site else ""))
        by_rank[rank].collectives.append(
            Collective(
                snag.group,
                snag.sequence,
                operation,
                source,
                size,
                call_site=site,
                witnesses=witnesses.get(call),
                overtaken=overtaken,
                skipped=skipped,
            )
        )


def _condition(snapshot: Snapshot, process: Process) -> Condition:
    if snapshot.is_dead:
        return Condition.GONE
    if snapshot.is_stopped:
        return Condition.STOPPED
    activity = activity_of(process)
    if activity is None:
        return Condition.UNCLEAR
    in_a_call = activity.call not in ("", "destroy_process_group")
    if activity.waits or in_a_call or snapshot.in_our_code or snapshot.device.get("busy"):
        return Condition.WAITING
    if snapshot.answered and (not snapshot.has_device or snapshot.device.get("busy") is False):
        return Condition.BUSY
    if activity.state is State.BUSY_ON_HOST:
        return Condition.BUSY if snapshot.answered else Condition.HOLDS_GIL
    # Its GPU could not be asked. Any line may be reading a tensor, and a library's may hold the GIL while it launches
    # a kernel into a full queue.
    innermost = snapshot.stack[0]
    is_host_code = not snapshot.has_device or is_users(innermost) or "/lib/python3" in innermost.file
    return Condition.HOLDS_GIL if is_host_code and not snapshot.answered else Condition.UNCLEAR


def _add_error(
    snapshot: Snapshot, process: Process, in_a_mismatch: bool, evidence: Evidence, by_rank: dict[int, Process]
) -> None:
    error = snapshot.error or {}
    text = f"{error['types'][0]}: {error['message']}".removesuffix(": ")
    source, activity = _source(snapshot, text), activity_of(process)
    if "SIGTERMException" in error["types"]:
        process.events.append(Event(Sign.STOP_SIGNAL, source))
    elif not snapshot.raised:
        process.events.append(Event(Sign.ABSENT, _source(snapshot, f"left the trainer by {text}")))
    elif "kind" in error:
        process.condition = Condition.WAITING
        if not evidence.events:
            evidence.events.append(Event(Sign.GUARD, _source(snapshot, error["message"]), error["kind"]))
            for rank in error["suspects"]:
                if rank not in by_rank:
                    by_rank[rank] = Process(rank)
                    evidence.processes.append(by_rank[rank])
                by_rank[rank].events.append(Event(Sign.ACCUSED, evidence.events[0].source))
    # After a mismatch a rank can receive nonsense, and fail in any way while it unpacks that.
    elif error["is_symptom"] or (in_a_mismatch and activity and activity.call):
        process.condition = Condition.WAITING
        process.events.append(Event(Sign.TIMED_OUT if re.search("(?i)timed? ?out", text) else Sign.PEER_LOST, source))
    else:
        process.condition = Condition.GONE
        process.events.append(Event(Sign.ERROR, source, source.text[:400]))


def _add_death(snapshot: Snapshot, process: Process, in_a_mismatch: bool, was_first: bool) -> None:
    activity = activity_of(process)
    # gloo aborts a rank that receives too much, and torch's own watchdog one that has waited too long.
    is_a_victim = in_a_mismatch or not snapshot.crashed_in_python or (activity and activity.waits)
    if snapshot.crash == "Aborted" and is_a_victim:
        process.condition = Condition.WAITING
        process.events.append(Event(Sign.ABORTED, _source(snapshot, "was aborted, probably by torch.distributed")))
    elif snapshot.crash or was_first:
        how = snapshot.crash or _how_it_died(snapshot.status)
        process.events.append(Event(Sign.ERROR, _source(snapshot, f"died at step {process.step:,}: {how}"), how))
    else:
        process.condition = Condition.UNCLEAR
        process.events.append(Event(Sign.ENDED_BY_LAUNCHER, _source(snapshot, "was ended along with others")))


def _how_it_died(status: int | None) -> str:
    if status is None:
        return "it vanished with no trace, as after SIGKILL or os._exit"
    names = {-number: number.name for number in signal.Signals}
    return f"ended by {names[status]}" if status in names else f"it exited with status {status}"


def _add_shortfalls(snapshots: list[Snapshot], by_rank: dict[int, Process], awaited: set[int]) -> None:
    """Finds the ranks that ended an epoch in which others, who now wait, have begun a further batch."""
    begun: dict[tuple[int, int], int] = {}
    for snapshot in snapshots:
        fields = snapshot.fields
        if by_rank[snapshot.rank].condition is Condition.WAITING:
            epoch = (fields[record.RUNS_BEGUN], fields[record.EPOCHS_DONE])
            begun[epoch] = max(begun.get(epoch, 0), fields[record.BATCHES_BEGUN])
    for snapshot in (snapshot for snapshot in snapshots if snapshot.rank in awaited):
        fields = snapshot.fields
        if begun.get((fields[record.RUNS_BEGUN], fields[record.EPOCHS_DONE] - 1), 0) > fields[record.DONE_AT_EPOCH_END]:
            step = fields[record.STEP_AT_EPOCH_END]
            what = "ran out of data" if fields[record.RAN_OUT] else "stopped its epoch early"
            by_rank[snapshot.rank].events.append(
                Event(Sign.RAN_OUT, _source(snapshot, f"{what} at step {step}"), what, step)
            )


def _notes(snapshots: list[Snapshot]) -> list[str]:
    notes = []
    if unheard := sorted(set(range(snapshots[0].world)) - {snapshot.rank for snapshot in snapshots}):
        notes.append(
            f"No word from rank{'s' * (len(unheard) > 1)} {rank_ranges(unheard)}. They may not have reached the "
            "trainer, their node or its monitor may be down, or the report folder may not be shared with it."
        )
    if lagging := [snapshot.rank for snapshot in snapshots if snapshot.device_lags]:
        notes.append(f"The GPU has not finished the last step that the host did, on ranks {rank_ranges(lagging)}.")
    return notes
