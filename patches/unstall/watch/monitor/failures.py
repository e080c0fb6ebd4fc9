"""Which exceptions and deaths are failures.

A program may catch what leaves its trainer: a pruned trial, a failed upload, an expected failure in a test. So an
exception counts only once its rank exits with a failure, or has left peers in collectives that can never finish.
"""

from unstall.watch.monitor.histories import UnmatchedCollective
from unstall.watch.monitor.snapshot import Snapshot

PROOF_SECONDS = 2.0
"""How long every rank must have stood still before their records are taken as final."""
# By how much one death must precede the others to count as their cause. Other nodes' answers arrive with a delay.
_LEAD_ON_A_NODE, _LEAD_ACROSS_NODES = 0.05, 2.0


def was_interrupted(snapshots: list[Snapshot]) -> bool:
    """After Ctrl-C, ranks die and lose each other in any order, and none is at fault."""
    return any(snapshot.raised_a("KeyboardInterrupt") for snapshot in snapshots)


def failed_by_error(snapshots: list[Snapshot], unmatched: list[UnmatchedCollective], waiting: set[int]) -> set[int]:
    """Return the ranks whose exception is proven to be a failure. `waiting` are those that wait for a peer or a GPU."""
    failed = {snapshot.rank for snapshot in snapshots if snapshot.declared_failure}
    with_own_errors = [snapshot for snapshot in snapshots if snapshot.has_own_error]
    if not with_own_errors:
        return failed

    living = [snapshot for snapshot in snapshots if not snapshot.is_dead]
    is_still = all(snapshot.quiet >= PROOF_SECONDS for snapshot in living)
    all_are_blocked = is_still and all(snapshot.rank in waiting for snapshot in living)
    is_broken = bool(failed) or any(snapshot.crash or snapshot.died_silently for snapshot in snapshots)
    in_a_collective = {rank for collective in unmatched for rank in collective.calls}
    for snapshot in _that_stranded_peers(with_own_errors, snapshots, unmatched):
        is_blocked = all_are_blocked and (snapshot.calls_peers or snapshot.rank in in_a_collective)
        if is_broken or is_blocked or _has_gone_for_good(snapshot, waiting, is_still):
            failed.add(snapshot.rank)

    # Of several ranks that met the same error, the quickest to exit is no more at fault than the rest.
    fatal = {_run_and_class(snapshot) for snapshot in with_own_errors if snapshot.rank in failed}
    leaving = filter(is_leaving_by_error, with_own_errors)
    return failed | {snapshot.rank for snapshot in leaving if _run_and_class(snapshot) in fatal}


def _run_and_class(snapshot: Snapshot) -> tuple[int, str]:
    return snapshot.run, (snapshot.error or {})["types"][0]


def is_leaving_by_error(snapshot: Snapshot) -> bool:
    """Whether nothing shows yet that the program has caught this rank's exception and gone on."""
    is_leaving = snapshot.is_unwinding or snapshot.is_in_a_run or snapshot.is_exiting or snapshot.is_dead
    return snapshot.raised and is_leaving and snapshot.status != 0


def runs_in_progress(snapshots: list[Snapshot]) -> set[int]:
    """Return the trainer runs that some rank with no error of its own is still in, or was thrown out of."""
    innocent = (snapshot for snapshot in snapshots if not snapshot.has_own_error)
    return {snapshot.run for snapshot in innocent if snapshot.is_in_a_run or snapshot.raised}


def _that_stranded_peers(
    with_own_errors: list[Snapshot], snapshots: list[Snapshot], unmatched: list[UnmatchedCollective]
) -> list[Snapshot]:
    """Return those whose call cannot pair with their peers', or that never made a call which a peer has."""
    raisers = {snapshot.rank for snapshot in with_own_errors}
    at_odds: set[int] = set()
    for collective in unmatched:
        if collective.is_mismatch:
            at_odds.update(collective.issued)
        elif not raisers.issuperset(collective.calls):
            at_odds.update(collective.absent)
    # An error that every rank has long since handled does not explain a later hang.
    runs = runs_in_progress(snapshots)
    recent = (snapshot for snapshot in with_own_errors if snapshot.is_unwinding or snapshot.run in runs)
    return [snapshot for snapshot in recent if snapshot.rank in at_odds]


def _has_gone_for_good(snapshot: Snapshot, waiting: set[int], is_still: bool) -> bool:
    if not waiting - {snapshot.rank}:
        return False
    if snapshot.versions.get("backend") == "gloo":  # its exit raises in the peers, and they may handle that
        return snapshot.is_dead and is_still
    return snapshot.is_dead or snapshot.is_exiting


def first_killed(snapshots: list[Snapshot], failed: set[int]) -> Snapshot | None:
    """Return the rank whose silent death began it all. A launcher answers one death by killing the rest."""
    dead = sorted((s for s in snapshots if s.died_silently), key=lambda snapshot: -(snapshot.dead_for or 0))
    has_other_cause = any(s.crash or (s.has_own_error and (s.rank in failed or s.is_dead)) for s in snapshots)
    if not dead or snapshots[0].world == 1 or has_other_cause:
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
