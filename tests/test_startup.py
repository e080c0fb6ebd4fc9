"""unstall apply, revert, status and run, in an environment of their own that borrows this stack's libraries."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from click.testing import CliRunner

from lightning_api import pl
from ranks import HANG_SECONDS, REPOSITORY
from unstall.cli import main
from unstall.fixes import PATCHES

STACK = Path(sysconfig.get_path("purelib"))
PACKAGE = REPOSITORY / "patches" / "unstall"
# Looks for our wrapper without importing unstall.
IS_PATCHED = f"""
def is_patched():
    import {pl.__name__} as pl
    return hasattr(pl.LightningModule._LightningModule__to_tensor, "__wrapped__")
"""
PRINT_STATE = IS_PATCHED + "print(is_patched())"


class Environment:
    def __init__(self, folder, variables):
        venv.create(folder, symlinks=True)
        self.python, self.variables = folder / "bin" / "python", variables
        (self.site,) = folder.glob("lib/*/site-packages")
        (self.site / "stack.pth").write_text(f"{STACK}\n")

    def install_unstall(self):
        shutil.copytree(PACKAGE, self.site / "unstall")

    def run(self, *arguments, check=True, **variables):
        settings = {"env": self.variables | variables, "encoding": "utf-8", "timeout": HANG_SECONDS}
        result = subprocess.run([self.python, *arguments], capture_output=True, **settings)
        assert not (check and result.returncode), result.stderr[-3000:]
        return result

    def unstall(self, *arguments, **options):
        return self.run("-c", "from unstall.cli import main; main()", *arguments, **options)

    def files(self):
        return {path: path.read_bytes() for path in self.site.rglob("*") if path.is_file()}


@pytest.fixture
def environment(tmp_path, plain_environment):
    return Environment(tmp_path / "env", plain_environment | {"PYTHONDONTWRITEBYTECODE": "1"})


@pytest.mark.slow
def test_apply_reaches_spawned_children_and_revert_leaves_no_trace(environment):
    environment.install_unstall()
    before = environment.files()
    environment.unstall("apply")
    assert "Nothing changed" in environment.unstall("apply").stdout
    assert len(environment.files()) == len(before) + 1
    Path("job.py").write_text(
        IS_PATCHED
        + """
if __name__ == "__main__":
    import multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        child = pool.apply_async(is_patched)
        import torch
        print(is_patched(), child.get())
"""
    )
    assert environment.run("job.py").stdout == "True True\n"
    environment.unstall("revert")
    assert environment.files() == before


def test_the_hook_imports_nothing_until_it_is_needed_and_survives_an_uninstall(environment):
    def modules():
        result = environment.run("-c", "import sys; print(*sys.modules)")
        assert result.stderr == ""
        return set(result.stdout.split())

    environment.install_unstall()
    stock = modules()
    environment.unstall("apply")
    assert modules() - stock == {"unstall", "unstall.startup", "unstall.startup.hook"}
    shutil.rmtree(environment.site / "unstall")
    assert modules() == stock


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "variables"),
    [("import unstall; unstall.revert()\n", {}), ("", {"UNSTALL": "off"})],
    ids=["revert", "off"],
)
def test_the_program_and_the_environment_beat_the_hook(environment, program, variables):
    environment.install_unstall()
    environment.unstall("apply")
    assert environment.run("-c", program + PRINT_STATE, **variables).stdout == "False\n"


@pytest.mark.slow
def test_a_mounted_folder_and_one_variable_are_enough(environment, tmp_path):
    """The Python has neither unstall nor wrapt, and Lightning comes from a source folder on PYTHONPATH."""
    mounted, source = tmp_path / "mounted", tmp_path / "source"
    shutil.copytree(PACKAGE, mounted / "unstall")
    shutil.copytree(STACK / "wrapt", mounted / "wrapt")
    (mounted / "unrelated.py").write_text("")
    source.mkdir()
    for path in STACK.iterdir():
        if "wrapt" not in path.name and "unstall" not in path.name:
            (source / path.name).symlink_to(path)
    (source / "sitecustomize.py").write_text("print('the image has a hook')")
    (environment.site / "stack.pth").unlink()
    leaks = "\nimport importlib.util; print(importlib.util.find_spec('unrelated'))"
    result = environment.run("-c", PRINT_STATE + leaks, PYTHONPATH=f"{mounted}/unstall/startup/boot:{source}")
    assert result.stdout.splitlines() == ["the image has a hook", "True", "None"]


def test_run_needs_no_write_access_and_keeps_the_exit_code(environment):
    environment.install_unstall()
    before = environment.files()
    result = environment.unstall("run", "--", environment.python, "-c", PRINT_STATE + "\nexit(5)", check=False)
    assert (result.returncode, result.stdout) == (5, "True\n")
    assert environment.files() == before


def test_apply_is_refused_where_no_job_could_import_the_hook(environment):
    before = environment.files()
    result = environment.run(PACKAGE, "apply", check=False, PYTHONPATH="")
    assert (result.returncode, "unstall is not installed" in result.stderr) == (1, True)
    assert environment.files() == before


def test_train_starts_with_no_install(environment):
    (environment.site / "stack.pth").unlink()  # so that it ends at the first check, and does not wait for NeMo
    for name in ("click", "packaging", "tqdm", "wrapt"):
        (environment.site / name).symlink_to(STACK / name)
    result = environment.run(PACKAGE, "train", check=False, PYTHONPATH="")
    assert (result.returncode, "NeMo is not installed" in result.stderr) == (2, True)


def test_a_misspelt_patch_stops_even_a_guarded_import(environment):
    environment.install_unstall()
    environment.unstall("apply")
    result = environment.run("-c", "try: import torch\nexcept Exception: pass", check=False, UNSTALL_SKIP="tiemrs")
    assert (result.returncode, result.stderr[:52]) == (2, "unstall: error: UNSTALL_SKIP names an unknown patch,")


def test_a_read_only_environment_is_told_the_way_round(monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: "/proc/self")  # not even root can write here
    result = CliRunner().invoke(main, ["apply"])
    assert result.exit_code == 1
    assert "cannot write to /proc/self" in result.output
    assert "`unstall run --`" in result.output


@pytest.mark.slow
def test_status_lists_every_patch_as_json():
    command = [Path(sys.executable).with_name("unstall"), "run", "--", Path(sys.executable).with_name("unstall")]
    output = subprocess.check_output([*command, "status", "--json"], env=os.environ | {"UNSTALL_SKIP": "run_ahead"})
    report = json.loads(output)
    assert (report["format"], report["libraries"][pl.__name__]) == (1, pl.__version__)
    assert report["switched_on_by"]
    assert [patch["name"] for patch in report["patches"]] == [patch.name for patch in PATCHES]
    unapplied = {patch["state"] for patch in report["patches"] if patch["reason"]}
    assert unapplied == {"off", "not_needed"}


def test_torch_is_patched_when_the_hook_is_armed_inside_another_tools():
    command = [Path(sys.executable).with_name("unstall"), "run", "--", sys.executable, "-c"]  # within nullgpu's
    code = "import torch, unstall; print(*(s.state for s in unstall.status() if s.name == 'orderly_exit'))"
    assert subprocess.check_output([*command, code], encoding="utf-8") == "applied\n"


def test_run_leaves_a_pipeline_its_sigpipe():
    command = [
        Path(sys.executable).with_name("unstall"),
        "run",
        "--",
        "bash",
        "-c",
        "yes | true; echo ${PIPESTATUS[0]}",
    ]
    assert subprocess.check_output(command, encoding="utf-8") == "141\n"


@pytest.mark.parametrize("command", ["", "apply", "diagnose", "doctor", "nccl pin", "prepare-data", "run", "status"])
def test_the_short_flag_for_help(command):
    result = CliRunner().invoke(main, [*command.split(), "-h"])
    assert (result.exit_code, "-h, --help" in result.output) == (0, True)
