"""Ranks with different patches would issue different collectives and hang, and different NCCL releases need not
agree on how to run one. We make either an error at start-up.

The check uses the process group's store and Lightning's own set-up barriers. It adds no collective, so it also
catches a rank that runs no patches at all.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, engine
from unstall.errors import RanksDisagree
from unstall.fixes.lightning import LIGHTNING, NEW_ATTEMPT, SETUP, SOURCE, spans_several_ranks
from unstall.fixes.reviewed import reviewed
from unstall.majority import minority, name_ranks
from unstall.nccl.torch_build import TorchBuild, nccl_in_use
from unstall.ranks.store import Store, attempt_store

_UNPATCHED = "no patches (UNSTALL=off, or unstall.apply() was not called)"


def _describe_patches() -> str:
    left_out = [status.name for status in engine.statuses() if status.state in ("off", "skipped")]
    return f"{'all but ' + ','.join(left_out) if left_out else 'all patches'} with vote_lag={engine.settings.vote_lag}"


def _describe_nccl() -> str:
    nccl = nccl_in_use(TorchBuild.find()) if "nccl" in str(torch.distributed.get_backend()) else None
    return f" on NCCL {nccl.version}" if nccl else ""


def _call_setup_hook(original: Callable[..., None], trainer: Any) -> None:
    if not spans_several_ranks(trainer):
        return original(trainer)
    store, mine = attempt_store("patches"), _describe_patches() + _describe_nccl()
    store.post(str(trainer.global_rank), mine)
    store.increment(mine)
    original(trainer)  # ends in a barrier, so every patched rank has written
    if store.count(mine) == trainer.world_size:
        return
    if store.increment("readers") == 1:  # one rank reads what all wrote, however many there are
        store.post("sides", json.dumps(_read_sides(store, trainer.world_size)))
    sides = json.loads(store.wait_for("sides"))
    if len(sides) > 1:
        told = [f"{name_ranks(ranks)} {'have' if ranks[1:] else 'has'} {what}" for what, ranks in sides.items()]
        raise RanksDisagree(
            f"ranks run different patches or NCCL releases: {', but '.join(told)}. "
            "Give every rank the same install, pin, UNSTALL, UNSTALL_SKIP and UNSTALL_NCCL.",
            "op_mismatch",
            minority(list(sides.values())),
        )


def _read_sides(store: Store, world_size: int) -> dict[str, list[int]]:
    sides = defaultdict(list)
    for rank in range(world_size):
        sides[store.peek(str(rank)) or _UNPATCHED].append(rank)
    return sides


PATCH = Patch(
    name="same_patches",
    layer="remove_causes",
    why="Ranks that run different patches or NCCL releases can hang at the first step.",
    does="Stops a job whose ranks differ in their patches or NCCL.",
    library=LIGHTNING,
    targets=(NEW_ATTEMPT, reviewed(SETUP, _call_setup_hook)),
    upstream=f"{SOURCE}/pytorch/trainer/call.py",
    drop_when="no patch changes a collective",
)
