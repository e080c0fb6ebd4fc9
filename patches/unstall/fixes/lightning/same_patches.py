"""Ranks with different patches would issue different collectives and hang, and different NCCL releases need not
agree on how to run one. We make either an error at start-up.

The check uses the process group's store and Lightning's own set-up barriers. It adds no collective, so it also
catches a rank that runs no patches at all.
"""

import itertools
from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, engine
from unstall.errors import UnstallError
from unstall.fixes.lightning import LIGHTNING, SETUP, SOURCE
from unstall.fixes.reviewed import reviewed
from unstall.nccl.torch_build import TorchBuild, nccl_in_use

_UNPATCHED = "no patches (UNSTALL=off, or unstall.apply() was not called)"
_setups = itertools.count()


def _describe_patches() -> str:
    left_out = [status.name for status in engine.statuses() if status.state in ("off", "skipped")]
    return f"{'all but ' + ','.join(left_out) if left_out else 'all patches'} with vote_lag={engine.settings.vote_lag}"


def _describe_nccl() -> str:
    nccl = nccl_in_use(TorchBuild.find()) if "nccl" in str(torch.distributed.get_backend()) else None
    return f" on NCCL {nccl.version}" if nccl else ""


def _call_setup_hook(original: Callable[..., None], trainer: Any) -> None:
    distributed = torch.distributed
    if trainer.world_size == 1 or not (distributed.is_available() and distributed.is_initialized()):
        return original(trainer)
    store = distributed.PrefixStore(f"unstall/{next(_setups)}", distributed.distributed_c10d._get_default_store())
    mine = _describe_patches() + _describe_nccl()
    store.set(str(trainer.global_rank), mine)
    store.add(mine, 1)
    original(trainer)  # ends in a barrier, so every patched rank has written
    if store.add(mine, 0) == trainer.world_size:
        return
    for rank in range(trainer.world_size):
        theirs = store.compare_set(str(rank), "", _UNPATCHED).decode()  # a plain get would wait for a missing key
        if theirs != mine:
            raise UnstallError(
                f"ranks run different patches or NCCL releases: rank {trainer.global_rank} has {mine}, but rank {rank} "
                f"has {theirs}. Give every rank the same install, pin, UNSTALL, UNSTALL_SKIP and UNSTALL_NCCL."
            )


PATCH = Patch(
    name="same_patches",
    why="Ranks that run different patches or NCCL releases can hang at the first step.",
    library=LIGHTNING,
    targets=(reviewed(SETUP, _call_setup_hook),),
    upstream=f"{SOURCE}/pytorch/trainer/call.py",
    drop_when="no patch changes a collective",
)
