"""NVIDIA's InfiniBand net plugin (IBext) began as a copy of NCCL's transport, with the send limit in it.

Its branches v2.2.x and v2.3.x have the defect. It states no version, so we go by the interfaces that it exports: the
defect came with v5, and v7 came after the fix. Branch v2.4.x is fixed, but looks like v2.3.x from outside.
"""

from pathlib import Path

from unstall.doctor.finding import Finding
from unstall.nccl import defects, fabric, plugin
from unstall.nccl.defects import Level
from unstall.nccl.library import Nccl
from unstall.nccl.variables import nccl_setting

SOURCE = "https://github.com/Mellanox/nccl-rdma-sharp-plugins/commit/1285d73"
_SUSPECT_INTERFACES = (5, 6)
_COST = "which costs SHARP"


def suspect(nccl: Nccl) -> Path | None:
    """The plugin that NCCL would send through, if it may have the defect."""
    other_transport = nccl_setting("NCCL_NET").lower() not in ("", "ibext") or nccl_setting("NCCL_IB_DISABLE") == "1"
    if other_transport or nccl_setting("NCCL_PLUGIN_P2P").lower().startswith("ucx"):
        return None
    found = plugin.find(nccl)
    return found.path if found and found.is_infiniband and found.interface in _SUSPECT_INTERFACES else None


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
    if not fabric.has_active_port():  # NCCL_NET=IB would then fail every job, even on one node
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
