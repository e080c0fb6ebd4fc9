"""Arm the start-up hook for a whole Python environment, or for one command."""

import os
import signal
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from unstall.errors import UnstallError

BOOT_FOLDER = Path(__file__).resolve().parent / "boot"
# Late in the alphabet: Python reads .pth files in order, and an editable install's must come first.
_FILE_NAME = "zz_unstall.pth"
_HOOK = """\
try:
    from unstall.startup.hook import arm
except ImportError:
    pass
else:
    arm()
"""
_CONTENT = (
    f"# Written by `unstall apply`. `unstall revert` removes it; so can you.\nimport sys; exec({_HOOK!r}, {{}})\n"
)


def hook_file() -> Path:
    user_site = Path(site.getusersitepackages())
    installed_for_user = site.ENABLE_USER_SITE and user_site in Path(__file__).parents
    return (user_site if installed_for_user else Path(sysconfig.get_path("purelib"))) / _FILE_NAME


def how_armed() -> str | None:
    """What switches the patches on in a Python started from here, if anything."""
    if hook_file().exists():
        return str(hook_file())
    on_path = any(
        Path(folder).resolve() == BOOT_FOLDER for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    )
    return "PYTHONPATH" if on_path else None


def is_installed() -> bool:
    """Whether a new Python finds unstall. It need not: `python /path/to/patches/unstall` runs with no install."""
    probe = [sys.executable, "-c", "import unstall.startup.hook"]
    return subprocess.run(probe, cwd=BOOT_FOLDER, capture_output=True).returncode == 0


def install_hook() -> bool:
    """Returns whether anything changed."""
    path = hook_file()
    if path.exists() and path.read_bytes() == _CONTENT.encode():
        return False
    partial = path.with_suffix(f".{os.getpid()}")  # a Python that starts meanwhile must not read half a line
    try:
        partial.write_text(_CONTENT)
        partial.chmod(0o644)  # the job may run as another user
        partial.replace(path)
    except OSError as error:
        raise UnstallError(
            f"cannot write to {path.parent} ({error.strerror}). Put `unstall run --` before your command instead, or "
            f"add {BOOT_FOLDER} to PYTHONPATH. Neither needs write access."
        ) from None
    return True


def remove_hook() -> bool:
    """Returns whether anything changed."""
    path = hook_file()
    if not path.exists():
        return False
    try:
        path.unlink()
    except OSError as error:
        raise UnstallError(f"cannot remove {path} ({error.strerror}). Set UNSTALL=off for stock behaviour.") from None
    return True


def run_with_hook(command: tuple[str, ...], settings: dict[str, str]) -> None:
    """Become `command`, so that its signals and exit code are its own."""
    search_path = os.pathsep.join(filter(None, [str(BOOT_FOLDER), os.environ.get("PYTHONPATH")]))
    sys.stdout.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | settings | {"PYTHONPATH": search_path})
    except OSError as error:
        raise UnstallError(f"cannot run {command[0]!r}: {error.strerror}.") from None
