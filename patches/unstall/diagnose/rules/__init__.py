"""From evidence to a verdict. `live` judges the watchdog's records, and `saved` what logs and dumps let us infer."""

from unstall.diagnose.evidence import Evidence, Process
from unstall.diagnose.rules import live, saved
from unstall.diagnose.verdict import Verdict


def judge(evidence: Evidence) -> tuple[Verdict, list[Process]]:
    """Return the verdict, and the processes that wait."""
    return live.judge(evidence) if evidence.is_live else saved.judge(evidence)
