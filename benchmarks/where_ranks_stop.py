"""Inject each candidate for the reported hang at each collective of a stock NeMo 1.21 step, and see where ranks stop.

    PYTHONPATH=/path/to/apex python benchmarks/where_ranks_stop.py [--fault NAME]... [--place NAME]... [OVERRIDE]...

The job has eight ranks at TP=4, apex's own distributed Adam, and overlap off. The GPUs are emulated, and the way in
which a ring is cut is our model of NCCL. With --watched, it exits with 1 if a verdict is wrong or missing.
"""

import importlib.util
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

from freezing.job import STRUCK, Frame, Job, JobFailed, Outcome, warm_server
from injecting.collective_places import COLLECTIVE_PLACES
from injecting.injector import EVERY_RANK, fail_at

RANKS = 8  # tensor groups 0-3 and 4-7, one on each node; data groups (0, 4), (1, 5) and so on
STEP = 2
GRACE_SECONDS = 2  # after which a host leaves a collective whose peers have stopped elsewhere
WATCHDOG_SECONDS = 8
OVERRIDES = [
    *("model.optim.name=distributed_fused_adam", "+model.optim.contiguous_grad_buffer=true"),
    *("+model.optim.overlap_grad_sync=false", "+model.optim.overlap_param_sync=false"),
    *("+model.optim.bucket_cap_mb=0.01", "trainer.max_steps=8"),
]
FAULTS = ("stuck_kernel", "dead_link", "send_limit")
IN_TENSOR_GROUPS = ("forward_all_gather", "backward_reduce_scatter", "layer_norm_all_reduce")
IN_DATA_GROUPS = ("loss_all_reduce", "gradient_reduce_scatter", "parameter_all_gather")
# Before or in the loss's broadcast, which goes 7, 0, 1, ... 6, it matters which rank a fault strikes.
STRUCK_RANKS = {"backward_reduce_scatter": (1, 5), "loss_broadcast": (0, 2, 4, 7)}
IN_LOG, IN_TIMER = "self.log", "timer"


@dataclass(frozen=True)
class Trial:
    fault: str
    place: str
    rank: int | None
    """Whose kernel sticks, or into which the link dies. The send limit strikes every data group at once."""

    @property
    def group(self) -> list[int]:
        """The ranks whose collective it strikes."""
        if self.rank is not None and self.place in IN_TENSOR_GROUPS:
            return [rank for rank in range(RANKS) if rank // 4 == self.rank // 4]
        if self.rank is not None and self.place in IN_DATA_GROUPS:
            return [rank for rank in range(RANKS) if rank % 4 == self.rank % 4]
        return list(range(RANKS))


def trials(faults: tuple[str, ...], places: tuple[str, ...]) -> list[Trial]:
    chosen = []
    for fault in faults:
        for place in places:
            if fault != "send_limit":
                chosen += [Trial(fault, place, rank) for rank in STRUCK_RANKS.get(place, (1,))]
            elif place in IN_DATA_GROUPS:
                chosen.append(Trial(fault, place, EVERY_RANK))
    return chosen


def callbacks(trial: Trial, folder: Path) -> list[Any]:
    import nullgpu
    from injecting import torch_faults
    from injecting.callback import InjectingCallback

    fault = {
        "stuck_kernel": torch_faults.wedge_a_kernel,
        "dead_link": torch_faults.cut_the_next_ring,
        "send_limit": torch_faults.wedge_the_next_collective,
    }[trial.fault]
    prepare = fail_at(EVERY_RANK, STEP, torch_faults.use_rings, lambda at: nullgpu.set_grace(GRACE_SECONDS))
    strike = fail_at(trial.rank, STEP, fault, lambda at: (folder / STRUCK).touch(), place=trial.place)
    return [InjectingCallback(prepare, strike)]


def name_of(stack: list[Frame]) -> str:
    if stack[0].function == "__to_tensor":
        return IN_LOG
    if any(frame.file.endswith("nemo/utils/timers.py") for frame in stack):
        return IN_TIMER
    return str(next(frame for frame in stack if "/torch/" not in frame.file))


def where(job: Job, outcome: Outcome) -> str:
    if outcome.statuses != [None] * RANKS:
        raise job.failure(f"did not hang: its ranks' statuses are {outcome.statuses}")
    places = [name_of(stack) for stack in outcome.stacks]
    in_log, in_timer = places.count(IN_LOG), places.count(IN_TIMER)
    others = [f"{places.count(place)} in {place}" for place in dict.fromkeys(places) if place not in (IN_LOG, IN_TIMER)]
    as_reported = in_log > in_timer > 0 and not others
    return f"{in_log} | {in_timer} | {', '.join(others)} | {'**yes**' if as_reported else 'no'}"


def is_right(trial: Trial, report: dict[str, Any]) -> bool:
    if trial.fault == "stuck_kernel":
        return report["kind"] == "gpu_stall" and report["suspect_ranks"] == [trial.rank]
    names_the_group = report["kind"] == "collective_stall" and report["stalled_ranks"] == trial.group
    return names_the_group and not report["suspect_ranks"]


def verdicts(reports: list[dict[str, Any]]) -> str:
    return " and ".join(
        f"{report['kind']}, suspects {report['suspect_ranks']}, stalled {report.get('stalled_ranks')}"
        for report in reports
    )


def tabulate(chosen: list[Trial], overrides: tuple[str, ...], watched: bool, root: Path) -> bool:
    """Returns whether no verdict was wrong or missing."""
    findings = ["Verdict", "Right"] if watched else ["`self.log`", "Timer", "Elsewhere", "As reported"]
    columns, all_are_right = ["Fault", "At", "Rank", *findings], True
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    environment = {"UNSTALL_STALL_AFTER": str(WATCHDOG_SECONDS)} if watched else {"UNSTALL": "off"}
    still_seconds = 5 * WATCHDOG_SECONDS if watched else GRACE_SECONDS + 1
    with warm_server(environment) as run:
        for trial in chosen:
            rank = "all" if trial.rank is EVERY_RANK else trial.rank
            folder = root / f"{trial.fault}-{trial.place}-{rank}"
            job = Job(folder, RANKS, [*OVERRIDES, *overrides], partial(callbacks, trial, folder), still_seconds)
            outcome = run(job)
            if watched:
                reports = job.reports()
                right = bool(reports) and all(is_right(trial, report) for report in reports)
                found = f"{verdicts(reports) or 'none'} | {'yes' if right else '**no**'}"
                all_are_right &= right
            else:
                found = where(job, outcome)
            print(f"| {trial.fault} | {trial.place} | {rank} | {found} |", flush=True)
    return all_are_right


@click.command(help=__doc__)
@click.argument("overrides", nargs=-1)
@click.option("--fault", "faults", multiple=True, type=click.Choice(FAULTS), default=FAULTS)
@click.option(
    "--place", "places", multiple=True, type=click.Choice(list(COLLECTIVE_PLACES)), default=[*COLLECTIVE_PLACES]
)
@click.option("--watched", is_flag=True, help="Turn unstall on, and list its verdicts instead.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Keep each job's log and stacks here.")
def main(
    overrides: tuple[str, ...], faults: tuple[str, ...], places: tuple[str, ...], watched: bool, out: Path | None
) -> None:
    apex = importlib.util.find_spec("apex")
    if apex is None or "standins" in str(apex.origin):
        raise click.ClickException("Put NVIDIA's apex source, at tag 23.09, on PYTHONPATH. PyPI's apex is unrelated.")
    chosen = trials(faults, tuple(place for place in places if not (watched and place == "preemption_broadcast")))
    if not chosen:
        raise click.UsageError(
            "No such trial: the send limit strikes only in data groups, and with unstall a vote replaces the "
            "preemption broadcast."
        )
    with tempfile.TemporaryDirectory() as spare:
        if out:
            out.mkdir(parents=True, exist_ok=True)
        try:
            passed = tabulate(chosen, overrides, watched, Path(tempfile.mkdtemp(dir=out or spare)).resolve())
        except JobFailed as error:
            raise click.ClickException(str(error)) from None
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
