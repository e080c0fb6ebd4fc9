"""Take each of throughput.py's figures from a pair of running jobs."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from paired import meters
from paired.collectives import collectives
from paired.spread import Pair, Spread, quartiles
from paired.turns import RunningJob, Steps, alternate

Sides = dict[str, RunningJob]
COUNTED_STEPS = 10  # a job that logs every tenth step does so once
STEPS_A_TURN = 4
LOG_CALLS_A_TURN = 15
_DWARFS_THE_HOST = 1000.0  # seconds a kernel


@dataclass(frozen=True)
class BusyShare:
    share: float
    """Over all steps, on the rank with the most work. It idles whenever its own host or a peer's is late."""
    turns: Spread
    mean_of_ranks: float
    """The others also idle while they wait for that rank's extra kernels."""
    device_over_host: float
    """What the ratio came to in these steps."""
    step_seconds: float


def count_syncs(sides: Sides) -> dict[str, list[dict[str, float]]]:
    return alternate(sides, partial(meters.syncs, COUNTED_STEPS), 1)[0]


def count_collectives(sides: Sides) -> dict[str, list[dict[str, dict[str, float]]]]:
    return alternate(sides, partial(collectives, COUNTED_STEPS), 1)[0]


def time_steps(sides: Sides, pairs: int, steps: int = STEPS_A_TURN) -> dict[str, list[Pair]]:
    return _pairs_by_key(alternate(sides, partial(meters.step_time, steps), pairs))


def time_marks(sides: Sides, pairs: int) -> list[Pair]:
    """A patched step's CPU time without the device marks and with them, in neighbouring turns of the same processes.

    Each is a multiple of stock's in that turn, which takes out the machine's drift.
    """

    def over_stock(step_time: Callable[..., Steps]) -> float:
        turns = alternate(sides, partial(step_time, STEPS_A_TURN), 1)
        stock, patched = _pairs_by_key(turns)["cpu"][0]
        return patched / stock

    return [(over_stock(meters.step_time_without_marks), over_stock(meters.step_time)) for _ in range(pairs)]


def time_log_calls(sides: Sides, pairs: int) -> dict[str, list[Pair]]:
    """It leaves keys behind that every later step would log. The first turn, which makes them, is left out."""
    return _pairs_by_key(alternate(sides, partial(meters.log_cost, LOG_CALLS_A_TURN), 1 + pairs)[1:])


def kernels_a_step(sides: Sides) -> float:
    """In stock, with kernels that overlap counted once. It moves both jobs to the CPU clock, for good."""
    alternate(sides, meters.use_cpu_clock, 1)
    ranks = sides["stock"].run(partial(meters.busy_time, _DWARFS_THE_HOST, 2))
    return max(rank["busy"] for rank in ranks) / _DWARFS_THE_HOST


def busy_share(sides: Sides, multiple: float, kernels: float, pairs: int) -> dict[str, BusyShare]:
    """With device work of `multiple` times stock's host time. That drifts, so each turn goes by the one before."""
    host, turns = time_steps(sides, 1)["cpu"][0][0], []
    for _ in range(pairs):
        turns += alternate(sides, partial(meters.busy_time, multiple * host / kernels, STEPS_A_TURN), 1)
        host = _mean(turns[-1]["stock"], "cpu")
    found = {}
    for side in sides:
        ranks = list(zip(*(turn[side] for turn in turns), strict=True))
        busiest = max(ranks, key=lambda rank: _mean(rank, "busy"))
        found[side] = BusyShare(
            share=_share(busiest),
            turns=quartiles([_share([turn]) for turn in busiest]),
            mean_of_ranks=statistics.fmean(map(_share, ranks)),
            device_over_host=_mean(busiest, "busy") / statistics.fmean(_mean(rank, "cpu") for rank in ranks),
            step_seconds=_mean(busiest, "elapsed"),
        )
    return found


def _pairs_by_key(turns: Sequence[dict[str, list[Any]]]) -> dict[str, list[Pair]]:
    pairs = defaultdict(list)
    for turn in turns:
        for key in turn["stock"][0]:
            pairs[key].append((_mean(turn["stock"], key), _mean(turn["patched"], key)))
    return pairs


def _share(results: Sequence[dict[str, float]]) -> float:
    return _mean(results, "busy") / _mean(results, "elapsed")


def _mean(results: Sequence[dict[str, float]], key: str) -> float:
    return statistics.fmean(result[key] for result in results)
