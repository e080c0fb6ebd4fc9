"""Who printed a line, as far as the launchers' stacked prefixes say."""

import re
from functools import lru_cache
from typing import Any, NamedTuple


class Speaker(NamedTuple):
    rank: int | None = None  # global
    task: int | None = None  # srun's or mpirun's: a rank, or a node if the task is torchrun
    local_rank: int | None = None
    host: str = ""
    pid: int | None = None
    group_rank: int | None = None  # set only where nothing better names the process
    dump: str = ""  # tells apart dumps that carry no name

    def over(self, outer: "Speaker") -> "Speaker":
        fields: list[Any] = [theirs if ours in (None, "") else ours for ours, theirs in zip(self, outer, strict=True)]
        return Speaker(*fields)


NOBODY = Speaker()
_NOT_HOSTS = r"(?!(?:rank|gpu|step|epoch|iter|worker|python|cuda|thread|v)-?[\d.]+:)"
_PREFIX = re.compile(
    r"\[rank(?P<rank>\d{1,7})\]: ?"
    r"| {0,6}(?P<task>\d{1,7}):(?: |$)"
    r"|\s*\[(?:[\w@.-]{1,60},)?(?P<mpi>\d{1,7})\] ?<std(?:out|err)>: ?"
    r"|\s*\[(?:default|trainer|worker)(?P<local_rank>\d{1,3})\]:"
    r"|\s*\((?:[A-Za-z_][\w.:]{0,60}?)?(?:(?: rank=|(?<=Worker)[_ ]TP)(?P<worker>\d{1,7}))? ?pid=(?P<pid>\d{1,9})"
    r"(?:, ?ip=(?P<ip>[\w.:]{1,45}))?\) ?"
    r"|\s*\[pod/(?P<pod>[\w.-]{1,253})/[\w.-]{1,63}\] ?"
    rf"|{_NOT_HOSTS}(?P<host>(?=[a-z.-]{{0,63}}\d)(?:[a-z][a-z\d.-]{{1,62}}|\d{{1,3}}(?:\.\d{{1,3}}){{3}})):(?: |$)"
    # The rest name nobody: a time stamp from kubectl or ts, a viewer's line number, a quotation mark from e-mail.
    r"|\[?\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[\d.,]{0,10}(?:Z|[+-]\d\d:?\d\d)?\]?(?: (?:std(?:out|err) [FP] )?|$)"
    r"|\[\d{1,9}\] "
    r"|>{1,2}(?: |$)"
    r"| {1,8}(?=\[rank\d|\d{1,7}: |[a-z][a-z.-]{0,40}\d{1,6}: )"
)
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!local[_-])(?<!node[_-])(?:global)?rank[_=-]?(\d{1,7})(?!\d)", re.IGNORECASE)
_TORCHRUN_LOG = re.compile(r"attempt_\d+/(\d{1,3})/std(?:out|err)\.log")


def split_prefix(line: str) -> tuple[Speaker, str]:
    end = 0
    while end < 400 and (match := _PREFIX.match(line, end)):
        end = match.end()
    return (_speaker(line[:end]), line[end:]) if end else (NOBODY, line)


@lru_cache(maxsize=1 << 15)
def _speaker(prefix: str) -> Speaker:
    found: dict[str, str] = {}
    end = 0
    while match := _PREFIX.match(prefix, end):
        found.update((name, value) for name, value in match.groupdict().items() if value)
        end = match.end()
    found.setdefault("task", found.get("mpi", ""))
    found.setdefault("rank", found.get("worker", ""))
    rank, task, local, pid = (int(found[n]) if found.get(n) else None for n in ("rank", "task", "local_rank", "pid"))
    return Speaker(rank, task, local, found.get("ip") or found.get("pod") or found.get("host", ""), pid)


def speaker_of_file(file: str) -> Speaker:
    """The process that a file's path names, such as rank3.txt or torchrun's attempt_0/3/stderr.log."""
    if match := _TORCHRUN_LOG.search(file):
        return Speaker(local_rank=int(match[1]), host=file[: match.start()].rstrip("/").rpartition("/")[2])
    *_, folder, name = ["", *file.split("/")]
    ranks = _RANK_IN_NAME.findall(name)
    if not ranks and (match := _RANK_IN_NAME.fullmatch(folder)):
        ranks = [match[1]]
    return Speaker(rank=int(ranks[0])) if len(ranks) == 1 else NOBODY
