"""From evidence to a verdict. The first rule that the evidence supports wins."""

from unstall.diagnose.rules import disagreements, own_faults, recorded, waits
from unstall.diagnose.rules.case import Case
from unstall.diagnose.verdict import Verdict

_RULES = (
    own_faults.crashed_first,
    recorded.stopped_by_a_guard,
    own_faults.preempted,
    recorded.uneven_batches,
    recorded.proven_fault,
    own_faults.still_working,
    disagreements.divergent_logging,
    disagreements.operations_differ,
    disagreements.sizes_differ,
    disagreements.sequences_differ,
    recorded.lone_collective,
    recorded.odd_one_in_a_circle,
    recorded.held_up,
    recorded.making_a_group,
    waits.missing_rank,
    waits.network_or_nccl,
    waits.teardown_hang,
    recorded.nobody_to_blame,
    waits.device_stall,
    waits.healthy,
)


def judge(case: Case) -> Verdict:
    return next((verdict for rule in _RULES if (verdict := rule(case))), None) or waits.insufficient(case)
