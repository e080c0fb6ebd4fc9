"""Small libraries that look like a libnccl or a net plugin from outside, and commands run in a Python of their own."""

import json
import subprocess
import sys

from packaging.version import Version

from ranks import HANG_SECONDS
from unstall.nccl import fabric
from unstall.nccl.torch_build import TorchBuild

BUILD = TorchBuild.find()
OWN = BUILD.own_nccl.version
NEWER = "2.99.1"
PRINT_NCCL = "import torch; from unstall.nccl import library; print(library.loaded().version)"


def compile_library(path, source, soname=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["c++", "-x", "c++", "-", "-shared", "-fPIC", f"-Wl,-soname,{soname or path.name}", "-o", path]
    subprocess.run(command, input=f'extern "C" {{ {source} }}', text=True, check=True)
    return path


def libnccl(folder, version, without=(), cuda=BUILD.cuda_major, soname=None):
    major, minor, patch = Version(version).release
    stubs = "".join(f"int {name}() {{ return 0; }}" for name in BUILD.nccl_symbols() - {"ncclGetVersion", *without})
    source = f"""
        const char* banner() {{ return "NCCL version {version}+cuda{cuda}.0"; }}
        int ncclGetVersion(int* out) {{ *out = {major * 10_000 + minor * 100 + patch}; return 0; }}"""
    return compile_library(folder / "libnccl.so.2", source + stubs, soname)


def plugin(folder, network, interfaces, name="libnccl-net.so"):
    tables = "".join(f'const char* ncclNetPlugin_v{number} = "{network}";' for number in interfaces)
    return compile_library(folder / name, tables)


def adapter(folder, monkeypatch=None, state="4: ACTIVE", link_layer="InfiniBand"):
    """Give this process a network adapter with one port."""
    port = folder / "mlx5_0/ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text(f"{state}\n")
    (port / "link_layer").write_text(f"{link_layer}\n")
    (folder / "uverbs0").touch()
    for name in ("ADAPTERS", "DEVICE_FILES"):
        (monkeypatch.setattr if monkeypatch else setattr)(fabric, name, folder)


def python(environment, *arguments, **settings):
    environment = environment | {name: str(value) for name, value in settings.items()}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=HANG_SECONDS)


def command(environment, *arguments, prefix=None, **settings):
    """`unstall ARGUMENTS`. With a prefix, the environment's own pin is kept there."""
    move = f"import sys; sys.prefix = {str(prefix)!r}; " if prefix else ""
    return python(environment, "-c", f"{move}from unstall.cli import main; main()", *arguments, **settings)


def doctor(environment, *arguments, **settings):
    result = command(environment, "doctor", "--json", *arguments, **settings)
    assert result.returncode in (0, 1) and result.stdout, result.stderr
    report = json.loads(result.stdout)
    return result.returncode, report["nccl"], {finding["id"]: finding["level"] for finding in report["findings"]}
