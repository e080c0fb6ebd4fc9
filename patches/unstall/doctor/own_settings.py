"""Findings about unstall's own set-up: a misspelt variable, a hook that is off, a report folder that will not do."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from unstall import settings
from unstall.doctor.finding import Finding, is_first_on_node
from unstall.doctor.job_checks import is_node_local


def unknown_variables() -> Iterator[Finding]:
    for name, nearest in settings.unknown_variables().items():
        what = f"{name} is not a setting, and has no effect. Did you mean {nearest}?"
        yield Finding("unknown_setting", "warning", what, "", f"unset {name}")


def warn_of_unknown_variables() -> None:
    if is_first_on_node() and not settings.is_off():
        for finding in unknown_variables():
            finding.say_once()


def switched_off(hooked: bool) -> Finding | None:
    if settings.is_off():
        what, fix = "UNSTALL=off is set.", "unset UNSTALL"
    elif not hooked:
        what = "The start-up hook is not in force in this Python. Only the training script does without it."
        fix = (
            "unstall apply; or put `unstall run --` before the command. If PYTHONPATH should carry the hook into a "
            "container, give srun --container-env=PYTHONPATH, or the image's own value wins"
        )
    else:
        return None
    when = "A job started like this command runs as stock, with no patches, no pin and no watchdog."
    return Finding("not_switched_on", "warning", what, when, fix)


def report_folder(folder: str, is_multi_node: bool) -> Finding | None:
    """The folder need not exist yet, and is not made."""
    fix = f"export {settings.variable_name('report_dir')}=FOLDER, on a file system that every node mounts"
    path = Path(os.path.realpath(folder))
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        what = f"The report folder {folder} cannot be written ({nearest}: {error.strerror})."
        when = "After a stall: the report is lost with the node's temporary files, and nodes cannot share a verdict."
        return Finding("report_folder", "warning", what, when, fix)
    is_on_root_file_system = not any(map(os.path.ismount, (nearest, *nearest.parents[:-1])))
    if is_multi_node and (is_on_root_file_system or is_node_local(str(path))):
        what = f"The report folder {folder} seems to be local to this node or container."
        return Finding("report_folder", "warning", what, "After a stall: each node judges from its own ranks.", fix)
    return None
