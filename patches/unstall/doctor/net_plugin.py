"""NVIDIA's InfiniBand net plugin (IBext) began as a copy of NCCL's transport, with the send limit in it.

Its branches v2.2.x and v2.3.x have the defect. It states no version, so we go by the interfaces that it exports: the
defect came with v5, and v7 came after the fix. Branch v2.4.x is fixed, but looks like v2.3.x from outside.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from unstall.doctor.finding import Finding
from unstall.errors import UnstallError
from unstall.nccl import defects
from unstall.nccl.defects import Level
from unstall.nccl.elf import SharedLibrary
from unstall.nccl.library import Nccl
from unstall.nccl.variables import nccl_setting

ADAPTERS = Path("/sys/class/infiniband")
DEVICE_FILES = Path("/dev/infiniband")
SOURCE = "https://github.com/Mellanox/nccl-rdma-sharp-plugins/commit/1285d73"
_SUSPECT_INTERFACES = (5, 6)
_COST = "which costs SHARP"


def suspect(nccl: Nccl) -> Path | None:
    """The plugin that NCCL would send through, if it may have the defect."""
    other_transport = nccl_setting("NCCL_NET").lower() not in ("", "ibext") or nccl_setting("NCCL_IB_DISABLE") == "1"
    if other_transport or nccl_setting("NCCL_PLUGIN_P2P").lower().startswith("ucx"):
        return None
    path = next((path for name in _file_names() for path in _search(name, nccl) if path.is_file()), None)
    try:
        plugin = SharedLibrary(path) if path else None
    except UnstallError:  # NCCL cannot load it either
        return None
    if plugin is None or not plugin.find_constant(rb"IBext"):
        return None
    interfaces = [int(m[1]) for name in plugin.exports() if (m := re.fullmatch(r"ncclNetPlugin_v(\d+)", name))]
    return path if max(interfaces, default=0) in _SUSPECT_INTERFACES else None


def check(nccl: Nccl, may_bypass: bool) -> tuple[Finding | None, bool]:
    """What to say about the plugin, and whether to set NCCL_NET=IB."""
    path = suspect(nccl)
    if path is None:
        return None, False

    def finding(level: Level, outcome: str, fix: str) -> Finding:
        what = f"The net plugin {path} may carry its own copy of NCCL's send limit. {outcome}"
        when = "After 2,147,483,647 sends on one InfiniBand connection, whichever NCCL is loaded."
        return Finding("net_plugin", level, what, when, fix, SOURCE)

    by_hand = f"export NCCL_NET=IB, {_COST}; or install the plugin's v2.5 or later"
    if not has_active_port():  # NCCL_NET=IB would then fail every job, even on one node
        return finding(
            "note", "This machine has no active port, so it is idle here.", f"on the nodes, {by_hand}"
        ), False
    if nccl_setting("NCCL_NET"):
        return finding("error", "It stays in use, because NCCL_NET asks for it.", by_hand), False
    if defects.affects(defects.SEND_COUNTER, nccl.version):
        return finding(
            "error", "It stays in use: NCCL's own transport is no better.", f"pin NCCL, then {by_hand}"
        ), False
    if not may_bypass:
        return finding("error", "It stays in use, because the net_plugin patch is off.", by_hand), False
    keep = "to keep SHARP, install the plugin's v2.5 or later; or export NCCL_NET=IBext if you know that it is fixed"
    return finding("warning", f"unstall bypasses it with NCCL_NET=IB, {_COST}.", keep), True


def has_active_port() -> bool:
    try:
        states = [state.read_text() for state in ADAPTERS.glob("*/ports/*/state")]
    except OSError:
        return False
    return any("ACTIVE" in state for state in states) and any(DEVICE_FILES.glob("uverbs*"))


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
