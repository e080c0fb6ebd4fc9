"""An old InfiniBand net plugin replaces NCCL's fixed transport with its own defective copy.

NCCL_NET=IB selects the built-in one. NCCL reads it as it makes a communicator, which is after the group is made.
"""

import os
from collections.abc import Callable
from typing import Any

from unstall.doctor import net_plugin
from unstall.doctor.finding import is_first_on_node
from unstall.engine import Patch, Target
from unstall.fixes.torch import NEW_GROUP, TORCH, is_nccl
from unstall.nccl.torch_build import TorchBuild, nccl_in_use

_checked = False


def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _checked
    if not _checked and is_nccl(args, kwargs):
        _checked = True
        if nccl := nccl_in_use(TorchBuild.find()):
            finding, bypass = net_plugin.check(nccl, may_bypass=True)
            if bypass:
                os.environ["NCCL_NET"] = "IB"
            if finding and finding.level != "note" and is_first_on_node():
                finding.say_once()
    return original(*args, **kwargs)


PATCH = Patch(
    name="net_plugin",
    layer="remove_causes",
    why="An old InfiniBand net plugin stops after 2^31 sends, whichever NCCL is loaded.",
    does="Bypasses an InfiniBand net plugin that may have the send limit.",
    library=TORCH,
    targets=(Target(NEW_GROUP, _new_group),),
    upstream=net_plugin.SOURCE,
    drop_when="no supported container has a plugin older than v2.5",
)
