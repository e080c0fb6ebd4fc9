"""A job on an NCCL that is known to hang runs for hours before it shows. We say so when the first group is made."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unstall.doctor import nccl_release
from unstall.doctor.finding import is_first_on_node
from unstall.engine import Patch, Target
from unstall.fixes.torch import NEW_GROUP, TORCH, is_nccl
from unstall.nccl import defects
from unstall.nccl.torch_build import TorchBuild, nccl_in_use

_checked = False


def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _checked
    if not _checked and is_nccl(args, kwargs) and is_first_on_node():
        _checked = True
        if nccl := nccl_in_use(TorchBuild.find()):
            for finding in nccl_release.findings(nccl.version, defects.setups_present(), nccl.static):
                if finding.level == "error":  # to this job it is a warning: the job goes on
                    what = f"This job runs on NCCL {nccl.version}. {finding.what}"
                    replace(finding, level="warning", what=what).say_once()
    return original(*args, **kwargs)


PATCH = Patch(
    name="nccl_warning",
    layer="remove_causes",
    why="Nothing says that a job runs on an NCCL that is known to hang.",
    does="Warns of an NCCL that is known to hang, with the command that fixes it.",
    library=TORCH,
    targets=(Target(NEW_GROUP, _new_group),),
    upstream=defects.SEND_COUNTER.source,
    drop_when="no supported container has such an NCCL",
)
