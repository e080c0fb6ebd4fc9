"""Run random healthy Lightning programs in stock and patched, and compare their outcomes and values.

nullgpu -- python benchmarks/differential.py --seed 0 --count 100

Exits with 1 if any differs, and with 2 if stock finishes none.
"""

import gc
import importlib
import multiprocessing
import os
import sys
import textwrap
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import click

import unstall

# Lightning and torch import these during a run. Each rank would pay for them again.
_IMPORTED_LATE = ("torch._dynamo",)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seed", "seeds", type=int, multiple=True, default=[0], help="The first program's. May be repeated.")
@click.option("--count", type=click.IntRange(1), default=1, help="Programs to run from each seed on.")
@click.option("--habit", "habits", multiple=True, metavar="NAME", help="Keep only these, to narrow a failure down.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="Programs to run at once on each side.")
@click.option("--verbose", is_flag=True, help="Print every program, and the end of a failing one's output.")
def main(seeds: tuple[int, ...], count: int, habits: tuple[str, ...], jobs: int, verbose: bool) -> None:
    if int(os.environ.get("NULLGPU_DEVICES", 0)) < 3:
        raise click.UsageError("the programs need three emulated GPUs. Put `nullgpu --` before the command.")
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

    from composing.launcher import launch
    from composing.outcome import differences
    from composing.program import HABITS, Program

    if any(patch.state != "off" for patch in unstall.status()):  # an installed hook has acted on those imports
        raise click.UsageError("the stock side needs a Python without the patches. Run `unstall revert` first.")
    for name in sorted(set(habits) - set(HABITS)):
        raise click.UsageError(f"{name!r} is no habit. The habits are: {', '.join(HABITS)}.")
    for name in _IMPORTED_LATE:
        importlib.import_module(name)
    gc.freeze()  # or a fork's first collection would copy every page

    chosen = [seed + offset for seed in seeds for offset in range(count)]
    tally: Counter[str] = Counter()
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(jobs, fork) as stock_side, ProcessPoolExecutor(jobs, fork, unstall.apply) as patched_side:
        outcomes = [side.map(launch, chosen, [habits] * len(chosen)) for side in (stock_side, patched_side)]
        for seed, stock, patched in zip(chosen, *outcomes, strict=True):
            if stock.is_healthy:
                found = differences(stock, patched)
                result, output = "DIFFERENT" if found else "same", patched.output
            else:
                result, found, output = "not healthy in stock", [stock.ending], stock.output
            tally[result] += 1
            click.echo(f"seed {seed}: {result}")
            if found or verbose:
                details = [str(Program.draw(seed, habits)), *found, *([output[-6000:]] if found and verbose else [])]
                click.echo(textwrap.indent("\n".join(details), "  "))
    click.echo(", ".join(f"{number} {result}" for result, number in sorted(tally.items())))
    if tally["DIFFERENT"]:
        sys.exit(1)
    sys.exit(0 if tally["same"] else 2)


if __name__ == "__main__":
    main()
