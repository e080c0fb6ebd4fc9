"""gpu_check.py's parts. Each returns its figures, with `passed`."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from nullgpu import NullGpuError, build
from paired import jobs, machine, measure, meters, targets, turns, watchdog_checks
from paired.spread import compare

FORMAT = 1
LIMIT_SECONDS = 465  # leaves time to start, and to end what is running, within eight minutes
SECONDS_A_TURN, SECONDS_A_LENGTH = 0.5, 20
Result = dict[str, Any]


class OutOfTime(Exception):
    pass


def run_all(out: Path, pytest_arguments: list[str]) -> bool:
    parts: dict[str, Callable[[], Result]] = {
        "tests": partial(run_tests, out, pytest_arguments),
        "waits": compare_waits,
        "marks": watchdog_checks.time_marks,
        "two_ranks": watchdog_checks.try_two_ranks,
        "timings": time_three_lengths,
    }
    result: Result = {"format": FORMAT, "emulated": machine.emulated(), "passed": False}
    start, saved = time.monotonic(), out / "gpu-check.json"
    saved.write_text(json.dumps(result))
    if not machine.emulated():
        signal.signal(signal.SIGALRM, _give_up)
        signal.alarm(LIMIT_SECONDS)
    for name, part in parts.items():
        print(f"\n== {name}{', on an EMULATED GPU' if machine.emulated() else ''}", flush=True)
        try:
            result[name] = part()
        except (turns.JobFailed, OutOfTime) as error:
            print(error)
            result[name] = {"passed": False, "error": str(error).splitlines()[-1]}
            if isinstance(error, OutOfTime):
                break
        saved.write_text(json.dumps(result, indent=1) + "\n")
    signal.alarm(0)
    failed = [name for name in parts if not result.get(name, {}).get("passed")]
    result |= machine.describe() | {"passed": not failed, "seconds": round(time.monotonic() - start)}
    saved.write_text(json.dumps(result, indent=1) + "\n")
    verdict = f"FAILED ({', '.join(failed)})" if failed else "passed"
    where = "an emulated GPU, which settles nothing about a real one" if machine.emulated() else result["gpu"]
    print(f"\ngpu-check {verdict} in {result['seconds']} s on {where}. Figures: {saved}")
    return not failed


def _give_up(*args: Any) -> None:
    raise OutOfTime(f"Stopped after {LIMIT_SECONDS} s. The figures so far are saved.")


def run_tests(out: Path, arguments: list[str]) -> Result:
    report = out / "gpu-check-tests.xml"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "--real-gpu", "-m", "portable", f"--junitxml={report}", *arguments]
    no_plugins = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # a borrowed machine may have any
    code = subprocess.run(command, cwd=jobs.TRAIN.parent, env=no_plugins).returncode
    suite = ElementTree.parse(report).getroot()[0].attrib if report.exists() else {}
    return {"passed": code == 0, **{key: int(suite.get(key, 0)) for key in ("tests", "failures", "errors", "skipped")}}


def count_waits(meter: Any) -> dict[str, dict[str, float]]:
    with turns.both_sides(jobs.lightning_gpt(1)) as sides:
        return {side: job.run(partial(meter, measure.COUNTED_STEPS))[0] for side, job in sides.items()}


def compare_waits() -> Result:
    """The same job's waits, as torch reports them on the device and as nullgpu counts them."""
    counts = {"device": count_waits(meters.syncs_seen_by_torch)}
    result: Result = {"passed": bool(counts["device"]["stock"]) and not counts["device"]["patched"], "counts": counts}
    try:
        build.library_path()
    except NullGpuError as error:
        result["not_compared"] = str(error)
        print(f"NOT COMPARED with nullgpu, which cannot be built here: {error}")
    else:
        counts["nullgpu"] = _count_waits_under_nullgpu()
        result["passed"] &= counts["nullgpu"] == counts["device"]
    for side in turns.SIDES:
        print(f"{side}, waits a step:", _by_counter({name: sum(each[side].values()) for name, each in counts.items()}))
        for site in sorted({site for each in counts.values() for site in each[side]}):
            print(f"  {site}:", _by_counter({name: each[side].get(site, 0) for name, each in counts.items()}))
    return result


def _by_counter(counts: dict[str, float]) -> str:
    return ", ".join(f"{name} {count:g}" for name, count in counts.items())


def _count_waits_under_nullgpu() -> dict[str, dict[str, float]]:
    command = [sys.executable, "-m", "nullgpu", "--devices=1", "--", sys.executable, "-m", __name__]
    any_device = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    run = subprocess.run(command, env=any_device, capture_output=True, text=True, errors="replace")
    if run.returncode:
        raise turns.JobFailed(f"{run.stderr[-4000:]}\nThe job failed under nullgpu.")
    return json.loads(run.stdout.splitlines()[-1])


def three_shapes() -> dict[str, jobs.Shape]:
    if machine.emulated():
        return {name: replace(jobs.TINY, layers=layers) for name, layers in (("short", 1), ("medium", 2), ("long", 4))}
    # By estimate, the larger model takes 3 GB and 0.6 GB a sequence. Both jobs must fit, with room to spare.
    most = max(2, int((0.3 * torch.cuda.get_device_properties(0).total_memory / 1e9 - 3) / 0.6))
    large = jobs.Shape(layers=12, width=1024, tokens=1024, sequences=most, vocabulary=8192)
    small = jobs.Shape(layers=4, width=256, tokens=256, sequences=4, vocabulary=8192)
    return {"short": small, "medium": replace(large, sequences=max(1, most // 3)), "long": large}


def time_three_lengths() -> Result:
    """It has no target: it passes if every job runs."""
    result: Result = {"passed": True}
    table = []
    for length, shape in three_shapes().items():
        with turns.both_sides(jobs.lightning_gpt(1, shape)) as sides:
            step = max(measure.time_steps(sides, 1)["wall"][0])
            steps = max(2, round(SECONDS_A_TURN / step))
            pairs = 3 if machine.emulated() else max(3, round(SECONDS_A_LENGTH / (2 * (steps + 1) * step)))
            timing = compare([measure.time_steps(sides, pairs, steps)["wall"]])
        result[length] = {"shape": asdict(shape), "steps_a_turn": steps, "step_seconds": asdict(timing)}
        table.append(targets.Row(f"Wall time of a {length} step, ms", *targets.cells(timing, 1e3)))
    print(targets.as_text(table))
    print("In brackets: quartiles, and for a ratio its 95% confidence interval within one launch.")
    if machine.emulated():
        print("These are the emulator's own times, on tiny models. They say nothing about a GPU.")
    return result


if __name__ == "__main__":
    print(json.dumps(count_waits(meters.syncs_seen_by_nullgpu)))
