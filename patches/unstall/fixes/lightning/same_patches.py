"""Ranks with different patches would issue different collectives and hang, and different NCCL releases need not
agree on how to run one. We make either an error at start-up.

The check uses the process group's store and Lightning's own set-up barriers. It adds no collective, so it also
catches a rank that runs no patches at all.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, engine
from unstall.errors import RanksDisagree
from unstall.fixes.lightning import LIGHTNING, SETUP, SOURCE
from unstall.fixes.lightning._notes import peek, post
from unstall.fixes.lightning._sides import name_ranks, outside_majority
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
    post(store, str(trainer.global_rank), mine)
    store.add(mine, 1)
    original(trainer)  # ends in a barrier, so every patched rank has written
    if store.add(mine, 0) == trainer.world_size:
        return
    if store.add("readers", 1) == 1:  # one rank reads what all wrote, however many there are
        store.set("sides", json.dumps(_read_sides(store, trainer.world_size)))
    sides = json.loads(store.get("sides"))
    if len(sides) > 1:
        told = [f"{name_ranks(ranks)} {'have' if ranks[1:] else 'has'} {what}" for what, ranks in sides.items()]
        raise RanksDisagree(
            f"ranks run different patches or NCCL releases: {', but '.join(told)}. "
            "Give every rank the same install, pin, UNSTALL, UNSTALL_SKIP and UNSTALL_NCCL.",
            "op_mismatch",
            outside_majority(sides.values(), trainer.world_size),
        )


def _read_sides(store: Any, world_size: int) -> dict[str, list[int]]:
    sides = defaultdict(list)
    for rank in range(world_size):
        sides[peek(store, str(rank)) or _UNPATCHED].append(rank)
    return sides


PATCH = Patch(
    name="same_patches",
    layer="remove_causes",
    why="Ranks that run different patches or NCCL releases can hang at the first step.",
    library=LIGHTNING,
    targets=(reviewed(SETUP, _call_setup_hook),),
    upstream=f"{SOURCE}/pytorch/trainer/call.py",
    drop_when="no patch changes a collective",
)
