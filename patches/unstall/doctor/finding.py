"""One thing that a check has found."""

import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from unstall.messages import say
from unstall.nccl.defects import Level

_said: set[tuple[str, str]] = set()  # by id and fix, which stay the same however a finding is worded


@dataclass(frozen=True)
class Finding:
    """A problem, when it strikes and how to fix it. The fields are keys of `unstall doctor --json`."""

    id: str
    level: Level
    """An error can hang this job. A warning hides a hang or loses work. A note needs a set-up that is not seen here."""
    what: str
    when: str
    fix: str
    source: str = ""

    def text(self) -> str:
        parts = {"When": self.when, "Fix": self.fix, "Source": self.source}
        details = (f"  {title + ':':8}{part}" for title, part in parts.items() if part)
        return "\n".join([f"{self.level} [{self.id}]: {self.what}", *details])

    def say_once(self) -> None:
        if (self.id, self.fix) not in _said:
            _said.add((self.id, self.fix))
            say(self.text())


def pin_command(version: Version | None = None) -> str:
    """As it must be typed here: a bare checkout has no `unstall`, and another Python's would pin that Python."""
    arguments = f"pin --version {version}" if version else "pin"
    found = shutil.which("unstall")
    if found and Path(found).parent == Path(sys.executable).parent:
        return f"unstall nccl {arguments}"
    if (script := Path(sys.executable).with_name("unstall")).is_file():
        return f"{shlex.quote(str(script))} nccl {arguments}"
    root = shlex.quote(str(Path(__file__).resolve().parents[2]))
    return f"PYTHONPATH={root} {shlex.quote(sys.executable)} -m unstall.cli.nccl {arguments}"


def is_first_on_node() -> bool:
    return (os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or "0") == "0"
