"""One-line messages from NCCL, gloo, the store and the training frameworks, by what they mean."""

import re
from dataclasses import replace
from typing import NamedTuple

from unstall.diagnose.causes import LOCAL_TO_NCCL
from unstall.diagnose.evidence import Event, Sign
from unstall.diagnose.readers.launchers import RUNS_A_JOB
from unstall.diagnose.readers.lines import Line, spaced
from unstall.diagnose.readers.notebook import Notebook
from unstall.diagnose.readers.prefixes import NOBODY, Speaker
from unstall.diagnose.readers.progress import PREPROCESSING

TIMED_OUT = spaced(
    r"Timed out waiting \d+ms|Socket Timeout|Timed out initializing process group|wait timeout after"
    r"|waiting for clients|Application timeout caused|failed to pass monitoredBarrier|Timeout at collective"
    r"|Operation timed out after|socket has timed out|timed out in blocking wait|Watchdog caught collective"
)
PEER_LOST = spaced(
    r"Connection (?:closed|reset) by (?:remote )?peer|ncclRemoteError|remote process exited|Broken pipe"
    r"|failed to recv, got 0 bytes|Connection was likely closed|NCCL communicator was aborted"
)


class _Message(NamedTuple):
    sign: Sign
    words: list[str]  # in lower case. Looking for them first spares most lines the pattern.
    pattern: re.Pattern[str]
    signature: str = ""


def _means(sign: Sign, words: str, *patterns: str, signature: str = "") -> _Message:
    return _Message(sign, words.split("|"), spaced("|".join(patterns)), signature)


_WATCHDOG_STUCK = r"watchdog got stuck|Heartbeat monitor timed out"
_STOP = r"(?:SIG(?:TERM|USR[12])|signal:? 1[025]\b|(?:preemption|termination) signal)"
_SAYS_FINISHED = spaced(
    r"(?<![\w'\"])(?:[Tt]raining (?:is |has )?(?:completed?|finished)|[Ff]inished training)(?![\w:=])"
)
# A batch script prints these whatever failed before, so they count only in a log with no sign of trouble.
_CLEAN_EXIT = spaced(
    r"(?i)(?:job|training)\b.{0,60}exit(?:ed with)? (?:code|status)[\s:=]{0,3}0\b|exits successfully"
    r"|(?:job|script|run|training|tuning|evaluation|experiments?) (?:has )?(?:finished|completed|ended|done)\b"
    r"|^successfully completed\.|^end time:|wandb: find logs at|\*{5} (?:eval|test|predict) (?:metrics|results)"
    r"|training time:? \d+:\d\d:\d\d|^state: completed\b|application shutdown complete"
)
_MAY_BE_AN_END = re.compile(r"exit|finished|complete|ended|done|time|logs|\*\*\*")
_JOINED = spaced(r"All distributed processes registered|to perform barrier as|Init COMPLETE|is connected to \d+ peer")
# A person's sentence about the end of training, or a program's about a part of it, does not report that end.
_QUALIFIED = re.compile(
    r"(?i)\b(?:once|after|when|until|before|if|never|not|will|should|but|however|my|our|we|hangs?|stuck|echo)\b|\?"
    r"|(?<!NeMo )\b(?-i:I) [a-z]|\b(?:epoch|fold|trial|stage|phase|round)[\s:#]{0,2}\d|\d ?% (?:of )?training"
)
_NEARBY_LINES = 50  # such as a logger's farewell, between a traceback and the batch script's next command
# What a program says as it gives up, or as it skips a batch.
_COMPLAINS = spaced(
    r"(?i)(?:error|fail\w*|exception)\b.{0,80}(?:out of memory|no space left|quota exceeded)"
    r"|loss is (?:nan|inf), stopping|Actor(?:Died|Unavailable)?Error|unexpected bus error"
    r"|out of memory\. Tried to allocate"
)
_CANNOT_START = spaced(rf"\b{RUNS_A_JOB}: (?:(?:command )?not found|can't open file|No module named)")
_MAY_COMPLAIN = re.compile(r"memory|space|quota|stopping|actor|bus e")
_MESSAGES = [
    _Message(Sign.TIMED_OUT, ["time", "waiting", "barrier", "caught"], TIMED_OUT),
    _means(Sign.PEER_LOST, "peer", r"(?:gloo|NCCL WARN).{0,300}Connection (?:closed|reset) by (?:remote )?peer"),
    _means(Sign.PEER_LOST, "nccl", r"ncclRemoteError|NCCL communicator was aborted"),
    _means(
        Sign.ABORTED,
        "failed|down|abort|stuck|timed",
        r"NCCL operations have failed|entire process down|Aborting process on",
        _WATCHDOG_STUCK,
    ),
    _means(Sign.SIGNATURE, "stuck|timed", _WATCHDOG_STUCK, signature="watchdog_blocked"),
    _means(Sign.SIGNATURE, "ordinal", r"invalid device ordinal", signature="invalid_device_ordinal"),
    _means(Sign.SIGNATURE, "abort", r"for future ProcessGroup abort|abortCommsFromMap", signature="abort_failed"),
    _means(
        Sign.SIZES_DIFFER, "preamble|expected", r"op\.preamble\.length <= op\.nbytes|data size doesn't match expected"
    ),
    _means(Sign.SIZES_DIFFER, "warn", r"NCCL WARN.{0,80}(?:[Mm]essage truncated|collective mismatch)"),
    _means(Sign.SIGNATURE, "warn", r"NCCL WARN Mismatched collective", signature="collectives_differ"),
    _means(Sign.FABRIC_ERROR, "warn", r"NCCL WARN.{0,120}async (?:fatal )?event.{0,60}(?:error|fatal|catastrophic)"),
    _means(Sign.FABRIC_ERROR, "xid", r"NVRM: Xid|SXid.{0,60}Fatal"),
    _means(
        Sign.TRANSFER_ERROR,
        "nccl",
        r"NCCL WARN.{0,120}(?:Got completion|completed with error|Call to ibv_(?:modify_qp|post|poll))",
        r"NCCL WARN.{0,120}(?:Connection (?:timed out|refused)|Network is unreachable|No route to host)",
        r"nccl(?:System|Internal|UnhandledCuda)Error|ncclInvalidUsage",
        r"NCCL error.{0,200}unhandled (?:cuda|system) error",
    ),
    _means(Sign.TRANSFER_ERROR, "net/ib", r"NET/IB\w? : Got completion"),  # as torch quotes it, after "Last error:"
    _means(Sign.TRANSFER_ERROR, "connect", r"^socket\w*Connect: Connect to"),
    _means(Sign.ERROR, "thread:", r"block: \[[\d,]+\], thread: \[[\d,]+\] Assertion"),
    _means(Sign.ERROR, "fault", r"^Memory access fault by GPU"),
    _means(Sign.ERROR, "cuda", r"(?:terminated with exception|what\(\)): CUDA error:(?! invalid device ordinal)"),
    _means(Sign.ERROR, "what()", r"what\(\): (?:std::bad_alloc|CUDA out of memory|CUDA driver error)"),
    _Message(Sign.ERROR, ["duplicate", "memory", "fail", "interface", "address", "found"], re.compile(LOCAL_TO_NCCL)),
    _means(
        Sign.ERROR,
        "error",
        r"^\S+(?: \w+)?: error: (?:unrecognized arguments|the following arguments|argument \S+:|ambiguous option)",
        r"error: (?:execve\(\):|Unable to create step|Unable to allocate resources|Exceeded job memory limit)",
        r"error: (?:Task launch for \S+ failed|pyxis: (?:container start failed|couldn't start|failed to import))",
    ),
    _means(
        Sign.ERROR,
        "",
        r"^(?:There are not enough slots|TERM_MEMLIMIT|=>> PBS: job killed: v?mem|srun: fatal:)",
        r"^(?:Could not override '|In '\S+': Could not find '|Error (?:in call to|locating) target ')",  # Hydra
    ),
    _means(Sign.NO_RENDEZVOUS, "rendezvous", r"^[\w.]*Rendezvous(?:Timeout|Connection|Closed)Error\b"),
    _means(
        Sign.NO_RENDEZVOUS,
        "socket|connect()|address",
        r"(?:Error: |^\[E.{0,60})The client socket has (?:timed out after|failed to connect to any)",
        r"Error: The server socket has failed to listen|Error: connect\(\) timed out|Error: Address already in use",
    ),
    _means(Sign.LEFT, "destroy", r"was not called before program exit|process group has NOT been destroyed"),
    _means(Sign.ERROR, "fatal", r"Fatal Python error: (?:Segmentation fault|Bus error|Illegal|Floating)"),
    _means(Sign.ERROR, "signal", r"Caught signal (?:11|7|4) \(|Signal: (?:Segmentation fault|Bus error)"),
    _means(
        Sign.STOP_NOTICE,
        "sig",
        r"Received SIGTERM, saving checkpoint and exiting|[Hh]andling (?:auto-requeue signal|SIGUSR1)",
        r"after receiving SIGTERM",
    ),
    _means(
        Sign.STOP_SIGNAL,
        "sig",
        rf"(?i)^(?!.*(?:by PID|death signal|SignalException|, saving checkpoint and exiting))"
        rf".*(?:(?:received|caught) (?:signal )?{_STOP}|{_STOP} (?:received|caught|detected))",
    ),
    _means(
        Sign.BEGAN_INDEX_BUILD,
        "ind",
        # NeMo says "building dataset index ..." when it merely opens one.
        r"(?i)(?<!finished\s)(?<!done\s)(?<!to\s)(?<!for\s)build(?:ing| and save)(?! dataset index \.\.)"
        r"[\w\s-]{0,50}ind(?:ex|ices)",
        r"could not find index map",
    ),
    _Message(
        Sign.BEGAN_INDEX_BUILD,
        ["/s", "s/", "%|"],
        re.compile(rf"^(?!.*100%)(?=.*\d(?: examples)? \[\d).*(?:{PREPROCESSING})"),
    ),
    _means(Sign.BEGAN_CHECKPOINT, "ing", r"(?i)(?:saving|writing) (?:\w{1,12}\s){0,2}checkpoint|saving model to"),
    _means(
        Sign.FINISHED,
        "train|finished|exiting",
        r"Trainer\.fit`? stopped|after training is done|'train_runtime'|worker group successfully finished",
        r"Signaling Trainer to stop|\[exiting program (?:at iteration|after \d)",
    ),
    _Message(Sign.FINISHED, ["training"], _SAYS_FINISHED),
    _means(
        Sign.LINES_MISSING,
        "...|\u2026|snip|omitted|truncated|elided|repeated",
        r"^ [\[<(]?(?:\.{3,5}|\u2026|snip)[\]>)]? $",
        r"^\W{0,8}[\w\s]{0,40}(?:lines?|ranks?|output|logs?) (?:omitted|truncated|snipped|elided)",
        r"(?:WorkNCCL|NCCL op).{0,400}\[repeated \d+x",
    ),
]
_WORDS = [(word, index) for index, message in enumerate(_MESSAGES) for word in message.words]
_DONE = {
    Sign.BEGAN_INDEX_BUILD: spaced(
        r"(?i)time to build and save (?:shuffle-idx|samples)|done building.{0,30}index|finished creating \w+ datasets"
        r"|load(?:ing|ed)?[\w\s-]{0,50}(?:ind(?:ex|ices)|mapping)|after dataloaders are built"
        r"|finished building|total number of epochs|100%\||Generating \w+ split: \d+ examples"
    ),
    Sign.BEGAN_CHECKPOINT: spaced(r"(?i)saved (?:\w{1,12} )?checkpoint|checkpoint.{0,300}(?:saved|written|finalized)"),
}
_SETTINGS = {
    "nccl": ("nccl", spaced(r"NCCL version:? (\d\.\d{1,3}\.\d{1,3})")),
    "network": ("network", spaced(r"NCCL INFO Using network (\w{1,30})")),
    "torch": ("torch", spaced(r"(?i)(?<![\w-])(?:py)?torch(?: version)?[\s:=-]{1,40}v?([12]\.\d{1,2}\.\d{1,2})")),
    "backend": ("backend", spaced(r"distributed_backend[\s=.]{1,60}(nccl|gloo)")),
    "launch_blocking": ("blocking", spaced(r"^(?!.*(?:onsider|passing|debugging)).*CUDA_LAUNCH_BLOCKING\W{1,4}(1)\b")),
    "model_parallel": (
        "parallel",
        spaced(r"(?:tensor|pipeline|context|expert)[\w-]{0,8}parallel[\s_-]?size[\s:=.]{1,60}([2-9]|[1-9]\d{1,3})\b"),
    ),
}
_NCCL_PACKAGE = re.compile(r"nccl(?:-cu\d\d)?[\s=]{1,40}(2\.\d{1,3}\.\d{1,3})")
_START = spaced(r"GLOBAL_RANK: (\d{1,7}), MEMBER: \d{1,7}/(\d{1,7})")
_WORLD_SIZE = spaced(
    r"(?i)(?<![a-z_-])(?:dist_)?world[\s_]?size[\s:=.]{1,60}(\d{1,7})\b|Starting with (\d{1,7}) processes"
    r"|nranks (\d{1,7}) .{0,200}Init COMPLETE"
)
_OWN_RANK = re.compile(r"\[(?:[Rr]ank|RANK)[ :=]{1,2}(\d{1,7})\]")
_RANK_IN_WORLD = re.compile(r"\(default_pg\) Rank (\d{1,7})\]")
_RANK_IN_WORDS = re.compile(r"(?i)(?<![a-z_])(?<!local )(?<!from )(?:global_)?rank[ :=]{1,2}(\d{1,7})\b")
_SAID_OF_ITSELF = (Sign.STOP_SIGNAL, Sign.STOP_NOTICE, Sign.BEGAN_CHECKPOINT)
_NCCL_PROCESS = re.compile(r"([\w.-]{1,64}):(\d{1,9}):\d{1,9} \[\d")


def announced_rank(line: Line) -> tuple[int, int] | None:
    """The global rank and the world size, from the line that each Lightning process starts with."""
    match = _START.search(line.text) if "GLOBAL_RANK" in line.text else None
    return (int(match[1]), int(match[2])) if match else None


def read_message(line: Line, notes: Notebook) -> None:
    text, lower = line.text, line.text.lower()
    if "what():" in text:  # an exception that ended a C++ thread
        notes.doubtful_error(line.speaker, notes.source(line), text.strip())
    elif _MAY_COMPLAIN.search(lower) and _COMPLAINS.search(text):
        notes.complaint(line.speaker, notes.source(line))
    elif ("found" in text or "python" in text) and _CANNOT_START.search(text):
        notes.command_error(notes.source(line))
    _read_nccls_explanation(line, notes)
    if ("COMPLETE" in text or "ed " in text or "barrier" in text) and _JOINED.search(text):
        notes.ranks_have_met(notes.source(line))
    if _MAY_BE_AN_END.search(lower) and _CLEAN_EXIT.search(text) and not _QUALIFIED.search(text):
        notes.replace(NOBODY, Event(Sign.CLEAN_EXIT, notes.source(line)))
    for index in sorted({index for word, index in _WORDS if word in lower}):
        sign, _, pattern, signature = _MESSAGES[index]
        if (match := pattern.search(text)) and not _is_routine(line, match, sign, notes):
            speaker = NOBODY if sign is Sign.LINES_MISSING else _speaker(line, sign)
            notes.event(speaker, sign, notes.source(line), signature or text.strip())
    for sign, pattern in _DONE.items():
        if notes.awaits(sign) and pattern.search(text) and not notes.stands(Sign.TIMED_OUT):
            notes.withdraw(sign)
    for name, (word, pattern) in _SETTINGS.items():
        if word in lower and (match := pattern.search(text)):
            notes.job.settings[name] = match[1]
    # The NCCL that ran beats the one in a list of packages.
    if "nccl" not in notes.job.settings and "nccl" in lower and (match := _NCCL_PACKAGE.search(text)):
        notes.job.settings["nccl"] = match[1]
    if ("world" in lower or "starting" in lower or "nranks" in lower) and (size := _WORLD_SIZE.search(text)):
        notes.job.world_size = max(notes.job.world_size or 0, int(size[size.lastindex or 0])) or None


def _read_nccls_explanation(line: Line, notes: Notebook) -> None:
    """torch prints a general sentence, then "Last error:", and only then NCCL's own words for what failed."""
    if line.text.startswith("Last error:"):
        notes.nccl_explains_at = line.number + 1
    elif line.number == notes.nccl_explains_at and (error := notes.first(line.speaker, Sign.TRANSFER_ERROR)):
        quote = f"{error.source.text[:200]} Last error: {line.text.strip()[:200]}"
        notes.replace(line.speaker, replace(error, source=error.source._replace(text=quote)))


def _is_routine(line: Line, match: re.Match[str], sign: Sign, notes: Notebook) -> bool:
    text = line.text
    if match.re is _SAYS_FINISHED:  # after a failure, it is a batch script's next command
        has_ended = notes.stands(Sign.EXITED, Sign.NO_RENDEZVOUS)
        return has_ended or notes.has_failed_since(line.number - _NEARBY_LINES) or bool(_QUALIFIED.search(text))
    is_information = text.rfind("NCCL INFO", 0, match.end()) > text.rfind("NCCL WARN", 0, match.end())
    # The store warns of a timeout each time that it retries.
    return is_information or (sign is Sign.TIMED_OUT and bool(re.match(r"\s*\[W(?!.*WorkNCCL)", text)))


def _speaker(line: Line, sign: Sign) -> Speaker:
    speaker = line.speaker
    if speaker.rank is None and (in_world := _RANK_IN_WORLD.search(line.text)):
        return speaker._replace(rank=int(in_world[1]))
    if tag := _OWN_RANK.search(line.text):
        if tag[0].startswith("[Rank "):
            return speaker._replace(group_rank=int(tag[1]))
        if tag[0].startswith("[rank:") and sign is Sign.STOP_SIGNAL:  # Lightning's handler prints the local rank
            return speaker if speaker.task is not None else speaker._replace(local_rank=int(tag[1]))
        return speaker._replace(rank=int(tag[1]))
    if speaker == NOBODY and sign in _SAID_OF_ITSELF and (own := _RANK_IN_WORDS.search(line.text)):
        return Speaker(rank=int(own[1]))
    if speaker == NOBODY and (process := _NCCL_PROCESS.match(line.text)):
        return Speaker(host=process[1], pid=int(process[2]))
    return speaker
