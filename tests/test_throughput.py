"""benchmarks/throughput.py and gpu_check.py. No test here depends on a speed."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from paired import device_checks, targets
from paired.measure import BusyShare
from paired.spread import Spread, compare
from ranks import REPOSITORY


def run(script, *arguments, environment=os.environ, flags=()):
    command = [sys.executable, *flags, REPOSITORY / "benchmarks" / script, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")


@pytest.mark.slow
def test_a_sync_that_is_left_in_fails_the_benchmark():
    short = ["--no-nemo", "--ranks=1", "--launches=1", "--pairs=2", "--curve", "--out=."]
    finished = run("throughput.py", *short, environment=os.environ | {"UNSTALL_SKIP": "log_upload"})
    assert finished.returncode == 1, finished.stderr
    result = json.loads(Path("throughput.json").read_text())
    assert (result["emulated"], result["missed"][0]) == (True, "Implicit syncs a step")
    ((site, count),) = result["syncs"]["patched"][0].items()
    assert ("core/module.py" in site, count) == (True, 3)
    assert list(result["collectives"]["patched"][0]["logging or control"].values()) == [1, 1]
    assert 0 < result["simulated_busy_share"]["1.5"]["stock"]["share"] < 1


def costing(ratio):
    return compare([[(1, ratio), (2, 2 * ratio)]])


def busy(share):
    return {1.5: dict.fromkeys(("stock", "patched"), BusyShare(share, Spread(1, 1, 1), 1, 1.5, 1))}


def control_collectives(stock, patched):
    return {"stock": [{"logging or control": {"a": stock}}], "patched": [{"logging or control": {"a": patched}}]}


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, []),
        ({"syncs": {"stock": [{"a": 9}], "patched": [{}, {"a": 0.1}]}}, ["Implicit"]),
        ({"collectives": control_collectives(3, 3)}, ["Logging"]),
        ({"step_seconds": {"cpu": costing(1.001)}}, ["Host"]),
        ({"log_seconds": {"number": costing(0.5), "sync_dist": costing(1.001)}}, ["One"]),
        ({"marks_ratio": Spread(1.01, 1, 1.02)}, []),
        ({"marks_ratio": Spread(1.011, 1, 1.02)}, ["Device"]),
        ({"simulated_busy_share": busy(0.989)}, ["Simulated"]),
    ],
)
def test_each_target_can_be_missed(change, missed):
    syncs = {"stock": [{"a": 9}], "patched": [{}]}
    good = targets.Figures(syncs, control_collectives(3, 2), {"cpu": costing(1)}, {"number": costing(1)}, busy(0.99))
    assert [row.measure.split()[0] for row in targets.rows(replace(good, **change)) if not row.met] == missed


def test_the_interval_covers_the_true_ratio_and_widens_when_launches_differ():
    noise = random.Random(1).gauss

    def ratio(luck):
        return compare([[(1, 0.97 + bias + noise(0, 0.01)) for _ in range(10)] for bias in luck]).ratio

    steady, lucky = ratio([0] * 6), ratio([-0.05, -0.03, -0.01, 0.01, 0.03, 0.05])
    assert lucky.low < 0.95 < steady.low < 0.97 < steady.high < 0.99 < lucky.high


@pytest.mark.slow
def test_with_no_gpu_each_command_says_what_to_do(plain_environment):
    hidden = plain_environment | {"CUDA_VISIBLE_DEVICES": ""}
    for script, advice in (("throughput.py", "finds 0. Lower --ranks"), ("gpu_check.py", "nullgpu -- make gpu-check")):
        finished = run(script, environment=hidden)
        assert (finished.returncode, advice in finished.stderr) == (2, True), finished.stderr


def test_gpu_check_names_what_the_python_lacks():
    finished = run("gpu_check.py", flags=["-I", "-S"])
    assert finished.returncode == 2
    assert "lacks torch, lightning or pytorch_lightning, pytest" in finished.stderr


@pytest.mark.parametrize(
    ("on_device", "emulated", "passed"),
    [(({"a": 2}, {}), ({"a": 2}, {}), True), (({"a": 2}, {}), ({"a": 1}, {}), False), (({}, {}), ({}, {}), False)],
)
def test_gpu_check_fails_if_the_waits_differ_or_none_is_seen(monkeypatch, on_device, emulated, passed):
    for counter, (stock, patched) in (("count_waits", on_device), ("_count_waits_under_nullgpu", emulated)):
        counts = {"stock": stock, "patched": patched}
        monkeypatch.setattr(device_checks, counter, lambda *_, counts=counts: counts)
    assert device_checks.compare_waits()["passed"] == passed
