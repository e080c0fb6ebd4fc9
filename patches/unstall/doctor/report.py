"""The report of `unstall doctor`: the checks, in a process that starts as a job would."""

import ctypes
import dataclasses
import importlib
import os
import socket
import sys
from pathlib import Path
from typing import Any

from unstall.doctor import checks, job_checks, own_settings
from unstall.doctor.finding import Finding
from unstall.doctor.job_checks import Config
from unstall.engine import Settings
from unstall.errors import UnstallError
from unstall.nccl import defects, library, pin
from unstall.nccl.defects import LEVELS
from unstall.nccl.library import Nccl
from unstall.nccl.torch_build import TorchBuild, nccl_in_use
from unstall.settings import is_off

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Watchdog:
    """What the watchdog of a job would do, in words, and where it would write."""

    action: str
    limits: str
    report_dir: str


def examine(
    libnccl: Path | None, config: Config | None, settings: Settings, hook: str | None, watchdog: Watchdog | None
) -> dict[str, Any]:
    """`hook` is what has armed the start-up hook in this very process, if anything has."""
    hooked = hook is not None
    build = TorchBuild.find()
    nccl = library.load(library.locate(libnccl)) if libnccl else _load_as_a_job_would(build)
    pinned = nccl is not None and libnccl is None and nccl.path == pin.chosen()
    found: list[Finding | None] = [*checks.run(build, nccl, config, "net_plugin" not in settings.switched_off)]
    if build and not libnccl:
        found.append(_unhooked_pin(build) if pinned and not hooked else checks.idle_pin(build))
    if nccl is None:
        what = f"{sys.executable} has no torch with NCCL, so no NCCL was checked."
        found.append(Finding("no_nccl", "warning", what, "Now.", "run this with the job's Python, or add --nccl LIB"))
    found += [*own_settings.unknown_variables(), own_settings.switched_off(hooked)]
    if watchdog:
        is_multi_node = job_checks.is_multi_node(config or {}) or os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
        found.append(own_settings.report_folder(watchdog.report_dir, is_multi_node))
    findings = checks.worst_first(found)
    return {
        "format": FORMAT,
        "ok": all(finding.level != "error" for finding in findings),
        "host": socket.gethostname(),
        "python": sys.executable,
        "switched_on_by": None if is_off() else hook,
        "watchdog": watchdog and dataclasses.asdict(watchdog),
        "torch": build and {"version": str(build.version), "cuda": build.cuda},
        "nccl": nccl
        and {"version": str(nccl.version), "path": str(nccl.path), "pinned": pinned, "static": nccl.static},
        "config_checked": config is not None,
        "findings": [dataclasses.asdict(finding) for finding in findings],
    }


def as_text(report: dict[str, Any]) -> str:
    torch, nccl = report["torch"], report["nccl"]
    head = [f"Python  {report['python']}, on {report['host']}"]
    if torch:
        head.append(f"torch   {torch['version']}, " + (f"CUDA {torch['cuda']}" if torch["cuda"] else "without CUDA"))
    if nccl:
        how = "static" if nccl["static"] else "pinned" if nccl["pinned"] else "not pinned"
        if nccl["pinned"] and not report["switched_on_by"]:
            how += " only for a job that has the hook"
        head.append(f"NCCL    {nccl['version']}, {how}, from {nccl['path']}")
    head.append(f"Hook    on, through {report['switched_on_by']}" if report["switched_on_by"] else "Hook    off")
    if watchdog := report["watchdog"]:
        head += [f"Stalls  {watchdog['action']}", f"        {watchdog['limits']}", f"Reports {watchdog['report_dir']}"]
    else:
        head.append("Stalls  no watchdog")
    levels = [finding["level"] for finding in report["findings"]]
    tally = ", ".join(f"{levels.count(level)} {level}{'s' * (levels.count(level) != 1)}" for level in LEVELS)
    hint = "" if report["config_checked"] else " Add --config FILE to check a training config too."
    findings = (Finding(**finding).text() for finding in report["findings"])
    return "\n\n".join(["\n".join(head), *findings, f"{tally}.{hint}"])


def _load_as_a_job_would(build: TorchBuild | None) -> Nccl | None:
    pin.load()
    if build and build.backend and build.links_nccl_dynamically:
        try:
            ctypes.CDLL(str(build.backend.path))  # the loader makes the same choice, in less time than an import
        except OSError:
            try:
                importlib.import_module("torch")  # it knows more places to look
            except (ImportError, OSError, ValueError) as error:
                raise UnstallError(f"torch does not load: {error}") from None
    return nccl_in_use(build)


def _unhooked_pin(build: TorchBuild) -> Finding | None:
    own = build.own_nccl
    setups = defects.setups_present()
    if own is None or all(defect.level_with(setups) == "note" for defect in defects.checked_in(own.version)):
        return None
    what = f"The pin holds only under `unstall run` and the training script. Any other Python gets NCCL {own.version}."
    return Finding("pin_not_everywhere", "warning", what, "When a job is started in another way.", "unstall apply")
