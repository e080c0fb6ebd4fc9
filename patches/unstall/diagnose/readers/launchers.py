"""How launchers, Lightning, Ray, vLLM and the shell report the end of a process."""

from unstall.diagnose.evidence import Sign
from unstall.diagnose.readers.lines import Line, spaced
from unstall.diagnose.readers.notebook import Notebook
from unstall.diagnose.readers.prefixes import Speaker

RUNS_A_JOB = r"(?:python[\d.]*|torchrun|accelerate|deepspeed|srun|mpirun)"


def shell_reports(deaths: str) -> str:
    """Return the pattern of a shell's report of such a death, unless that is of a monitor in the background."""
    helper = r"nvidia-smi|tail|sleep|watch|while|tensorboard|\( while"
    return rf"^(?:\S+: line \d+: \d+ )?(?:{deaths})(?: \(core| $|\s\s+(?!{helper})\S)"


_SIGNALS = {
    "Illegal": 4,
    "Aborted": 6,
    "Bus": 7,
    "Floating": 8,
    "Killed": 9,
    "Out": 9,
    "Segmentation": 11,
    "Terminated": 15,
}
_TORCHRUN_FAILED = spaced(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,3}) \(pid: (\d{1,9})\)")
_TORCHRUN_ENDS = spaced(r"Sending process (\d{1,9}) closing signal")
_SUMMARY_RANK = spaced(r"\brank : (\d{1,7}) \(local_rank: (\d{1,3})\)")
_SUMMARY_EXIT = spaced(r"exitcode : (-?\d{1,3}) \(pid: (\d{1,9})\)")
_SRUN = spaced(
    r"srun: error: [\w.-]{1,64}: tasks? ([\d,-]{1,2000}): "
    rf"(?:Exited with exit code (\d{{1,3}})|({'|'.join(_SIGNALS)}))"
)
_MPIRUN = spaced(r"noticed that process rank (\d{1,7}) with PID \d+ on node \S+? exited on signal (\d{1,2})")
_LIGHTNING = spaced(r"\[rank: (\d{1,3})\] Child process with PID (\d{1,9}) terminated with code (-?\d{1,3})")
_SPAWN = spaced(
    r"\b[Pp]rocess (\d{1,3}) terminated with (?:signal (SIG[A-Z]{3,4})|exit code (\d{1,3})|the following error)"
)
_SIGNAL_NAMES = {"SIGILL": 4, "SIGABRT": 6, "SIGBUS": 7, "SIGFPE": 8, "SIGKILL": 9, "SIGSEGV": 11}
_DEEPSPEED = spaced(r"\] exits with return code = (-?\d{1,3})")
_SUBPROCESS = spaced(r"CalledProcessError: Command .{0,3000} died with <Signals\.\w+: (\d{1,2})>")
_PALS = spaced(r"\brank (\d{1,7}) (?:died from signal (\d{1,2})|exited with code (\d{1,3}))")
_OUT_OF_MEMORY = spaced(r"Detected \d+ oom[-_]kill event|^State: OUT_OF_MEMORY")
# The shell, the batch script and the scheduler's summary say only that the command failed, whatever ended it.
_COMMAND_FAILED = spaced(
    shell_reports("Killed|Segmentation fault|Bus error|Aborted") + r"|^State: FAILED\b|^Exited with exit code [1-9]"
    r"|CalledProcessError: Command .{0,100}python.{0,3000} non-zero exit"
    r"|(?i:^\W{0,12}(?:job|training|script|python|run)\b[\w\s(,:-]{0,40}exit(?:ed with)?[\s_](?:code|status))"
    r"[\s:=]{0,3}(?!130|143)[1-9]"
)
_MAY_HAVE_FAILED = ("xit", "Killed", "Segmentation", "Bus", "Aborted", "FAILED")
_SUMMARY_HOST = spaced(r"^ host : ([\w.-]{1,64}) $")
_VLLM = spaced(r"Worker proc VllmWorker-(\d{1,5}) died|VllmWorkerProcess pid (\d{1,9}) died, exit code: (-?\d{1,3})")
_RAY_DEATH = spaced(r"The actor died unexpectedly|A worker died or was killed")
_RAY_PID = spaced(r"(?:^ pid|Worker PID): (\d{1,9})\b")
_RAY_LINES = 8
_MOST_TASKS = 65_536


class LauncherReader:
    def __init__(self, notes: Notebook) -> None:
        self._notes = notes
        self._listed: dict[Speaker, Speaker] = {}  # by torchrun agent: the rank whose summary entry is open
        self._hosts: dict[Speaker, str] = {}  # and that entry's host
        self._pids: set[str] = set()  # of the processes that torchrun has named
        self._reports = 0
        self._ray_death_at = -_RAY_LINES
        self.exited_ranks: set[int] = set()

    def read(self, line: Line) -> None:
        text, node = line.text, line.speaker
        if "died" in text and _RAY_DEATH.search(text):
            self._ray_death_at = line.number
        if line.number < self._ray_death_at + _RAY_LINES and (match := _RAY_PID.search(text)):
            self._died(Speaker(pid=int(match[1])), line, f"Ray's worker with pid {match[1]}")
        elif "Vllm" in text and (match := _VLLM.search(text)):
            if match[1]:
                self._died(Speaker(rank=int(match[1])), line, f"vLLM's worker {match[1]}")
            else:
                self._exit(Speaker(pid=int(match[2])), line, int(match[3]))
        elif "host" in text and (match := _SUMMARY_HOST.match(text)):
            self._hosts[node] = match[1]
        elif "exitcode" in text or "local_rank:" in text or "closing" in text:
            self._torchrun(line)
        elif "srun" in text and (match := _SRUN.search(text)):
            status = int(match[2]) if match[2] else -_SIGNALS[match[3]]
            for task in expand_ranges(match[1]):
                self._exit(Speaker(task=task), line, status)
        elif "noticed" in text and (match := _MPIRUN.search(text)):
            self._exit(Speaker(task=int(match[1])), line, -int(match[2]))
        elif "Child" in text and (match := _LIGHTNING.search(text)):
            self._exit(Speaker(None, node.task, int(match[1]), node.host, int(match[2])), line, int(match[3]))
        elif "terminated" in text and (match := _SPAWN.search(text)):
            status = -_SIGNAL_NAMES.get(match[2], 15) if match[2] else int(match[3] or 1)
            self._exit(node._replace(local_rank=int(match[1])), line, status)
        elif "return" in text and (match := _DEEPSPEED.search(text)):
            # The --local_rank in this line is that of the last command started, whichever process failed.
            self._exit(Speaker(host=node.host, dump="a process that DeepSpeed does not name"), line, int(match[1]))
        elif "Signals." in text and (match := _SUBPROCESS.search(text)):
            self._exit(Speaker(host=node.host, dump="a process that its launcher does not name"), line, -int(match[1]))
        elif ("died" in text or "exited" in text) and (match := _PALS.search(text)):
            self._exit(Speaker(task=int(match[1])), line, -int(match[2]) if match[2] else int(match[3]))
        elif ("oom" in text or "OUT_OF" in text) and _OUT_OF_MEMORY.search(text):
            # Its prefix is that of the node's first task.
            self._notes.job_event(Sign.ERROR, self._notes.source(line), "SIGKILL from the out-of-memory killer")
        elif any(map(text.__contains__, _MAY_HAVE_FAILED)) and _COMMAND_FAILED.search(text):
            self._command_failed(line)

    def _command_failed(self, line: Line) -> None:
        if not self._notes.shows_trouble():
            self._notes.event(line.speaker, Sign.ERROR, self._notes.source(line), line.text.strip())

    def _died(self, speaker: Speaker, line: Line, who: str) -> None:
        self._notes.event(speaker, Sign.ERROR, self._notes.source(line), f"{who} died with no Python error")

    def _torchrun(self, line: Line) -> None:
        node = line.speaker
        ended = _TORCHRUN_ENDS.findall(line.text)  # copying from a terminal can run lines together
        for pid in ended:
            self._notes.event(node._replace(pid=int(pid)), Sign.ENDED_BY_LAUNCHER, self._notes.source(line))
        if failed := _TORCHRUN_FAILED.search(line.text):
            self._exit(node._replace(local_rank=int(failed[2]), pid=int(failed[3])), line, int(failed[1]))
        if listed := _SUMMARY_RANK.search(line.text):
            self._listed[node] = node._replace(rank=int(listed[1]), local_rank=int(listed[2]))
        status = _SUMMARY_EXIT.search(line.text)
        if status and node in self._listed:
            speaker = self._listed.pop(node)._replace(pid=int(status[2]))
            self._exit(speaker, line, int(status[1]))
            self._notes.processes[speaker].host = self._hosts.pop(node, "")
            self.exited_ranks.add(speaker.rank or 0)
        self._pids.update(
            ended, [found[-1] for found in _TORCHRUN_FAILED.findall(line.text)], status.groups()[1:] if status else ()
        )
        self._reports += bool(failed)
        if failed or status:  # with several nodes in one file, the count says nothing
            self._notes.job.settings["launched"] = str(len(self._pids)) if self._reports == 1 else ""
        if ended or failed or listed:
            self._notes.job.settings["launcher"] = "torchrun"

    def _exit(self, speaker: Speaker, line: Line, status: int) -> None:
        if status:
            self._notes.event(speaker, Sign.EXITED, self._notes.source(line), number=status)


def expand_ranges(text: str) -> list[int]:
    """`0,2,4-6` as a list."""
    numbers: list[int] = []
    for part in text.split(","):
        first, _, last = (end.strip()[:7] for end in part.partition("-"))
        if first.isdecimal() and (last or first).isdecimal() and len(numbers) < _MOST_TASKS:
            numbers += range(int(first), min(int(last or first), int(first) + _MOST_TASKS) + 1)
    return numbers
