"""Rows for ranks whose collectives cannot pair, so that waiting longer cannot help."""

from typing import NamedTuple

from unstall.diagnose.evidence import Collective, Phase, Process, Sign
from unstall.diagnose.rules import mismatches
from unstall.diagnose.rules.groups import Group
from unstall.diagnose.rules.live.job import Job
from unstall.diagnose.rules.mismatches import describe
from unstall.diagnose.rules.quotes import wait_sources
from unstall.diagnose.verdict import Confidence, Kind, Verdict, names


def ran_out_of_data(job: Job) -> Verdict | None:
    short = job.that_saw(Sign.RAN_OUT)
    if not short:
        return None
    event = short[0].saw(Sign.RAN_OUT)[0]
    rest = [process for process in job.evidence.processes if not process.saw(Sign.RAN_OUT)]
    summary = f"{names(short).capitalize()} {event.detail} at step {event.number}, and {names(rest)} went on."
    suspects = short if len(short) <= len(rest) else rest
    return Verdict(
        Kind.MISSING_RANK, Confidence.HIGH, summary, suspects, [event.source], ["uneven_batches"], cannot_go_on=True
    )


def skipped_gradients(job: Job) -> Verdict | None:
    """While such a rank trains, each of its all-reduces pairs with the others' of an earlier step. The end shows it."""
    ranks = [job.ranks[process.rank] for process in job.that_saw(Sign.SKIPPED_GRADIENTS)]
    suspects = [r.process for r in ranks if not (r.waits_for_nobody and r.phase in (Phase.STEP, Phase.DATA))]
    if not suspects:
        return None
    summary = (
        f"{names(suspects).capitalize()} skipped DDP's all-reduce of the gradients in some step, and the others wait "
        "in the one that is left over."
    )
    sources = [suspects[0].saw(Sign.SKIPPED_GRADIENTS)[0].source, *wait_sources(job.waiting)]
    is_mismatch = calls_differ(job) is not None
    kind = Kind.OP_MISMATCH if is_mismatch else Kind.MISSING_RANK
    return Verdict(kind, Confidence.HIGH, summary, suspects, sources, ["skipped_gradients"], is_mismatch)


def calls_differ(job: Job) -> Verdict | None:
    kind, splits = Kind.OP_MISMATCH, mismatches.operation_splits(job.groups)
    if not splits:
        kind, splits = Kind.SIZE_MISMATCH, mismatches.size_splits(job.groups)
    if not splits:
        return None
    if mismatches.involves_logging(splits[0]):
        kind = Kind.RANK_DIVERGENT_LOGGING
    verdict = mismatches.mismatch_verdict(kind, splits)
    verdict.cannot_go_on = True
    return verdict


def call_after_the_others_finished(job: Job) -> Verdict | None:
    """Such as a barrier in `on_fit_end` on rank 0 alone. The caller is at fault, not the ranks that it waits for."""
    for group in job.groups:
        entered = [(process, collective) for process, collective in group.waits() if job.ranks[process.rank].waits]
        callers = [process for process, _ in entered]
        absent = [job.ranks.get(rank) for rank in _members_other_than(group, callers)]
        if 0 < len(callers) <= len(absent) and all(rank and rank.has_finished and rank.is_exiting for rank in absent):
            collective = entered[0][1]
            summary = f"Only {names(callers)} entered {describe(collective)}. The others had finished."
            suspects = callers if len(callers) < len(absent) else []
            return Verdict(Kind.OP_MISMATCH, Confidence.HIGH, summary, suspects, [collective.source], cannot_go_on=True)
    return None


class _OddCall(NamedTuple):
    process: Process
    collective: Collective
    what: str  # with a place for the collective


def odd_call_in_a_circle(job: Job) -> Verdict | None:
    """The ranks wait for each other, and just one has made a call that no other has, or left out one that all have.

    Say rank 2 alone reduces in its pair with rank 0, and ranks 0, 1 and 3 wait for it in the world's group. Ranks 0 and
    2 wait for each other. Three ranks made the one call and only rank 2 the other, so rank 2 is blamed. Where hosts
    run ahead of their GPUs the records show no circle, but they show that rank 0 went past the pair's call.
    """
    if len(job.ranks) < 3 or not job.all_wait:
        return None
    odd = [found for found in (_odd_call_in(group, job) for group in job.groups) if found]
    if len({found.process.rank for found in odd}) != 1:
        return None
    process, collective, what = min(odd, key=lambda found: found.collective.skipped)  # an extra call breaks a habit too
    if not (collective.overtaken or process.rank in job.graph.circle()):
        return None
    summary = f"The ranks wait for each other, and {process.name} {what.format(describe(collective))}."
    sources = [collective.source, *wait_sources(job.waiting)]
    return Verdict(Kind.OP_MISMATCH, Confidence.MEDIUM, summary, [process], sources, cannot_go_on=True)


def _odd_call_in(group: Group, job: Job) -> _OddCall | None:
    caller, collective = group.entries[0]
    if collective.operation == "SEND/RECV":
        return None
    if len(group.entries) == 1 and collective.witnesses == 0:
        return _OddCall(caller, collective, "waits in {}, a call that no other rank has made")
    absent = _members_other_than(group, [process for process, _ in group.entries])
    missing = job.ranks.get(absent.pop()) if len(absent) == 1 else None
    if missing and collective.skipped:
        return _OddCall(
            missing.process, collective, "is missing from {}, which came at this point in its earlier steps"
        )
    if missing and collective.witnesses == len(job.ranks) - len(group.entries) - 1:
        return _OddCall(missing.process, collective, "went past {}, a call that every other rank has made")
    return None


def _members_other_than(group: Group, present: list[Process]) -> set[int]:
    return set(group.members or ()).difference(process.rank for process in present)
