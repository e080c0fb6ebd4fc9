"""throughput.py's figures, held against their targets."""

from dataclasses import dataclass, field
from typing import Any

from paired.measure import BusyShare
from paired.spread import Comparison, Spread

BUSY_RATIO, BUSY_TARGET = 1.5, 0.99
MARKS_TARGET = 1.01


@dataclass
class Figures:
    syncs: dict[str, list[dict[str, float]]]
    """Side -> for each rank, the count a step at each call site."""
    collectives: dict[str, list[dict[str, dict[str, float]]]]
    """The same, under each purpose."""
    step_seconds: dict[str, Comparison]
    """`cpu`, and on physical GPUs `wall`."""
    log_seconds: dict[str, Comparison]
    simulated_busy_share: dict[float, dict[str, BusyShare]] = field(default_factory=dict)
    """By the device's work over the host's time."""
    marks_ratio: Spread | None = None
    """A patched step's CPU time with the device marks over that without. A job of one rank has no marks."""


@dataclass(frozen=True)
class Row:
    measure: str
    stock: str
    patched: str
    ratio: str = ""
    target: str = ""
    met: bool = True


def rows(figures: Figures) -> list[Row]:
    syncs = {side: _most(ranks) for side, ranks in figures.syncs.items()}
    control = {
        side: _most([rank["logging or control"] for rank in ranks]) for side, ranks in figures.collectives.items()
    }
    found = [
        Row("Implicit syncs a step", *_counts(syncs), target="0", met=syncs["patched"] == 0),
        Row(
            "Logging and control collectives a step",
            *_counts(control),
            target="fewer",
            met=control["patched"] < control["stock"],
        ),
        _no_dearer("Host CPU a step, ms", figures.step_seconds["cpu"], 1e3),
        *(_no_dearer(f"One self.log, {kind}, us", cost, 1e6) for kind, cost in figures.log_seconds.items()),
    ]
    if marks := figures.marks_ratio:
        measure, target = "Device marks: host CPU a step, on / off", f"at most {MARKS_TARGET}"
        found.append(Row(measure, "", "", marks.scaled(1, 3), target, met=marks.median <= MARKS_TARGET))
    if wall := figures.step_seconds.get("wall"):
        found.append(Row("Wall time a step, ms", *cells(wall, 1e3)))
    return found + [_busy(ratio, sides) for ratio, sides in sorted(figures.simulated_busy_share.items())]


def cells(comparison: Comparison, factor: float) -> tuple[str, str, str]:
    return comparison.stock.scaled(factor, 1), comparison.patched.scaled(factor, 1), comparison.ratio.scaled(1, 3)


def as_text(table: list[Row]) -> str:
    lines = [("", "stock", "patched", "patched/stock", "target" if any(row.target for row in table) else "")]
    for row in table:
        verdict = f"{row.target}: {'met' if row.met else 'MISSED'}" if row.target else ""
        lines.append((row.measure, row.stock, row.patched, row.ratio, verdict))
    widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)]
    return "\n".join("".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _most(ranks: list[dict[str, float]]) -> float:
    return max(sum(sites.values()) for sites in ranks)


def _counts(sides: dict[str, Any]) -> tuple[str, str]:
    return f"{sides['stock']:.1f}", f"{sides['patched']:.1f}"


def _no_dearer(measure: str, cost: Comparison, factor: float) -> Row:
    return Row(measure, *cells(cost, factor), target="at most 1", met=cost.ratio.median <= 1)


def _busy(ratio: float, sides: dict[str, BusyShare]) -> Row:
    stock, patched = (
        f"{side.share * 100:.1f} ({side.turns.low * 100:.1f}-{side.turns.high * 100:.1f})"
        for side in (sides["stock"], sides["patched"])
    )
    measure = f"Simulated busy %, device/host {ratio:g} (came to {sides['stock'].device_over_host:.2f})"
    if ratio != BUSY_RATIO:
        return Row(measure, stock, patched)
    return Row(measure, stock, patched, target="at least 99", met=sides["patched"].share >= BUSY_TARGET)
