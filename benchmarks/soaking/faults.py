"""Faults for a soak to survive, or to fail on."""

import random
from collections.abc import Callable
from functools import partial

from injecting.faults import SlowDown, hang, kill, leak_a_megabyte
from injecting.injector import Injection, fail_at
from soaking.plan import Fault

ENDING = ("stall", "kill")
KINDS = (*ENDING, "leak", "slowdown")
SLOWDOWN_SECONDS = 0.005


def at_random(count: int, steps: int, seed: int) -> list[Fault]:
    """Stalls and kills in turn, one in each equal share of the run, each on a random rank at a random step."""
    generator, share = random.Random(seed), (steps - 1) // count
    return [
        Fault(ENDING[index % 2], index * share + generator.randint(1, share), generator.randrange(2**16), True)
        for index in range(count)
    ]


def declare(fault: Fault, ranks: int, announce: Callable[[Fault], None]) -> Injection:
    """For the injector. A stall or a kill is announced first, so that the samples tell it from a real one."""
    at_its_step = partial(fail_at, fault.rank % ranks, fault.step, place="batch_end")
    if fault.kind == "leak":
        return at_its_step(leak_a_megabyte, repeats=True)
    if fault.kind == "slowdown":
        return at_its_step(SlowDown(fault.step, SLOWDOWN_SECONDS), repeats=True)
    return at_its_step(lambda at: announce(fault), kill if fault.kind == "kill" else hang)
