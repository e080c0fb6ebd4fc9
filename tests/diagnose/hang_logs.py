"""Builders of synthetic logs in real formats, and ways to spoil a log as terminals, launchers and pasting do."""

import gzip
import json
import re
import textwrap
from pathlib import Path

from unstall.diagnose import Report, gather

HERE = Path(__file__).parent
SAMPLES = HERE / "samples"
ALL_CASES = sorted(path.stem for path in (HERE / "cases").glob("*.log"))
# The whole jobs among them, whose ranks can be renumbered and whose launcher can be swapped.
CASES = ["all_in_host_sync", "dataloader_stall", "healthy", "index_build", "missing_rank", "oom_first", "op_mismatch"]
CASES += ["same_op_network", "teardown_hang"]
ABORT = "[E ProcessGroupNCCL.cpp:495] To avoid data inconsistency, we are taking the entire process down.\n"
FINISHED = "`Trainer.fit` stopped: `max_steps=40` reached.\n"

LOOP = ["training_step (model.py:40)", "fit (pytorch_lightning/trainer/trainer.py:532)", "<module> (train.py:9)"]
SELF_LOG = ["__to_tensor (pytorch_lightning/core/module.py:619)", "log (pytorch_lightning/core/module.py:447)", *LOOP]
BARRIER = ["barrier (torch/distributed/distributed_c10d.py:3696)", *LOOP]
BACKWARD = ["backward (torch/autograd/__init__.py:251)", *LOOP]
LOADER = ["wait (threading.py:324)", "_try_get_data (torch/utils/data/dataloader.py:1132)", *LOOP[1:]]
C10D = "torch/distributed/distributed_c10d.py"


def case(name):
    """The text of a case, its kind and its suspects."""
    expected = json.loads((HERE / "cases" / f"{name}.expected.json").read_text())
    return (HERE / "cases" / f"{name}.log").read_text(encoding="utf-8"), expected["kind"], expected["suspect_ranks"]


def sample(name):
    return gzip.decompress((SAMPLES / f"{name}.gz").read_bytes()).decode()


def report_on(content):
    Path("input").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Report.of(gather(["input"]))


def outcome(report):
    return report.verdict.kind.value, report.suspect_ranks


def answer(content):
    return outcome(report_on(content))


def start(size):
    return "".join(f"Initializing distributed: GLOBAL_RANK: {r}, MEMBER: {r + 1}/{size}\n" for r in range(size))


def steps(first, last):
    return "".join(f"step={step} loss=2.5\n" for step in range(first, last))


def timeout(rank, sequence=9, operation="ALLREDUCE", size=8, within=None, group=None, old=False):
    """torch 2.1's line if `old`, torch 2.2's, or with a group also the status line of torch 2.6."""
    within = rank if within is None else within
    head = "[E ProcessGroupNCCL.cpp:475]" if old else f"[rank{rank}]:[E ProcessGroupNCCL.cpp:523]"
    text = (
        f"{head} [Rank {within}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={sequence}, "
        f"OpType={operation}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for {600010 + rank} "
        "milliseconds before timing out.\n"
    )
    if group is not None:
        text += (
            f"{head} [PG ID {min(group, 2)} PG GUID {group} Rank {within}]  failure detected by watchdog at work "
            f"sequence id: {sequence} PG status: last enqueued work: {sequence}, last completed work: {sequence - 1}\n"
        )
    return text


def timeouts(ranks, **fields):
    return "".join(timeout(rank, **fields) for rank in ranks)


def dump_signal(rank, enqueued):
    return (
        f"[rank{rank}]:[E1008 07:41:04.1896 ProcessGroupNCCL.cpp:1870] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] "
        "Received a dump signal due to a collective timeout from  rank 0 and we will try our best to dump the debug "
        f"info. Last enqueued NCCL work: {enqueued}, last completed NCCL work: {enqueued}.This is most likely caused\n"
    )


def traceback(error, prefix="", file="/job/model.py", function="training_step", code="work()"):
    lines = ["Traceback (most recent call last):", '  File "/job/train.py", line 9, in <module>', "    main()"]
    lines += [f'  File "{file}", line 77, in {function}', f"    {code}", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def py_spy(*stacks, state="active", titled=True):
    return "".join(
        f"### rank={rank}\n" * titled
        + f'Process {700 + rank}: python train.py\n\nThread {700 + rank} ({state}): "MainThread"\n'
        + "".join(f"    {frame}\n" for frame in frames)
        for rank, frames in enumerate(stacks)
    )


def fold(text, width):
    return "\n".join(line[at : at + width] for line in text.split("\n") for at in range(0, len(line) or 1, width))


def wrap_words(text, width):
    return "\n".join(part for line in text.split("\n") for part in textwrap.wrap(line, width) or [""])


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def relaunched(text, template):
    """Swaps srun's, mpirun's or Ray's prefix for another that also tells the processes apart."""
    numbers = {}

    def swap(match):
        number = match[1] or match[2] or numbers.setdefault(match[3], len(numbers))
        return template.format(int(number))

    return re.sub(r"(?m)^(?:(\d+): |\[1,(\d+)\]<std\w+>:|\x1b.*?pid=(\d+).*?\x1b\[0m )", swap, text)


def renumbered(text, new_rank):
    text = re.sub(r"MEMBER: (\d+)", lambda match: f"MEMBER: {new_rank[int(match[1]) - 1] + 1}", text)
    text = re.sub(r"tasks (\d+)-(\d+)", lambda m: "tasks " + ",".join(map(str, range(int(m[1]), int(m[2]) + 1))), text)
    text = re.sub(r"(?<=tasks )[\d,]+", lambda m: ",".join(str(new_rank[int(r)]) for r in m[0].split(",")), text)
    places = r"(?m)(^(?=\d+: )|\[1,|\[rank|[Rr]ank |rank=|GLOBAL_RANK: |local_rank: |rank      : )(\d+)"
    return re.sub(places, lambda match: f"{match[1]}{new_rank[int(match[2])]}", text)


def torchrun_report(rank, status=1, others=()):
    ended = "".join(f"Sending process {50 + other} closing signal SIGTERM\n" for other in others)
    return (
        f"{ended}failed (exitcode: {status}) local_rank: {rank} (pid: {50 + rank}) of binary: python\n"
        f"  rank      : {rank} (local_rank: {rank})\n  exitcode  : {status} (pid: {50 + rank})\n"
    )


def nccl_error(last):
    general = "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error."
    raised = traceback("torch.distributed.DistBackendError: NCCL error in: a.hpp:275", "[rank1]: ", C10D)
    return raised + prefixed(f"{general}\nLast error:\n{last}\n", "[rank1]: ")
