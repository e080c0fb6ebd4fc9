"""The cost benchmark measures what it says. Each part raises if the watchdog did not do the work that it times."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize("part", ["record_microseconds(pairs=2, calls=10)", "large_verdict()"])
def test_a_part_times_real_work(part, plain_environment):
    command = [sys.executable, "-c", f"import watchdog_cost; watchdog_cost.{part}"]
    done = subprocess.run(command, cwd=BENCHMARKS, env=plain_environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
