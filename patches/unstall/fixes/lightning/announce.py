"""A job that is patched from outside should say so in its own log, with what it does about a stall, the NCCL
that it runs on, and anything that was left out.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Patch, PatchStatus, Target, engine
from unstall.fixes.lightning import LIGHTNING, SETUP, SOURCE
from unstall.messages import say
from unstall.nccl import pin
from unstall.nccl.torch_build import TorchBuild, nccl_in_use
from unstall.watch.inside import session
from unstall.watch.summary import describe_action, describe_limits

_last_line = ""


def summary() -> str:
    statuses = [status for status in engine.statuses() if status.name != PATCH.name]
    applied = sum(status.state == "applied" for status in statuses)
    patches = f"{applied or 'no'} patch{'' if applied == 1 else 'es'}"
    return " ".join(f"active: {'; '.join([*_watchdog(), *_nccl(), patches, *_left_out(statuses)])}".split())


def _watchdog() -> list[str]:
    if session.recorder is None:
        return ["no watchdog"]
    settings = session.settings
    return [describe_action(settings), describe_limits(settings), f"reports in {session.recorder.report_dir}"]


def _nccl() -> list[str]:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized() and "nccl" in str(distributed.get_backend())):
        return []
    nccl = nccl_in_use(TorchBuild.find())
    return [f"NCCL {nccl.version}, {'pinned' if pin.is_loaded(nccl) else 'not pinned'}"] if nccl else []


def _left_out(statuses: list[PatchStatus]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for status in statuses:
        if status.reason and status.state in ("applied", "skipped", "off"):
            by_reason.setdefault(status.reason, []).append(status.name)
    return [f"skipped {', '.join(names)} ({reason})" for reason, names in by_reason.items()] or ["none skipped"]


def _call_setup_hook(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    global _last_line
    result = original(trainer, *args, **kwargs)
    if getattr(trainer, "is_global_zero", False) and (line := summary()) != _last_line:
        _last_line = line
        say(line)
    return result


PATCH = Patch(
    name="announce",
    layer="survive",
    why="Nothing in the job's log says whether it is watched, on which NCCL it runs, or what was skipped.",
    does="Prints at start-up what is in force.",
    library=replace(LIGHTNING, versions=">=2.0"),  # most useful on a release that the others skip
    targets=(Target(SETUP, _call_setup_hook),),
    upstream=f"{SOURCE}/pytorch/trainer/call.py",
    drop_when="the other patches do",
)
