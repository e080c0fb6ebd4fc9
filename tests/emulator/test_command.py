import subprocess
import sys

import stack
from ranks import HANG_SECONDS


def nullgpu(environment, *arguments):
    command = [sys.executable, "-m", "nullgpu", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=HANG_SECONDS)


def test_children_get_the_devices_and_keep_the_callers_python_path(plain_environment, tmp_path):
    mine = tmp_path / "mine"
    mine.mkdir()
    (mine / "sitecustomize.py").write_text("print('my hook')")
    (mine / "amp_C.py").write_text("WHOSE = 'my kernels'")
    code = "import torch, amp_C; print(torch.cuda.device_count(), amp_C.WHOSE); exit(7)"
    shell = ["sh", "-c", f'{sys.executable} -c "{code}"']
    result = nullgpu(plain_environment | {"PYTHONPATH": str(mine)}, "--devices", "3", "--", *shell)
    assert (result.returncode, result.stdout.splitlines()[-2:]) == (7, ["my hook", "3 my kernels"]), result.stderr
    assert result.stdout.count("my hook") == 2  # nullgpu's own Python, then the child


def test_stand_ins_exist_only_under_nullgpu_and_only_for_nemo_1(plain_environment):
    code = "import importlib.util, nullgpu; print(importlib.util.find_spec('distributed_adam_cuda'))"
    found = subprocess.check_output([sys.executable, "-c", code], env=plain_environment, text=True)
    assert "standins" not in found
    emulated = nullgpu(plain_environment, "--", sys.executable, "-c", code).stdout
    assert ("standins" in emulated) == stack.NEMO.startswith("1.")


def test_a_waiting_process_does_not_outlive_the_job(plain_environment):
    code = "import torch; torch.cuda._sleep(10**15); torch.cuda.synchronize()"
    result = nullgpu(plain_environment, "--", "sh", "-c", f"{sys.executable} -c '{code}' &")  # returns at end of output
    assert "the job ended while this process was waiting" in result.stderr


def test_a_missing_compiler_is_named(plain_environment, tmp_path):
    environment = plain_environment | {"XDG_CACHE_HOME": str(tmp_path), "CXX": "no-such-compiler"}
    result = nullgpu(environment, "--", sys.executable, "-c", "import torch")
    assert result.returncode == 1
    assert "no C++ compiler named 'no-such-compiler'" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_missing_command_is_named(plain_environment):
    result = nullgpu(plain_environment, "--", "no-such-program")
    assert (result.returncode, result.stderr.split(":")[1]) == (1, " cannot run 'no-such-program'")
