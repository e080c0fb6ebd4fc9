"""The benchmarks' files of version 0.1.0, and its pin folder: today's commands read them whole and keep their keys."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import fake_nccl
from ranks import REPOSITORY
from released import SAMPLES, lost_keys, run, sample

BENCHMARKS = REPOSITORY / "benchmarks"


def test_a_stored_soaks_samples_give_the_same_result(plain_environment):
    pytest.importorskip("matplotlib")
    shutil.copytree(SAMPLES / "soak" / "samples", "soak/samples")
    finished = run(plain_environment, "python", BENCHMARKS / "soak.py", "--judge", "--out", "soak")
    assert (finished.returncode, "Failed (leak): 48 steps" in finished.stdout) == (1, True), finished.stderr
    stored, judged = sample("soak/soak.json"), json.loads(Path("soak/soak.json").read_text())
    assert lost_keys(stored, judged) == []
    assert changed_values(stored, judged) == {}


def changed_values(stored, current, path=""):
    if not isinstance(stored, dict):
        return {} if stored == current else {path: (stored, current)}
    parts = [changed_values(value, current[key], f"{path}.{key}") for key, value in stored.items()]
    return {where: values for part in parts for where, values in part.items()}


def without_call_sites(figures):
    """A call site is a key, but it is data: it changes with the libraries' lines."""
    if isinstance(figures, list):
        return [without_call_sites(item) for item in figures]
    if isinstance(figures, dict):
        return {key: without_call_sites(value) for key, value in figures.items() if ".py:" not in key}
    return figures


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("throughput", ["throughput.py", "--no-nemo", "--ranks=1", "--launches=1", "--pairs=2", "--curve", "--out=."]),
        ("gpu-check", ["gpu_check.py", "tests/patches/test_run_ahead.py"]),
    ],
    ids=["throughput", "gpu_check"],
)
def test_a_benchmark_writes_every_key_that_it_wrote(plain_environment, tmp_path, name, arguments):
    """No command reads these two files back, so their readers are users' scripts."""
    script, *options = arguments
    command = ["--", sys.executable, BENCHMARKS / script, *options]
    finished = run(plain_environment, "nullgpu", *command, OUT=tmp_path)
    assert finished.returncode in (0, 1), finished.stderr  # 1 is a missed target, which a busy machine can cause
    stored, written = sample(f"{name}.json"), json.loads(Path(f"{name}.json").read_text())
    assert (written["format"], "torch" in written["versions"]) == (1, True)
    assert lost_keys(without_call_sites(stored), written, free=["versions"]) == []


def test_a_pin_has_the_stored_layout_and_unpin_removes_it(plain_environment, tmp_path):
    """The library has to suit this torch, so the sample is the list of the files that `pin` put under the prefix."""
    prefix, stored = tmp_path / "prefix", (SAMPLES / "pin_folder.txt").read_text().splitlines()

    def files_after(*arguments):
        finished = fake_nccl.command(plain_environment, "nccl", *arguments, prefix=prefix)
        assert finished.returncode == 0, finished.stderr
        return [str(path.relative_to(prefix)) for path in prefix.rglob("*") if path.is_file()]

    assert files_after("pin", "--from", fake_nccl.libnccl(tmp_path / "new", fake_nccl.NEWER)) == stored
    assert files_after("unpin") == []
