"""NCCL's settings as NCCL itself reads them: the environment, then its configuration files."""

import os
from pathlib import Path


def nccl_setting(name: str) -> str:
    if name in os.environ:
        return os.environ[name].strip()
    for file in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        try:
            lines = Path(file).read_text(errors="replace").splitlines()
        except OSError:
            continue
        for key, equals, value in (line.partition("=") for line in lines):
            if equals and key == name:
                return value.strip()
    return ""


def show_warnings() -> None:
    """Have NCCL print its warnings, a link error among them, unless the user has chosen a level."""
    if not nccl_setting("NCCL_DEBUG"):
        os.environ.setdefault("NCCL_DEBUG", "WARN")
