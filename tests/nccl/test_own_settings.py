"""Nothing of ours is silently off: not a misspelt variable, a lost hook, a bad report folder or a defective NCCL."""

import importlib.metadata
import json
import re
import sys
from pathlib import Path

import click
import pytest
from packaging.version import Version

import fake_nccl
import unstall
from ranks import REPOSITORY, join_world, launch
from unstall import settings
from unstall.doctor import own_settings
from unstall.fixes.torch import nccl_warning
from unstall.nccl.library import Nccl

PACKAGE = REPOSITORY / "patches" / "unstall"


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("UNSTALL_ON_STAL", "UNSTALL_ON_STALL"),
        ("UNSTALL_REPORTS_DIRECTORY", "UNSTALL_REPORT_DIR"),
        ("UNSTALL_LIMIT", "UNSTALL_LIMITS"),
        ("unstall_skip", "UNSTALL_SKIP"),
        ("unstall", "UNSTALL"),
    ],
)
def test_a_misspelt_variable_gets_one_warning(monkeypatch, capsys, name, meant):
    monkeypatch.setattr("unstall.doctor.finding._said", set())
    monkeypatch.setenv(name, "1")
    unstall.apply()
    unstall.apply()
    assert capsys.readouterr().err.count(f"{name} is not a setting, and has no effect. Did you mean {meant}?") == 1


def test_every_variable_in_the_source_and_the_manual_is_known(monkeypatch):
    files = [*PACKAGE.rglob("*.py"), *REPOSITORY.glob("docs/*.md"), *REPOSITORY.glob("train/*.s*")]
    names = {name for file in files for name in re.findall(r"UNSTALL_[A-Z_]+", file.read_text(encoding="utf-8"))}
    for name in names - {"UNSTALL_NAME"}:
        monkeypatch.setenv(name, "1")
    assert settings.unknown_variables() == {}


def test_a_checkout_that_is_not_installed_tells_its_version(plain_environment, tmp_path):
    (tmp_path / "click").symlink_to(Path(click.__file__).parent)
    result = fake_nccl.python(plain_environment, "-S", PACKAGE, "--version", PYTHONPATH=tmp_path)
    assert result.stdout == f"unstall, version {importlib.metadata.version('unstall')}\n", result.stderr


def report(environment, *arguments, **variables):
    result = fake_nccl.python(environment, PACKAGE, *arguments, "doctor", "--json", **variables)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    return found, {finding["id"] for finding in found["findings"]}


def test_the_doctor_tells_a_lost_hook_from_one_in_force(plain_environment, tmp_path):
    """The image's PYTHONPATH has replaced the user's. Our command adds to it, from a bare checkout."""
    pin = fake_nccl.libnccl(tmp_path / "pin", fake_nccl.NEWER)
    image = plain_environment | {"PYTHONPATH": "/opt/launcher", "UNSTALL_NCCL": str(pin), "UNSTALL_ON_STAL": "exit"}
    lost, findings = report(image)
    assert (lost["switched_on_by"], {"not_switched_on", "unknown_setting"} <= findings) == (None, True)

    armed, findings = report(image, "run", "--on-stall=exit", "--report-dir=here", "--", sys.executable, PACKAGE)
    assert (armed["switched_on_by"], armed["nccl"]["pinned"]) == ("PYTHONPATH", True)
    assert "not_switched_on" not in findings
    assert armed["watchdog"]["report_dir"] == f"{tmp_path}/here"
    assert "on_stall=exit" in armed["watchdog"]["action"]


@pytest.mark.parametrize(
    ("variables", "keys", "message"),
    [
        ({"UNSTALL_ON_STALL": "quit"}, "{}", "UNSTALL_ON_STALL is 'quit'"),
        ({"UNSTALL_TEARDOWN_SECONDS": "soon"}, "{}", "UNSTALL_TEARDOWN_SECONDS is 'soon'"),
        ({}, "{on_stal: exit}", "unstall.on_stal is not a setting"),
        ({}, "{exit_after: soon}", "exit_after is 'soon'"),
    ],
)
def test_the_doctor_refuses_a_setting_that_the_job_would(plain_environment, variables, keys, message):
    Path("job.yaml").write_text(f"trainer: {{}}\nunstall: {keys}")
    result = fake_nccl.command(plain_environment, "doctor", "--config", "job.yaml", **variables)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("folder", "is_multi_node", "problem"),
    [("new/reports", False, None), ("/proc/reports", False, "cannot be written"), ("/dev/shm/r", True, "local to")],
)
def test_the_report_folder(folder, is_multi_node, problem):
    finding = own_settings.report_folder(folder, is_multi_node)
    assert problem in finding.what if problem else finding is None
    assert not Path(folder).exists()


def join_on(rank, version):
    nccl_warning.nccl_in_use = lambda build: Nccl(Version(version), Path())
    unstall.apply()
    join_world(rank)


@pytest.mark.parametrize(("version", "warnings"), [("2.18.3", [1, 0]), ("2.21.5", [0, 0])])
def test_a_job_on_a_defective_nccl_is_warned_once_a_node_and_goes_on(version, warnings):
    outcomes = launch(join_on, 2, version)
    warning = re.compile(r"unstall: warning \[send_limit\]: This job runs on NCCL 2.18.3.*\n.*\n +Fix: .*nccl pin\n")
    assert [len(warning.findall(outcome.output)) for outcome in outcomes] == warnings
    assert [outcome.exit_code for outcome in outcomes] == [0, 0]
