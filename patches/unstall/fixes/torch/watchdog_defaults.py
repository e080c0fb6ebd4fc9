"""torch 2.1, and torchrun on any release, answer a timeout by aborting the communicators, which can itself hang. Until
2.11 the flight recorder is off, so the timeout leaves no record either.

torch reads these variables as it makes a group, so we fill in the missing ones just before.
"""

import os
from collections.abc import Callable
from typing import Any

from packaging.version import Version

from unstall.doctor.watchdog_variables import safe_defaults
from unstall.engine import Patch, Target
from unstall.engine.fit import loaded_version
from unstall.fixes.torch import NEW_GROUP, SOURCE, TORCH, is_nccl


def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if is_nccl(args, kwargs):
        version = Version(loaded_version("torch"))
        os.environ.update(safe_defaults(Version(version.base_version), version.is_prerelease))
    return original(*args, **kwargs)


PATCH = Patch(
    name="watchdog_defaults",
    layer="survive",
    why="A timeout can hang in NCCL's abort, and leaves no record of the collectives.",
    does="Has torch end the process on a timeout, and record its collectives.",
    library=TORCH,
    targets=(Target(NEW_GROUP, _new_group),),
    upstream=f"{SOURCE}/distributed/elastic/agent/server/local_elastic_agent.py#L250",
    drop_when="torchrun stops asking for mode 1",
)
