"""Read and compare what probe.py recorded."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class RankRecord:
    syncs: list[dict[str, int]]
    """For each steady step, the count at each call site."""
    validation_syncs: list[dict[str, int]]
    logged: list[tuple[int, dict[str, Any]]]
    weights: str

    def syncs_per_step(self) -> float:
        return sum(sum(step.values()) for step in self.syncs) / len(self.syncs)

    def series(self, name: str) -> list[float]:
        return [values[name] for _, values in self.logged if name in values]

    def logged_without_timings(self) -> list[tuple[int, dict[str, str]]]:
        """Values as reprs, which keep every bit and the type, and let NaN equal NaN. Timings keep their key."""
        return [
            (
                step,
                {
                    name: "" if name.endswith(("timing in s", "per_sec_per_gpu")) else repr(value)
                    for name, value in values.items()
                },
            )
            for step, values in self.logged
        ]


def read_records(folder: Path, ranks: int) -> list[RankRecord]:
    return [RankRecord(**json.loads((folder / f"rank{rank}.json").read_text())) for rank in range(ranks)]
