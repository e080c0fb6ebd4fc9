"""A libnccl that is loaded after torch changes nothing, and raises nothing. We say so when a group is made."""

from collections.abc import Callable
from typing import Any

from unstall.doctor import checks
from unstall.doctor.finding import is_first_on_node
from unstall.engine import Patch, Target
from unstall.fixes.torch import NEW_GROUP, SOURCE, TORCH, is_nccl
from unstall.nccl.torch_build import TorchBuild

_checked = False


def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _checked
    if not _checked and is_nccl(args, kwargs) and is_first_on_node():
        _checked = True
        if (build := TorchBuild.find()) and (finding := checks.idle_pin(build)):
            finding.say_once()
    return original(*args, **kwargs)


PATCH = Patch(
    name="idle_pin",
    layer="remove_causes",
    why="Nothing says that a job runs on torch's own NCCL although another is pinned.",
    does="Warns when the pinned NCCL is not the one in use.",
    library=TORCH,
    targets=(Target(NEW_GROUP, _new_group),),
    upstream=f"{SOURCE}/__init__.py#L152",
    drop_when="the pin does",
)
