"""The checks as a job starts."""

import importlib

from unstall import settings
from unstall.doctor import checks, job_checks
from unstall.doctor.finding import is_first_on_node, pin_command
from unstall.doctor.job_checks import Config
from unstall.engine import engine
from unstall.errors import UnstallError
from unstall.nccl import defects, fabric, pin
from unstall.nccl.torch_build import TorchBuild, nccl_in_use

OVERRIDE = "UNSTALL_ALLOW_DEFECTIVE_NCCL"


def check_job(config: Config) -> None:
    """Print what is worse than a note, and refuse a multi-node job on an NCCL whose defect can strike it."""
    build = TorchBuild.find()
    if settings.is_off() or build is None:
        return
    importlib.import_module("torch")
    nccl = nccl_in_use(build)
    may_bypass = "net_plugin" not in engine.settings.switched_off
    findings = checks.worst_first([*checks.run(build, nccl, config, may_bypass), checks.idle_pin(build)])
    for finding in findings:
        if finding.level != "note" and is_first_on_node():
            finding.say_once()

    fatal = [finding for finding in findings if finding.level == "error" and finding.id in defects.CHECKED]
    if not fabric.uses_infiniband():
        fatal = [finding for finding in fatal if finding.id != defects.SEND_COUNTER.id]
    overridden = settings.is_on(OVERRIDE)
    if nccl and fatal and job_checks.is_multi_node(config) and not overridden:
        lines = [f"NCCL {nccl.version} can hang a multi-node job. {' '.join(finding.what for finding in fatal)}"]
        lines += [
            "To fix it, in each node's environment:",
            *(f"  {fix}" for fix in dict.fromkeys(f.fix for f in fatal)),
        ]
        if not nccl.static:
            lines += ["In a throw-away container, once, with FOLDER mounted on every node:"]
            lines += [f"  {pin_command()} --into FOLDER", f"  export {pin.VARIABLE}=FOLDER"]
        raise UnstallError("\n".join([*lines, "To run as it is:", f"  export {OVERRIDE}=1"]))
