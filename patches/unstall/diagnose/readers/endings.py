"""How a scheduler, a shell or a person ends a whole job."""

from unstall.diagnose.evidence import Event, Sign
from unstall.diagnose.readers.launchers import shell_reports
from unstall.diagnose.readers.lines import Line, spaced
from unstall.diagnose.readers.notebook import Notebook
from unstall.diagnose.readers.prefixes import NOBODY
from unstall.diagnose.readers.progress import ProgressReader

_SLURM = r"\*\*\* (?:STEP|JOB) \S+? (?:ON \S+? )?CANCELLED"
# Each with the words for it. Several may report one ending, and the first here says most.
_ENDINGS = {
    Sign.CANCELLED: {
        "its time limit": spaced(
            rf"{_SLURM}.{{0,40}}TIME LIMIT|^State: TIMEOUT\b|Job \d+ has exceeded its time limit|job is timed-out"
            r"|PBS: job killed: walltime|^TERM_RUNLIMIT"
        ),
        "preemption": spaced(rf"{_SLURM}.{{0,40}}(?:PREEMPTION|REQUEUE)|^State: PREEMPTED\b|^TERM_PREEMPT"),
        "a cancellation": spaced(rf"{_SLURM}|^State: CANCELLED\b|^TERM_OWNER"),
        "a signal": spaced(
            r"death signal, shutting down|SignalException: Process \d+ got signal|Main process received SIGTERM"
            rf"|failed \(exitcode: -15\)|{shell_reports('Terminated')}"
        ),
        "an interrupt": spaced(
            r"^KeyboardInterrupt\b|Detected KeyboardInterrupt|Main process received SIGINT|srun: sending Ctrl-C"
        ),
    },
    Sign.NODE_LOST: {
        "a named node": spaced(r"error: Node failure on \S"),
        "a node": spaced(r"DUE TO NODE FAILURE|^State: NODE_FAIL"),
    },
}
_WORDS = spaced(
    "CANCELLED|PBS:|TERM_|signal|KeyboardInt|Node fail|State:|time limit|received SIG|Terminated|: -15|Ctrl-C"
)
_BY_A_LAUNCHER = spaced(r"Terminating StepId|unstall: ending the job")


def read_ending(line: Line, notes: Notebook, progress: ProgressReader) -> None:
    text = line.text
    if ("Terminating" in text or "unstall" in text) and _BY_A_LAUNCHER.search(text):
        notes.event(NOBODY, Sign.ENDED_BY_LAUNCHER, notes.source(line))
    if not _WORDS.search(text):
        return
    for sign, reasons in _ENDINGS.items():
        reason = next((reason for reason, pattern in reasons.items() if pattern.search(text)), None)
        if reason is None:
            continue
        notes.event(NOBODY, Sign.ENDED_BY_LAUNCHER, notes.source(line))
        known = notes.first(NOBODY, sign)
        if known is None or list(reasons).index(reason) < list(reasons).index(known.detail):
            notes.replace(NOBODY, Event(sign, notes.source(line), reason, progress.time_of(line)))
