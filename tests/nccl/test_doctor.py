import json

import pytest
from packaging.version import Version

import fake_nccl
from fake_nccl import OWN, command, doctor
from unstall.doctor import checks, job_checks, job_config, nccl_release, net_plugin, watchdog_variables
from unstall.errors import UnstallError
from unstall.nccl import defects, fabric
from unstall.nccl.library import Nccl

SAFE = {"trainer": {"max_steps": 5000, "num_nodes": 2}, "exp_manager": {"resume_if_exists": True}}


def levels(findings):
    return {finding.id: finding.level for finding in findings}


def test_this_stack_passes(plain_environment):
    code, nccl, findings = doctor(plain_environment)
    assert (code, nccl["version"]) == (0, str(OWN))
    assert "error" not in findings.values()


@pytest.mark.parametrize(
    ("version", "blocking", "errors"),
    [
        ("2.16.5", "0", {"send_limit"}),
        ("2.16.5", "1", {"send_limit", "launch_blocking"}),
        ("2.18.3", "1", {"send_limit"}),
        ("2.18.5", "0", set()),
        ("2.21.5", "1", set()),
    ],
)
def test_a_named_library(tmp_path, plain_environment, version, blocking, errors):
    path = fake_nccl.libnccl(tmp_path, version)
    code, _, findings = doctor(plain_environment, "--nccl", path, CUDA_LAUNCH_BLOCKING=blocking)
    assert {name for name, level in findings.items() if level == "error"} == errors
    assert code == bool(errors)


def test_bad_input_is_not_mistaken_for_a_defect(plain_environment):
    result = command(plain_environment, "doctor", "--nccl", "missing.so")
    assert result.returncode == 2 and "missing.so does not exist" in result.stderr


def test_every_defect_has_a_source_and_its_command_reaches_a_fixed_release():
    for defect in defects.CHECKED.values():
        first = Version(defect.first or "2.0.0")
        (finding,) = (finding for finding in nccl_release.findings(first) if finding.id == defect.id)
        target = finding.fix.partition("--version ")[2] or str(defects.recommended(first))
        assert finding.source.startswith("https://")
        assert defect.id not in levels(nccl_release.findings(Version(target)))


@pytest.mark.parametrize(
    ("torch", "setting", "expected"),
    [
        ("2.1.2", "TORCH_NCCL_ASYNC_ERROR_HANDLING=1", "export NCCL_ASYNC_ERROR_HANDLING=1"),
        ("2.1.2", "TORCH_NCCL_TRACE_BUFFER_SIZE=9", "needs torch 2.2"),
        ("2.6.0", "TORCH_FR_BUFFER_SIZE=9", "export TORCH_NCCL_TRACE_BUFFER_SIZE=9"),
        ("2.6.0", "NCCL_DUMP_ON_TIMEOUT=1", "export TORCH_NCCL_DUMP_ON_TIMEOUT=1"),
        ("2.6.0", "TORCH_NCCL_HEARTBEAT_TIMEOUT_SECS=9", "export TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=9"),
        ("2.6.0", "NCCL_ASYNC_ERROR_HANDLING=0", "does not end the process"),
        ("2.6.0", "TORCH_NCCL_ASYNC_ERROR_HANDLING=true", "expects one of 0, 1, 2, 3"),
        ("2.6.0", "TORCH_NCCL_BLOCKING_WAIT=1", "wait for every collective"),
        ("2.9.0", "TORCH_FR_BUFFER_SIZE=0", "flight recorder off"),
    ],
)
def test_a_wrong_variable(torch, setting, expected):
    (finding,) = watchdog_variables.findings(Version(torch), dict([setting.split("=")]))
    assert expected in finding.text()


@pytest.mark.parametrize("torch", ["2.1.2", "2.14.1"])
def test_ordinary_variables_raise_nothing(torch):
    names = "NCCL_BUFFSIZE NCCL_IB_TIMEOUT NCCL_DEBUG NCCL_DEBUG_FILE TORCH_NCCL_AVOID_RECORD_STREAMS TORCH_HOME"
    names += " NCCL_ASYNC_ERROR_HANDLING TORCH_NCCL_ASYNC_ERROR_HANDLING TORCH_NCCL_USE_COMM_NONBLOCKING"
    assert not list(watchdog_variables.findings(Version(torch), dict.fromkeys(names.split(), "1")))


@pytest.mark.parametrize(
    ("torch", "expected"),
    [("1.8.1", {"legacy_profiler"}), ("2.3.1", set()), ("2.4.0", {"abort_at_exit"}), ("2.6.0", set())],
)
def test_torchs_own_defects(torch, expected):
    assert set(levels(checks.torch_defects(Version(torch), {}))) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"exp_manager": {}}, ["no_resume"]),
        ({"exp_manager": {"create_checkpoint_callback": False}}, ["no_checkpoints"]),
        ({"exp_manager": {"resume_if_exists": True, "exp_dir": "/tmp/run"}}, ["node_local_folder"]),
        ({"trainer": {"limit_val_batches": 0}}, ["no_checkpoint_until_end"]),
        ({"trainer": {"max_time": "01:00:00:00"}, "run": {"time_limit": "1-00:00:00"}}, ["time_limit_too_late"]),
        ({"trainer": {"max_time": "00:03:30:00"}, "run": {"time_limit": "4:00:00"}}, []),
        ({"model": {"data": {"validation_drop_last": False}}}, ["uneven_validation"]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_training_config(tmp_path, change, expected, encoding):
    (tmp_path / "job.yaml").write_text(json.dumps(SAFE | change, indent=1), encoding, newline="\r\n")
    assert list(levels(job_checks.findings(job_config.read(tmp_path / "job.yaml")))) == expected


def test_a_date_in_a_config_stays_text(tmp_path):
    (tmp_path / "job.yaml").write_text("trainer: {note: 2023-13-45}")
    assert job_config.read(tmp_path / "job.yaml") == {"trainer": {"note": "2023-13-45"}}


@pytest.mark.parametrize(("text", "message"), [("a: [", "not valid YAML"), ("", "no keys"), ("a: 1", "no `trainer`")])
def test_a_bad_config(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UnstallError, match=message):
        job_config.read(tmp_path / "job.yaml")


@pytest.mark.parametrize(
    ("network", "interfaces", "nccl", "settings", "port", "expected"),
    [
        ("IBext", [5, 6], "2.21.5", {}, True, ("warning", True)),
        ("IBext", [5, 6], "2.21.5", {}, False, ("note", False)),
        ("IBext", [5, 6], "2.18.3", {}, True, ("error", False)),
        ("IBext", [5, 6], "2.21.5", {"NCCL_NET": "IBext"}, True, ("error", False)),
        ("IBext", [5, 6], "2.21.5", {"NCCL_NET": "Socket"}, True, (None, False)),
        ("IBext", [5, 6], "2.21.5", {"NCCL_NET_PLUGIN": "none"}, True, (None, False)),
        ("IBext", [6, 7], "2.21.5", {}, True, (None, False)),
        ("AWS Libfabric", [5, 6], "2.21.5", {}, True, (None, False)),
    ],
)
def test_a_net_plugin(tmp_path, monkeypatch, network, interfaces, nccl, settings, port, expected):
    for name, value in (settings | {"LD_LIBRARY_PATH": str(tmp_path / "hpcx")}).items():
        monkeypatch.setenv(name, value)
    fake_nccl.plugin(tmp_path / "hpcx", network, interfaces)
    fake_nccl.adapter(tmp_path, monkeypatch, "4: ACTIVE" if port else "1: DOWN")
    finding, bypass = net_plugin.check(Nccl(Version(nccl), tmp_path / "libnccl.so.2"), may_bypass=True)
    assert (finding and finding.level, bypass) == expected


@pytest.mark.parametrize(
    "text",
    [
        "trainer: {}\nexp_manager: {explicit_log_dir: '${training.run.results_dir}/results'}",
        "defaults: [_self_, {training: gpt3/5b}]\nstages: [training]\nlauncher_scripts_path: ???",
    ],
)
def test_the_launchers_unresolved_yaml_is_refused_with_what_to_give(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UnstallError, match=r"RUN_NAME_hydra\.yaml"):
        job_config.read(tmp_path / "job.yaml")


def test_a_config_may_define_one_of_the_launchers_keys_itself(tmp_path):
    (tmp_path / "job.yaml").write_text("data_dir: here\ntrainer: {max_steps: 5, note: '${data_dir}'}")
    assert job_config.read(tmp_path / "job.yaml")["trainer"]["max_steps"] == 5


@pytest.mark.parametrize(
    ("link_layer", "settings", "expected"),
    [
        ("InfiniBand", {}, True),
        ("Ethernet", {"NCCL_NET": "IB"}, True),
        ("Unknown", {}, False),
        ("InfiniBand", {"NCCL_IB_DISABLE": "1"}, False),
        ("InfiniBand", {"NCCL_NET": "Socket"}, False),
    ],
)
def test_which_nodes_send_over_infiniband_or_roce(tmp_path, monkeypatch, link_layer, settings, expected):
    fake_nccl.adapter(tmp_path, monkeypatch, link_layer=link_layer)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert fabric.uses_infiniband() == expected


@pytest.mark.parametrize(("machine", "release"), [("x86_64", "2.21.5"), ("aarch64", "2.23.4")])
def test_the_pin_is_a_release_with_a_wheel_for_this_processor(monkeypatch, machine, release):
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert defects.recommended(Version("2.18.3")) == Version(release)


@pytest.mark.parametrize(
    ("torch", "is_snapshot", "prefixes"),
    [("2.2.0", True, ["", "TORCH_"]), ("2.2.0", False, ["TORCH_"]), ("2.3.0", True, ["TORCH_"]), ("2.1.0", True, [""])],
)
def test_a_snapshot_that_may_predate_a_rename_gets_both_spellings(monkeypatch, torch, is_snapshot, prefixes):
    monkeypatch.setattr("os.environ", {})
    defaults = watchdog_variables.safe_defaults(Version(torch), is_snapshot)
    assert [name for name in defaults if "ASYNC" in name] == [f"{p}NCCL_ASYNC_ERROR_HANDLING" for p in prefixes]
    assert not list(watchdog_variables.findings(Version(torch), defaults, is_snapshot))


def test_the_new_spelling_alone_may_not_reach_a_snapshot():
    (finding,) = watchdog_variables.findings(Version("2.2.0"), {"TORCH_NCCL_DESYNC_DEBUG": "1"}, is_snapshot=True)
    assert finding.fix == "export NCCL_DESYNC_DEBUG=1"
