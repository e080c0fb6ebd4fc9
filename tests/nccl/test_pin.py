import sys
import zipfile
from dataclasses import replace

import pytest
from packaging.version import Version

import fake_nccl
from fake_nccl import BUILD, NEWER, OWN, PRINT_NCCL, command, doctor, python
from torch_with_nccl import overlay
from unstall.errors import UnstallError
from unstall.nccl import install, pin
from unstall.nccl.library import SONAME, Nccl


def test_a_wheel_replaces_a_defective_nccl_until_it_is_unpinned(tmp_path, plain_environment):
    site = overlay(tmp_path / "site", fake_nccl.libnccl(tmp_path / "old", "2.18.3"))
    old = plain_environment | {"PYTHONPATH": f"{site}:{plain_environment.get('PYTHONPATH', '')}"}
    with zipfile.ZipFile(tmp_path / "fixed nccl.whl", "w") as wheel:
        wheel.write(fake_nccl.libnccl(tmp_path / "new", "2.21.5"), f"nvidia/nccl/lib/{SONAME}")

    result = command(old, "nccl", "pin", "--from", "fixed nccl.whl", prefix=tmp_path)
    assert result.returncode == 0, result.stderr
    code, nccl, findings = doctor(old, prefix=tmp_path)
    assert (code, nccl["version"], nccl["pinned"], findings["pin_not_everywhere"]) == (0, "2.21.5", True, "warning")
    assert "Nothing changed" in command(old, "nccl", "pin", prefix=tmp_path).stdout

    assert "Removed" in command(old, "nccl", "unpin", prefix=tmp_path).stdout
    code, nccl, findings = doctor(old, prefix=tmp_path)
    assert (code, nccl["version"], nccl["pinned"], findings["send_limit"]) == (1, "2.18.3", False, "error")


def test_run_binds_torch_to_the_library_that_the_variable_names(tmp_path, plain_environment):
    folder = fake_nccl.libnccl(tmp_path / "mounted", NEWER).parent
    job = ["run", "--", sys.executable, "-c", PRINT_NCCL]
    result = command(plain_environment, *job, UNSTALL_NCCL=folder, LD_DEBUG="bindings", LD_DEBUG_OUTPUT="loader")
    assert result.stdout.strip() == NEWER
    lines = [line for log in tmp_path.glob("loader.*") for line in log.read_text().splitlines() if "`nccl" in line]
    from_torch = [line for line in lines if "/libtorch_" in line]  # newer torch also maps its own copy
    assert from_torch and all(f" to {folder}/" in line for line in from_torch)


def test_a_pin_that_is_overruled_is_not_reported_as_in_force(tmp_path, plain_environment):
    pinned, preloaded = fake_nccl.libnccl(tmp_path / "a", NEWER), fake_nccl.libnccl(tmp_path / "b", "2.98.0")
    _, nccl, findings = doctor(plain_environment, UNSTALL_NCCL=pinned, LD_PRELOAD=preloaded)
    assert (nccl["version"], nccl["pinned"], findings["pin_not_in_force"]) == ("2.98.0", False, "warning")
    _, nccl, _ = doctor(plain_environment, UNSTALL_NCCL=pinned, UNSTALL="off")
    assert (nccl["version"], nccl["pinned"]) == (str(OWN), False)


def test_an_older_library_is_never_loaded(tmp_path, plain_environment):
    _, nccl, findings = doctor(plain_environment, UNSTALL_NCCL=fake_nccl.libnccl(tmp_path, "2.12.7"))
    assert (nccl["version"], findings["pin_not_in_force"]) == (str(OWN), "warning")


def test_a_missing_mount_stops_the_job(plain_environment):
    job = [sys.executable, "-c", "import torch"]
    result = command(plain_environment, "run", "--", *job, UNSTALL_NCCL="/no/such/folder")
    assert result.returncode == 2
    assert "UNSTALL_NCCL: /no/such/folder does not exist" in result.stderr


def cut_short(folder):
    path = fake_nccl.libnccl(folder, NEWER)
    path.write_bytes(path.read_bytes()[:5000])
    return path


def written(path, content):
    path.parent.mkdir()
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: fake_nccl.libnccl(folder, "2.19.3"), "never downgrades"),
        (lambda folder: fake_nccl.libnccl(folder, "2.98.0"), "older than the pinned 2.99.1"),
        (lambda folder: fake_nccl.libnccl(folder, NEWER, without=["ncclSend"]), "lacks ncclSend"),
        (lambda folder: fake_nccl.libnccl(folder, NEWER, cuda=99), "built for CUDA 99"),
        (lambda folder: fake_nccl.libnccl(folder, NEWER, soname="libnccl.so.3"), "soname"),
        (lambda folder: fake_nccl.plugin(folder, "IBext", [6]), "is not NCCL"),
        (cut_short, "cut short"),
        (lambda folder: written(folder / "nccl.whl", b"PK\x03\x04"), "cut short"),
        (lambda folder: written(folder / "nccl.so", b""), "not a 64-bit Linux shared library"),
        (lambda folder: folder, "does not exist"),
    ],
)
def test_a_bad_source_is_refused_and_the_old_pin_stays(tmp_path, make, message):
    kept = fake_nccl.libnccl(tmp_path / "pin", NEWER)
    before = kept.read_bytes()
    with pytest.raises(UnstallError, match=message):
        install.install(kept.parent, make(tmp_path / "source"), None)
    assert list(kept.parent.iterdir()) == [kept] and kept.read_bytes() == before


def test_a_static_torch_cannot_be_pinned(tmp_path):
    source = 'const char* banner() { return "NCCL version 2.18.3+cuda12.1"; }'
    fake_nccl.compile_library(tmp_path / "lib" / "libtorch_cuda.so", source)
    static = replace(BUILD, folder=tmp_path)
    assert (str(static.own_nccl.version), static.own_nccl.static) == ("2.18.3", True)
    assert "statically" in pin.misfit(fake_nccl.libnccl(tmp_path, NEWER), static)


def test_the_stacks_own_nccl_needs_no_pin(tmp_path, plain_environment):
    result = python(plain_environment, "-m", "unstall.cli.nccl", "pin", "--into", tmp_path / "pin")
    assert "needs no pin" in result.stdout
    assert not (tmp_path / "pin").exists()


@pytest.mark.parametrize(
    ("network", "interfaces", "pinned", "is_refused"),
    [
        ("AWS Libfabric", [3, 4], "2.21.5", True),
        ("AWS Libfabric", [4], "2.18.6", False),
        ("AWS Libfabric", [4, 5], "2.21.5", False),
        ("AWS Libfabric", [4, 5], "2.26.2", True),
        ("IBext", [4], "2.21.5", False),
    ],
)
def test_a_pin_never_costs_the_fabric_its_plugin(tmp_path, monkeypatch, network, interfaces, pinned, is_refused):
    monkeypatch.setenv("NCCL_NET_PLUGIN", str(fake_nccl.plugin(tmp_path, network, interfaces)))
    build = replace(BUILD)
    vars(build)["own_nccl"] = Nccl(Version("2.18.3"), tmp_path / SONAME)
    reason = pin.misfit(fake_nccl.libnccl(tmp_path, pinned), build)
    assert "cannot load the net plugin" in reason if is_refused else reason is None
