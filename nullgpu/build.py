"""Compile the native library on first use, against the CUDA headers that came with this Python's torch."""

import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

from nullgpu.errors import NullGpuError

SOURCE = Path(__file__).parent / "native"
# As libcuda.so.1, the library also answers PyTorch's dlopen of the driver.
FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wl,-soname,libcuda.so.1"]


def library_path() -> Path:
    """The compiled library, from the cache if it is there."""
    headers = _cuda_headers()
    digest = hashlib.sha256(repr((FLAGS, platform.machine(), platform.libc_ver())).encode())
    for path in [*sorted(SOURCE.rglob("*.h")), *sorted(SOURCE.glob("*.cpp")), headers / "driver_types.h"]:
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nullgpu"
    library = cache / f"libnullgpu-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with open(cache / "build.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # the ranks of a job start together
                if not library.exists():
                    _compile(headers, library)
        except OSError as error:
            raise NullGpuError(f"cannot write to {cache} ({error.strerror}). Point XDG_CACHE_HOME elsewhere.") from None
    return library


def _cuda_headers() -> Path:
    for folder in sys.path:
        for header in Path(folder).glob("nvidia/*/include/driver_types.h"):
            return header.parent
    raise NullGpuError(f"{sys.executable} has no CUDA build of PyTorch. Install torch from PyPI, or run `make env`.")


def _compile(headers: Path, library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    partial = library.with_suffix(".partial")
    print("nullgpu: compiling the emulator (once)", file=sys.stderr)
    sources = sorted(map(str, SOURCE.glob("*.cpp")))
    command = [*compiler, *FLAGS, f"-I{SOURCE}", f"-I{headers}", *sources, "-ldl", "-o", str(partial)]
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise NullGpuError(f"no C++ compiler named {compiler[0]!r}. Install g++, or set CXX.") from None
    if result.returncode:
        raise NullGpuError(f"compiling the emulator failed:\n{result.stderr}")
    partial.replace(library)
