"""The known defects of NCCL's releases: the one reader of defects.json. Imports no torch.

`unstall doctor` warns of the table's `defects`. Its `rarer_defects` are named only after a hang. Its `torch_wheels`
give the NCCL that PyPI's Linux wheels of torch bring: containers bring their own. Its `pins` are releases to move to,
with another for a processor that has no wheel of one.
"""

import json
import os
import platform
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.version import Version

from unstall.nccl.variables import nccl_setting

Level = Literal["error", "warning", "note"]
LEVELS: tuple[Level, ...] = ("error", "warning", "note")


@dataclass(frozen=True)
class Defect:
    """One row of the table."""

    first: str | None
    """The first release that has it, if that is established."""
    fixed: str
    what: str
    id: str = ""
    level: Level | None = None
    """None for a rarer defect."""
    when: str = ""
    needs: str = ""
    """A special set-up without which it cannot happen: one of `setups_present`."""
    workaround: str = ""
    source: str = ""

    def level_with(self, setups: Collection[str]) -> Level:
        return self.level if self.level and (not self.needs or self.needs in setups) else "note"

    def describe(self) -> str:
        """As a clause, for a list of candidates."""
        only_when = f", {_clause(self.when)}" if self.needs or self.level == "note" else ""
        since = f"from {self.first}, " if self.first else ""
        return f"{_clause(self.what)}{only_when} ({since}fixed in {self.fixed})"


def _clause(sentences: str) -> str:
    first = sentences.partition(". ")[0].removesuffix(".")
    return first if first[1].isupper() else first[0].lower() + first[1:]


def _rarity(defect: Defect) -> int:
    return LEVELS.index(defect.level or "note") + (1 if defect.needs else 0)


_TABLE = json.loads(Path(__file__).with_suffix(".json").read_bytes())

CHECKED = {row["id"]: Defect(**row) for row in _TABLE["defects"]}
"""Those that the doctor warns of, by id."""
DEFECTS = (*sorted(CHECKED.values(), key=_rarity), *(Defect(**row) for row in _TABLE["rarer_defects"]))
"""All of them, the likeliest first."""
SEND_COUNTER = CHECKED["send_limit"]
LAUNCH_BLOCKING = CHECKED["launch_blocking"]


def parse(version: str) -> tuple[int, ...]:
    """Never raises, since the text may come from a damaged log."""
    return tuple(int(part) for part in version.split(".") if part.isdecimal())


def affects(defect: Defect, version: str | Version) -> bool:
    return parse(defect.first or "") <= parse(str(version)) < parse(defect.fixed)


def checked_in(version: Version) -> list[Defect]:
    return [defect for defect in CHECKED.values() if affects(defect, version)]


def version_in(settings: dict[str, str]) -> str | None:
    """The version that NCCL printed in a log, or else the one in the wheel of the torch version that was printed."""
    return settings.get("nccl") or _TABLE["torch_wheels"].get(".".join(settings.get("torch", "").split(".")[:2]))


def _pins() -> list[tuple[Version, Version]]:
    return [(Version(row["from"]), Version(row.get(platform.machine(), row["pin"]))) for row in _TABLE["pins"]]


def recommended(current: Version | None) -> Version:
    """The release to move to. It may be no newer than `current`, which then needs no pin."""
    return max(pin for start, pin in _pins() if start <= (current or Version("0")))


def first_pin_without(defect: Defect) -> Version:
    return min(pin for _, pin in _pins() if pin >= Version(defect.fixed))


def setups_present(cuda_graphs: bool = False) -> set[str]:
    """The special set-ups that this process has."""
    present = {
        "launch_blocking": os.environ.get("CUDA_LAUNCH_BLOCKING", "").strip() == "1",
        "collnet": nccl_setting("NCCL_COLLNET_ENABLE") == "1",
        "aarch64": platform.machine() == "aarch64",
        "cuda_graphs": cuda_graphs,
    }
    return {name for name, found in present.items() if found}
