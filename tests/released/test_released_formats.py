"""Files that version 0.1.0 wrote are still read, and what is written today keeps their keys."""

import json
import shutil
import site
import subprocess
import venv

import pytest

import fake_nccl
from ranks import launch
from released import SAMPLES, STATE_AFTER_A_TRIGGER, lost_keys, run, sample, stalled_job
from unstall.diagnose import Report, gather

REPORT_FOLDERS = sorted(SAMPLES.glob("reports/*"))


@pytest.mark.parametrize("job", REPORT_FOLDERS, ids=lambda path: path.name)
def test_a_stored_report_is_judged_as_it_was(job):
    (path,) = job.glob("*/re*.json")  # report.json, or recovered.json once the job has moved on
    stored = json.loads(path.read_text())
    for given in (job, path):
        again = json.loads(Report.of(gather([given])).to_json())
        assert (again["format"], again["kind"], again["suspect_ranks"]) == (1, stored["kind"], stored["suspect_ranks"])
        assert lost_keys(stored, again) == []


def test_the_command_reads_a_stored_report(plain_environment):
    result = run(plain_environment, "unstall", "diagnose", "--json", SAMPLES / "reports" / "stuck_worker")
    report = json.loads(result.stdout)
    assert (result.returncode, report["kind"], report["suspect_ranks"]) == (0, "dataloader_stall", [2])


def test_a_stored_attempt_counts_towards_giving_up_with_3(tmp_path):
    shutil.copytree(SAMPLES / "reports" / "sleeping_rank", tmp_path / "reports")
    (old,) = tmp_path.glob("reports/*/attempt.json")
    variables = {"STALL_AFTER": "2", "ON_STALL": "exit", "REPORT_DIR": "reports", "GIVE_UP_AFTER": "2"}
    outcomes = launch(stalled_job, 2, tmp_path, "sleep", {}, {f"UNSTALL_{k}": v for k, v in variables.items()})
    assert [outcome.exit_code for outcome in outcomes] == [3, 3], outcomes[0].output
    (new,) = set(tmp_path.glob("reports/*/attempt.json")) - {old}
    stored, written = json.loads(old.read_text()), json.loads(new.read_text())
    assert written.pop("number") > stored.pop("number")
    assert stored.items() <= written.items()


def test_an_installed_pth_file_switches_the_patches_on_and_revert_removes_it(plain_environment, tmp_path):

    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join([str(SAMPLES.parents[2] / "patches"), *site.getsitepackages()]))
    installed = shutil.copy(SAMPLES / "zz_unstall.pth", packages)

    def python(code):
        command = [tmp_path / "env" / "bin" / "python", "-c", code]
        return subprocess.run(command, env=plain_environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    assert python(STATE_AFTER_A_TRIGGER) == "waiting\n"
    assert installed in python("from unstall.cli import main; main(['revert'])")
    assert python(STATE_AFTER_A_TRIGGER) == "off\n"


@pytest.mark.parametrize("named_by_variable", [False, True])
def test_a_pin_folder_is_in_force(plain_environment, tmp_path, named_by_variable):
    """A pin is a folder that holds libnccl.so.2 and nothing else. The library must suit this torch, so it is built."""
    folder = tmp_path / ("mounted" if named_by_variable else "share/unstall/nccl")
    library = fake_nccl.libnccl(folder, fake_nccl.NEWER)
    where = {"UNSTALL_NCCL": folder} if named_by_variable else {"prefix": tmp_path}
    _, nccl, _ = fake_nccl.doctor(plain_environment, **where)
    assert (nccl["version"], nccl["pinned"], nccl["path"]) == (fake_nccl.NEWER, True, str(library))


def test_doctors_json(plain_environment, tmp_path):
    result = run(plain_environment, "unstall", "doctor", "--json", "--nccl", fake_nccl.libnccl(tmp_path, "2.18.3"))
    stored, report = sample("doctor.json"), json.loads(result.stdout)
    assert (result.returncode, report["format"], report["ok"]) == (1, 1, False)
    assert lost_keys(stored, report) == []
    assert ("send_limit", "error") in [(finding["id"], finding["level"]) for finding in report["findings"]]


def status_json(rank):
    from unstall.cli import main

    main(["status", "--json"])


def test_statuss_json():
    (outcome,) = launch(status_json, 1)
    report, _ = json.JSONDecoder().raw_decode(outcome.output[outcome.output.index("{") :])
    assert (outcome.exit_code, report["format"]) == (0, 1)
    assert lost_keys(sample("status.json"), report, free=["libraries"]) == []
    assert "torch" in report["libraries"]
