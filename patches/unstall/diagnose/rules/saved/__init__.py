"""Rules for logs and stack dumps, which show only part of a job. The first rule that the evidence supports wins."""

from unstall.diagnose.evidence import Evidence, Process
from unstall.diagnose.rules.saved import disagreements, endings, own_faults, waits
from unstall.diagnose.rules.saved.case import Case
from unstall.diagnose.verdict import Verdict

# How the job ended comes first, and a cause comes before its symptoms.
_RULES = (
    endings.watchdog_said,
    endings.node_failure,
    own_faults.crashed_first,
    endings.never_formed,
    endings.left_behind,
    endings.ended_from_outside,
    own_faults.preempted,
    own_faults.still_working,
    disagreements.divergent_logging,
    disagreements.operations_differ,
    disagreements.sizes_differ,
    disagreements.sequences_differ,
    waits.missing_rank,
    waits.network_or_nccl,
    waits.teardown_hang,
    waits.device_stall,
    endings.went_silent,
    waits.healthy,
)


def judge(evidence: Evidence) -> tuple[Verdict, list[Process]]:
    case = Case(evidence)
    verdict = next(filter(None, (rule(case) for rule in _RULES)), None)
    return verdict or waits.insufficient(case), case.waiting
