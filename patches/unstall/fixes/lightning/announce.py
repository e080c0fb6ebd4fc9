"""A job that is patched from outside should say so in its own log, with anything that was left out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unstall.engine import Patch, Target, engine
from unstall.fixes.lightning import LIGHTNING, SETUP, SOURCE
from unstall.messages import say

_last_line = ""


def summary() -> str:
    statuses = [status for status in engine.statuses() if status.name != PATCH.name]
    active = ", ".join(status.name for status in statuses if status.state == "applied")
    left_out: dict[str, list[str]] = {}
    for status in statuses:
        if status.reason and status.state in ("applied", "skipped", "off"):
            left_out.setdefault(status.reason, []).append(status.name)
    notes = "".join(f"; not {', '.join(names)} ({reason})" for reason, names in left_out.items())
    return " ".join(f"active: {active or 'no patches'}{notes}".split())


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
    why="Nothing in the job's log says which patches it ran with.",
    does="Prints at start-up what is in force.",
    library=replace(LIGHTNING, versions=">=2.0"),  # most useful on a release that the others skip
    targets=(Target(SETUP, _call_setup_hook),),
    upstream=f"{SOURCE}/pytorch/trainer/call.py",
    drop_when="the other patches do",
)
