"""Every public name of version 0.1.0 keeps working. New ones may be added."""

import inspect
import os
import re

import pytest

import fake_nccl
import nullgpu
import stack
import unstall
from ranks import join_world, launch
from released import BOOT_FOLDER, STATE_AFTER_A_TRIGGER, run, sample, stalled_job
from torch_with_nccl import overlay
from unstall import diagnose, errors
from unstall.diagnose import evidence

NAMES = sample("names.json")


def states():
    return {patch.name: patch.state for patch in unstall.status()}


@pytest.mark.parametrize("command", NAMES["commands"])
def test_commands_keep_their_flags(plain_environment, command):
    result = run(plain_environment, *command.split(), "--help")
    assert result.returncode == 0, result.stderr
    assert set(NAMES["commands"][command]) <= set(re.findall(r"--[a-z-]+", result.stdout))


def test_train_is_a_command(plain_environment):
    assert re.search(r"^ +train ", run(plain_environment, "unstall", "--help").stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        (["unstall.cli.nccl", "pin", "--help"], "--into"),
        (["unstall.fixes.review", "--help"], "--accept"),
        (["unstall.fixes.table"], "`log_upload`"),
        (["nullgpu", "--help"], "--devices"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_python_m_paths(plain_environment, arguments, printed):
    result = run(plain_environment, "python", "-m", *arguments)
    assert (result.returncode, printed in result.stdout) == (0, True), result.stderr


def test_the_flags_of_run_set_the_variables(plain_environment, tmp_path):
    flags = ["--stall-after", "7", "--on-stall", "exit", "--report-dir", "here", "--limit", "checkpoint=9"]
    printed = run(plain_environment, "unstall", "run", *flags, "--trace-syncs", "--", "env").stdout
    variables = dict(line.split("=", 1) for line in printed.splitlines() if line.startswith("UNSTALL"))
    assert float(variables["UNSTALL_STALL_AFTER"]) == 7
    assert variables["UNSTALL_ON_STALL"] == "exit"
    assert variables["UNSTALL_REPORT_DIR"] == str(tmp_path / "here")
    assert variables["UNSTALL_LIMITS"].startswith("checkpoint=9")


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("UNSTALL", "off", "sideways"),
        ("UNSTALL_SKIP", "watchdog,log_upload", "no_such_patch"),
        ("UNSTALL_VOTE_LAG", "0", "soon"),
        ("UNSTALL_ON_STALL", "report", "shrug"),
        ("UNSTALL_STALL_AFTER", "2.5", "soon"),
        ("UNSTALL_LIMITS", "startup=1,validation=2,checkpoint=3,teardown=4", "lunch=5"),
        ("UNSTALL_REPORT_DIR", "reports", "/dev/null/reports"),
        ("UNSTALL_GIVE_UP_AFTER", "0", "never"),
    ],
)
def test_variables_are_read(monkeypatch, name, good, bad):
    monkeypatch.setenv(name, bad)
    with pytest.raises(errors.UnstallError, match=name):
        unstall.apply()
    monkeypatch.setenv(name, good)
    unstall.apply()


def join_with_a_bad_teardown_limit(rank):
    os.environ["UNSTALL_TEARDOWN_SECONDS"] = "soon"
    unstall.apply()
    join_world(rank)


def test_the_teardown_variable_is_read():
    (outcome,) = launch(join_with_a_bad_teardown_limit, 1)
    assert (outcome.exit_code, "UNSTALL_TEARDOWN_SECONDS is 'soon'" in outcome.output) == (1, True), outcome.output


@pytest.mark.skipif(not stack.NEMO.startswith("1."), reason="the training script is NeMo 1.x's")
def test_train_takes_every_config_key_and_the_override_for_a_defective_nccl(plain_environment, tmp_path):
    keys = ["skip=[log_upload]", "vote_lag=0", "sample_corpus=null", "timeout_minutes=5", "checkpoint_minutes=5"]
    keys += ["on_stall=report", "stall_after=9", "report_dir=reports", "give_up_after=0"]
    keys += [f"limits.{phase}=9" for phase in ("startup", "validation", "checkpoint", "teardown")]
    overrides = ["trainer.num_nodes=2", *(f"unstall.{key}" for key in keys)]
    site = overlay(tmp_path / "site", fake_nccl.libnccl(tmp_path / "old", "2.18.3"))
    variables = {
        "PYTHONPATH": f"{site}:{plain_environment.get('PYTHONPATH', '')}",
        "UNSTALL_ALLOW_DEFECTIVE_NCCL": "1",
        "CUDA_VISIBLE_DEVICES": "",  # stops the job once its settings and its NCCL have passed
    }
    result = run(plain_environment, "unstall", "train", "--config-name", "tiny", *overrides, **variables)
    assert (result.returncode, "[send_limit]" in result.stderr) == (2, True), result.stderr
    assert "GPU" in result.stderr.partition("unstall: error:")[2].splitlines()[0]


@pytest.mark.parametrize(
    ("arguments", "variables", "status"),
    [
        (["run", "--", "sh", "-c", "exit 42"], {}, 42),
        (["diagnose", "no-such-file"], {}, 1),
        (["run", "--", "true"], {"UNSTALL_ON_STALL": "shrug"}, 1),
        (["status", "--no-such-flag"], {}, 2),
        (["doctor", "--nccl", "no-such-file"], {}, 2),
    ],
)
def test_exit_codes_of_commands(plain_environment, arguments, variables, status):
    assert run(plain_environment, "unstall", *arguments, **variables).returncode == status


def test_the_watchdog_ends_a_rank_with_175_and_a_stopped_one_with_sigkill(tmp_path):
    arguments = {"stall_after": 2, "on_stall": "exit", "report_dir": "reports"}
    outcomes = launch(stalled_job, 2, tmp_path, "stop", arguments, {})
    assert [outcome.exit_code for outcome in outcomes] == [175, -9], outcomes[0].output
    (folder,) = [path.parent for path in tmp_path.glob("reports/*/report.json")]
    assert {"attempt.json", "stacks.txt"} <= {path.name for path in folder.iterdir()}


def test_patch_names_and_status():
    statuses = unstall.status()
    assert len(NAMES["patches"]) == 41
    assert set(NAMES["patches"]) <= {patch.name for patch in statuses}
    assert all(isinstance(patch, unstall.PatchStatus) for patch in statuses)
    made = unstall.PatchStatus("log_upload", "off", "why")
    assert (made.name, made.state, made.reason) == ("log_upload", "off", "why")
    unstall.apply(skip=NAMES["patches"])
    assert {states()[name] for name in NAMES["patches"]} == {"off"}


def test_apply_keeps_its_arguments_and_revert_undoes_it(tmp_path):
    import lightning_api  # noqa: F401 (a patch waits until its library is loaded)

    watchdog = {"stall_after": 9, "on_stall": "exit", "report_dir": tmp_path, "limits": {"checkpoint": 9}}
    returned = unstall.apply(skip=["log_move"], only=None, vote_lag=0, give_up_after=0, **watchdog)
    assert returned == unstall.status()
    assert (states()["log_upload"], states()["log_move"]) == ("applied", "off")
    unstall.apply(only=["log_upload"])
    assert (states()["log_upload"], states()["watchdog"]) == ("applied", "off")
    unstall.revert()
    assert set(states().values()) == {"off"}


def test_errors():
    assert unstall.UnstallError is errors.UnstallError
    assert issubclass(errors.UnstallError, RuntimeError)
    error = errors.RanksDisagree("text", kind="op_mismatch", suspect_ranks=[2, 1])
    assert isinstance(error, errors.UnstallError)
    assert (str(error), error.kind, error.suspect_ranks) == ("text", "op_mismatch", [1, 2])
    assert errors.RanksDisagree("text").kind == "rank_divergent_logging"


@pytest.mark.parametrize("name", NAMES["enums"])
def test_enum_values(name):
    members = {member.name: member.value for member in getattr(diagnose if name == "Kind" else evidence, name)}
    assert NAMES["enums"][name].items() <= members.items()


@pytest.mark.parametrize("name", NAMES["evidence_classes"])
def test_evidence_classes_take_their_fields_in_the_same_order(name):
    released, cls = NAMES["evidence_classes"][name], getattr(evidence, name)
    fields = released["required"] + released["optional"]
    made = cls(*fields)
    assert [getattr(made, field) for field in fields] == fields
    inspect.signature(cls).bind(**dict.fromkeys(released["required"]))


def test_evidence_built_by_hand_is_judged():
    source = evidence.Source("mine")
    processes = [
        evidence.Process(rank, collectives=[evidence.Collective(evidence.WORLD, 7, operation, source)])
        for rank, operation in enumerate(["ALLREDUCE", "BROADCAST", "ALLREDUCE"])
    ]
    assert diagnose.Evidence is evidence.Evidence
    report = diagnose.Report.of(diagnose.Evidence(processes, world_size=3))
    assert (report.verdict.kind, report.suspect_ranks) == (diagnose.Kind.OP_MISMATCH, [1])
    assert "op_mismatch" in report.to_text()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("record_waits", []),
        ("next_step", []),
        ("wedge_next_collective", []),
        ("finish_queued_work", []),
        ("set_kernel_time", ["seconds"]),
        ("set_grace", ["seconds"]),
        ("set_values", ["on"]),
        ("control.wedge_teardown", []),
        ("control.set_network", ["delivers"]),
        ("control.live_events", []),
        ("control.pinned_buffers", []),
        ("control.use_cpu_clock", []),
        ("control.take_busy_time", []),
        ("Wait", ["kind", "site", "steps_old"]),
    ],
)
def test_nullgpus_controls(name, arguments):
    owner = nullgpu.control if name.startswith("control.") else nullgpu
    inspect.signature(getattr(owner, name.removeprefix("control."))).bind(**dict.fromkeys(arguments))


def test_nullgpus_errors():
    assert issubclass(nullgpu.UnsupportedOperator, nullgpu.NullGpuError)


def test_the_boot_folder_switches_the_patches_on(plain_environment):
    assert run(plain_environment, "python", "-c", STATE_AFTER_A_TRIGGER).stdout == "off\n"
    booted = plain_environment | {"PYTHONPATH": str(BOOT_FOLDER)}
    assert run(booted, "python", "-c", STATE_AFTER_A_TRIGGER).stdout == "waiting\n"
    assert run(booted, "python", "-c", STATE_AFTER_A_TRIGGER, UNSTALL="off").stdout == "off\n"
    assert run(booted, "python", "-c", STATE_AFTER_A_TRIGGER, UNSTALL_SKIP="no_such_patch").returncode == 2


def test_arm_switches_the_patches_on(plain_environment):
    code = f"from unstall.startup.hook import arm; arm(){STATE_AFTER_A_TRIGGER}"
    assert run(plain_environment, "python", "-c", code).stdout == "waiting\n"
