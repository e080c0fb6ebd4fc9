"""Whether NCCL sends over InfiniBand or RoCE from this node."""

from pathlib import Path

from unstall.nccl.variables import nccl_setting

ADAPTERS = Path("/sys/class/infiniband")
DEVICE_FILES = Path("/dev/infiniband")
# NCCL passes over any other adapter that is listed there, such as AWS's EFA.
_LINK_LAYERS = ("InfiniBand", "Ethernet")


def has_active_port() -> bool:
    try:
        ports = [port for port in ADAPTERS.glob("*/ports/*") if "ACTIVE" in (port / "state").read_text()]
        is_usable = any((port / "link_layer").read_text().strip() in _LINK_LAYERS for port in ports)
    except OSError:
        return False
    return is_usable and any(DEVICE_FILES.glob("uverbs*"))


def uses_infiniband() -> bool:
    is_allowed = nccl_setting("NCCL_NET").lower() in ("", "ib", "ibext") and nccl_setting("NCCL_IB_DISABLE") != "1"
    return is_allowed and has_active_port()
