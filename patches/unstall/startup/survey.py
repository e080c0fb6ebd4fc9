"""How each patch fits the libraries in this environment. It imports them, which takes seconds."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import Any

from unstall import api
from unstall.engine import engine
from unstall.engine.fit import loaded_version
from unstall.engine.patch import LAYER_TITLES
from unstall.fixes import PATCHES
from unstall.startup.environment import how_armed
from unstall.train.install import allow_import_without_gpu

FORMAT = 1


def survey() -> dict[str, Any]:
    api.apply()
    allow_import_without_gpu()  # as when an image is built
    with _output_hidden():
        engine.import_targets()
    packages = dict.fromkeys(package for patch in PATCHES for package in patch.library.packages)
    return {
        "format": FORMAT,
        "python": sys.executable,
        "switched_on_by": how_armed(),
        "libraries": {package: loaded_version(package) for package in packages if package in sys.modules},
        "patches": [
            dataclasses.asdict(engine.status(patch)) | {"layer": patch.layer, "does": patch.does} for patch in PATCHES
        ],
    }


def as_text(report: dict[str, Any]) -> str:
    if report["switched_on_by"]:
        headline = f"On for {report['python']}, through {report['switched_on_by']}."
    else:
        headline = f"Off for {report['python']}. With `unstall apply` or `unstall run`, a job would get this:"
    libraries = ", ".join(f"{name} {version}" for name, version in report["libraries"].items()) or "none loaded"
    width = max(len(patch["name"]) for patch in report["patches"])
    lines = [headline, f"Libraries: {libraries}"]
    for layer, title in LAYER_TITLES.items():
        lines += ["", f"{title}:"]
        lines += [_row(patch, width) for patch in report["patches"] if patch["layer"] == layer]
    return "\n".join(lines)


def _row(patch: dict[str, Any], width: int) -> str:
    row = f"{patch['name']:{width}}  {patch['state'].replace('_', ' '):10}  {patch['does']}"
    return f"{row}\n{'':{width}}  {'':10}  ({patch['reason']})" if patch["reason"] else row


@contextlib.contextmanager
def _output_hidden() -> Iterator[None]:
    """NeMo prints warnings to standard output as it is imported, which would break the JSON."""
    with open(os.devnull, "w") as nowhere, contextlib.ExitStack() as restore:
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            saved = os.dup(descriptor)
            restore.callback(os.close, saved)
            restore.callback(os.dup2, saved, descriptor)
            restore.callback(stream.flush)
            os.dup2(nowhere.fileno(), descriptor)
        yield
