"""The net plugin that NCCL would load, found and read without loading it."""

import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from unstall.errors import UnstallError
from unstall.nccl.elf import SharedLibrary
from unstall.nccl.library import Nccl
from unstall.nccl.variables import nccl_setting

# From each of these releases on, NCCL passes over a plugin with no newer interface than this, with only an INFO line.
_DROPPED_INTERFACES = {Version("2.19"): 4, Version("2.26"): 5}


@dataclass(frozen=True)
class Plugin:
    path: Path
    interface: int
    """The newest that it exports."""
    is_infiniband: bool
    """Whether it is NVIDIA's IBext, whose fabrics NCCL can also drive by itself."""


def find(nccl: Nccl) -> Plugin | None:
    path = next((path for name in _file_names() for path in _search(name, nccl) if path.is_file()), None)
    if path is None:
        return None
    try:
        library = SharedLibrary(path)
    except UnstallError:  # NCCL cannot load it either
        return None
    found = (re.fullmatch(r"ncclNetPlugin_v(\d+)", name) for name in library.exports())
    newest = max((int(match[1]) for match in found if match), default=0)
    return Plugin(path, newest, bool(library.find_constant(rb"IBext")))


def lost_by_upgrade(current: Nccl, version: Version) -> Plugin | None:
    """The fabric's plugin, if `current` loads it and that release would not."""
    dropped = [interface for since, interface in _DROPPED_INTERFACES.items() if current.version < since <= version]
    if not dropped or nccl_setting("NCCL_NET").lower() in ("ib", "socket"):
        return None
    plugin = find(current)
    return plugin if plugin and plugin.interface in dropped and not plugin.is_infiniband else None


def _file_names() -> list[str]:
    """Releases differ on whether the setting is a suffix, a file or a list, so try each reading."""
    asked = [name for name in nccl_setting("NCCL_NET_PLUGIN").split(",") if name]
    return [file for name in asked for file in (name, f"libnccl-net-{name}.so")] or ["libnccl-net.so"]


def _search(name: str, nccl: Nccl) -> Iterator[Path]:
    """In dlopen's order. Loading the plugin to ask would start UCX and SHARP inside this process."""
    if "/" in name:
        yield Path(name)
        return
    folders = [str(nccl.path.parent), *filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))]
    yield from (Path(folder, name) for folder in folders)
    try:
        cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout
    except OSError:
        cache = ""
    yield from map(Path, re.findall(rf"^\s*{re.escape(name)} .*=> (.+)$", cache, re.MULTILINE))
    for root in ("/lib", "/usr/lib"):
        yield from (Path(folder, name) for folder in (f"{root}/{os.uname().machine}-linux-gnu", f"{root}64", root))
