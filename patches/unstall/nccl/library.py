"""A libnccl file, and the one that this process has loaded."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from unstall.errors import UnstallError
from unstall.nccl.elf import SharedLibrary

SONAME = "libnccl.so.2"
# Where it lies in a pin, an installed tree and an unpacked wheel.
_PLACES = (SONAME, f"lib/{SONAME}", f"nvidia/nccl/lib/{SONAME}")


@dataclass(frozen=True)
class Nccl:
    version: Version
    path: Path
    static: bool = False
    """Built into torch, where nothing can replace it."""


class _AddressInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def locate(place: Path) -> Path:
    """The library that `place` is, or holds."""
    place = Path(os.path.abspath(place.expanduser()))
    if not place.exists():
        raise UnstallError(f"{place} does not exist.")
    if not place.is_dir():
        return place
    candidates = [*(place / name for name in _PLACES), *place.glob(f"{SONAME}.*")]
    if found := next((path for path in candidates if path.is_file()), None):
        return found
    raise UnstallError(f"{place} holds no {SONAME}.")


def open_nccl(path: Path) -> SharedLibrary:
    library = SharedLibrary(path)
    if "ncclGetVersion" not in library.exports():
        raise UnstallError(f"{path} is not NCCL: it does not export ncclGetVersion.")
    return library


def banner(library: SharedLibrary) -> tuple[Version, int] | None:
    """The version and the CUDA major version in the line that NCCL prints at start-up."""
    found = library.find_constant(rb"NCCL version (\d+\.\d+\.\d+)[\w.-]*\+cuda(\d+)")
    return (Version(found[1].decode()), int(found[2])) if found else None


def load(path: Path) -> Nccl:
    """Load a library and ask it. If torch is not loaded yet, torch will then use this one."""
    open_nccl(path)
    try:
        return _ask(ctypes.CDLL(str(path)))
    except OSError as error:
        raise UnstallError(f"{path} does not load on this machine: {error}.") from None


def loaded() -> Nccl | None:
    """The shared libnccl that torch's calls go to. `torch.cuda.nccl.version()` is only what torch was built with."""
    library = loaded_library("ncclGetVersion")
    return None if library is None else _ask(library)


def loaded_library(function: str) -> ctypes.CDLL | None:
    """The library that torch's calls of this function of NCCL go to."""
    # The loader's own order: the global scope, which has LD_PRELOAD in it, then the first library with that soname.
    for name in (None, SONAME):
        try:
            library = ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
        except OSError:
            continue
        if hasattr(library, function):
            return library
    return None


def _ask(library: ctypes.CDLL) -> Nccl:
    code, where = ctypes.c_int(), _AddressInfo()
    library.ncclGetVersion(ctypes.byref(code))
    ctypes.CDLL("libdl.so.2").dladdr(library.ncclGetVersion, ctypes.byref(where))
    major, rest = divmod(code.value, 10_000 if code.value >= 10_000 else 1000)  # 2.9 added a digit
    return Nccl(Version(f"{major}.{rest // 100}.{rest % 100}"), Path(os.fsdecode(where.file)).resolve())
