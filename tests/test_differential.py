"""A few of differential.py's random programs. docs/development.md says how to run hundreds."""

import subprocess
import sys
from dataclasses import replace

import pytest

from composing.outcome import Outcome, differences
from ranks import HANG_SECONDS, REPOSITORY

# Each with what version 0.1.0 did to it on Lightning 2.6.
SEEDS = {
    10: "a verdict on an exception that was caught",
    11: "a stale read of a logger's experiment",
    13: "a child that never ended",
    19: "a logger's copy that differed",
    36: "a hang after an exception that was caught",
    54: "a CSV file that lacked rows after save()",
}
STOCK = Outcome(statuses=[0, 0], notes=[["loss: 1"], ["loss: 2"]], files=["metrics.csv"], output="done")


def test_random_healthy_programs_end_as_in_stock():
    command = [sys.executable, REPOSITORY / "benchmarks" / "differential.py", *(f"--seed={seed}" for seed in SEEDS)]
    finished = subprocess.run([*command, "--verbose"], capture_output=True, encoding="utf-8", timeout=HANG_SECONDS)
    assert finished.stdout.splitlines()[-1:] == [f"{len(SEEDS)} same"], finished.stdout + finished.stderr


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"statuses": [0, None]}, "exit statuses [0, None]"),
        ({"notes": [["loss: 1"], ["loss: 2.5"]]}, "rank 1 saw"),
        ({"notes": [[], ["loss: 2"]]}, "rank 0 saw"),
        ({"files": ["metrics.csv", "report.json"]}, "report.json"),
        ({"output": "missing_rank (high confidence)"}, "confidence"),
        ({"left_a_process": True}, "outlived"),
    ],
)
def test_each_kind_of_harm_is_a_difference(change, told):
    assert differences(STOCK, STOCK) == []
    (found,) = differences(STOCK, replace(STOCK, **change))
    assert told in found
