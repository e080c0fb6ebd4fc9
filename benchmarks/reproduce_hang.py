"""Train a small TP=4 job on emulated GPUs through each candidate cause of the reported hang, stock and with unstall.

Stock should hang. With unstall, the job should not stall, or should be ended with the cause named, and then resume and
finish with an unbroken run's numbers. Exits with 1 if not.

The GPUs and the fabric are emulated, and the faults are injected. Whether a send goes through, and the warning when
it fails, come from the loaded libnccl's own code.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from freezing.candidates import CANDIDATES, RECEIVER, SENDER, SENDS, STUCK_RANK, Callbacks
from freezing.job import Job, JobFailed, Outcome, warm_server
from ib_connection import LIMIT, CannotProbe, build_fabric
from recovery import numbers, read_journal
from torch_with_nccl import overlay
from unstall.errors import UnstallError
from unstall.nccl import install, library

RANKS = 4
OLD_REQUIREMENT = "nvidia-nccl-cu12==2.18.3"
OVERRIDES = [
    *("trainer.max_steps=6", "trainer.val_check_interval=2", "exp_manager.resume_if_exists=true"),
    *("model.hidden_dropout=0", "model.attention_dropout=0"),  # NeMo 1.x does not save the random state
]
CHECKPOINT_STEP = 2  # the last before the fault
Server = Callable[[Job], Outcome]


@dataclass
class Reproduction:
    """Each method runs one job, prints what it did, and notes any check that fails."""

    root: Path
    fabric: Path
    sends_left: int
    stall_after: float
    unbroken: set[str] = field(default_factory=set)
    failed: bool = False

    def run_unbroken(self, server: Server) -> None:
        job = self._job("unbroken", None, {"UNSTALL": "off"})
        if any(server(job).statuses):
            raise job.failure("failed")
        self.unbroken = numbers(read_journal(job.folder, RANKS))

    def expect_a_hang(self, server: Server, title: str, candidate: str, **environment: str) -> None:
        print(f"{candidate}, {title}:")
        job = self._job(f"{candidate}, {title}", candidate, environment, should_hang=True)
        outcome = server(job)
        self._check(f"every rank stands still for {self.stall_after:g} s", outcome.statuses == [None] * RANKS)
        if candidate == "send_limit":
            self._check(f"sends stop at {LIMIT:,}", self._sends(job) == LIMIT)
        places = [" < ".join(map(str, stack[:2])) for stack in outcome.stacks]
        for place in dict.fromkeys(places):
            print(f"         ranks {[rank for rank in range(RANKS) if places[rank] == place]} in {place}")

    def expect_no_stall(self, server: Server) -> None:
        print("send_limit, unstall with the pin:")
        job = self._job("send_limit, pinned", "send_limit", {})
        self._check_the_end(job, server(job), starts=[0])
        self._check(f"passes the limit: {self._sends(job):,} sends", self._sends(job) > LIMIT + 1)

    def expect_a_recovery(self, server: Server, candidate: str) -> None:
        print(f"{candidate}, unstall:")
        name = f"{candidate}, watched"
        job = self._job(name, candidate, {"UNSTALL_STALL_AFTER": str(self.stall_after)})
        statuses = server(job).statuses
        self._check("the watchdog ends the job", None not in statuses and any(statuses))
        reports = job.reports()
        self._check("names the cause", len(reports) == 1 and names_the_cause(candidate, reports[0]))
        for report in reports:
            print(f"         {report['kind']}: {report['summary']}")
        again = self._job(name, None, {})  # as a launcher restarts it: the same command in the same folder
        self._check_the_end(again, server(again), starts=[0, CHECKPOINT_STEP])

    def _job(self, name: str, candidate: str | None, environment: dict[str, str], should_hang: bool = False) -> Job:
        folder = self.root / name.replace(", ", "-").replace(" ", "_")
        callbacks = Callbacks(candidate, folder, self.fabric, self.sends_left, keeps_a_journal=not should_hang)
        still_seconds = self.stall_after if should_hang else 5 * self.stall_after
        return Job(folder, RANKS, OVERRIDES, callbacks, still_seconds, environment)

    def _sends(self, job: Job) -> int:
        return int((job.folder / SENDS).read_text())

    def _check_the_end(self, job: Job, outcome: Outcome, starts: list[int]) -> None:
        journal = read_journal(job.folder, RANKS)
        found = [entry["step"] for entry in journal if entry["event"] == "start" and entry["rank"] == 0]
        self._check(f"starts from steps {starts} and finishes", found == starts and outcome.statuses == [0] * RANKS)
        self._check(
            "losses, samples, validations and weights are the unbroken run's", numbers(journal) == self.unbroken
        )

    def _check(self, title: str, passed: bool) -> None:
        print(f"  {'ok    ' if passed else 'FAILED'} {title}", flush=True)
        self.failed |= not passed


def names_the_cause(candidate: str, report: dict[str, Any]) -> bool:
    if candidate == "stuck_gpu":
        return report["kind"] == "gpu_stall" and report["suspect_ranks"] == [STUCK_RANK]
    blames_only_the_link = set(report["suspect_ranks"]) <= {SENDER, RECEIVER}
    return report["kind"] == "collective_stall" and blames_only_the_link and "Got completion from peer" in str(report)


def reproduce(reproduction: Reproduction, candidates: tuple[str, ...], old: Path | None, fixed: Path | None) -> None:
    root = reproduction.root
    if old is None:
        old = root / "old" / library.SONAME
        old.parent.mkdir()
        install.download(OLD_REQUIREMENT, old)
    paths = [str(overlay(root / "site", library.locate(old))), os.environ.get("PYTHONPATH")]
    with_old_nccl = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "UNSTALL_NCCL": "off"}
    # The script refuses this NCCL on several nodes.
    with warm_server(with_old_nccl | {"UNSTALL_ALLOW_DEFECTIVE_NCCL": "1"}) as server:
        reproduction.run_unbroken(server)
        for candidate in candidates:
            reproduction.expect_a_hang(server, "stock", candidate, UNSTALL="off")
            if candidate == "send_limit":
                reproduction.expect_a_hang(server, "patches alone", candidate, UNSTALL_ON_STALL="report")
            else:
                reproduction.expect_a_recovery(server, candidate)
    if "send_limit" in candidates:
        pin = [sys.executable, "-m", "unstall.cli.nccl", "pin", "--into", str(root / "pin")]
        source = ["--from", str(fixed)] if fixed else []
        if subprocess.run([*pin, *source], env=os.environ | with_old_nccl, stdout=subprocess.PIPE).returncode:
            sys.exit("The pin failed.")
        with warm_server(with_old_nccl | {"UNSTALL_NCCL": str(root / "pin")}) as server:
            reproduction.expect_no_stall(server)


@click.command(help=__doc__)
@click.argument("candidates", nargs=-1, type=click.Choice(CANDIDATES))
@click.option(
    "--old", type=Path, metavar="LIB", help=f"The libnccl that torch comes with. [default: {OLD_REQUIREMENT}]"
)
@click.option("--fixed", type=Path, metavar="LIB", help="The libnccl or wheel to pin. [default: what the pin fetches]")
@click.option("--sends-left", type=click.IntRange(0), default=10, show_default=True, help="As step 4 starts.")
@click.option("--stall-after", type=click.FloatRange(1), default=20.0, show_default=True, help="Seconds with no move.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Keep each job's log and report here.")
def main(
    candidates: tuple[str, ...],
    old: Path | None,
    fixed: Path | None,
    sends_left: int,
    stall_after: float,
    out: Path | None,
) -> None:
    with tempfile.TemporaryDirectory() as spare:
        if out:
            out.mkdir(parents=True, exist_ok=True)
        root = Path(tempfile.mkdtemp(dir=out or spare)).resolve()
        try:
            reproduction = Reproduction(root, build_fabric(root), sends_left, stall_after)
            reproduce(reproduction, candidates or CANDIDATES, old, fixed)
        except (CannotProbe, JobFailed, UnstallError) as error:
            raise click.ClickException(str(error)) from None
    sys.exit(1 if reproduction.failed else 0)


if __name__ == "__main__":
    main()
