"""The known defects of one NCCL release, each with the command that fixes it."""

from collections.abc import Collection

from packaging.version import Version

from unstall.doctor.finding import Finding, pin_command
from unstall.nccl import defects
from unstall.nccl.defects import Defect


def findings(version: Version, setups: Collection[str] = (), static: bool = False) -> list[Finding]:
    return [
        Finding(
            defect.id,
            defect.level_with(setups),
            f"{defect.what} NCCL {defect.fixed} fixes it.",
            defect.when,
            ", or ".join(filter(None, [defect.workaround, _upgrade(version, defect, static)])),
            defect.source,
        )
        for defect in defects.checked_in(version)
    ]


def _upgrade(version: Version, defect: Defect, static: bool) -> str:
    if static:
        return "pip install --upgrade torch (this build links NCCL statically, so a pin cannot help)"
    is_enough = defects.recommended(version) >= Version(defect.fixed)
    return pin_command(None if is_enough else defects.first_pin_without(defect))
