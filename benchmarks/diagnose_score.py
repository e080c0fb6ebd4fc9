"""Scores `unstall diagnose` on a folder of labelled logs: each NAME.log has its answer in NAME.expected.json.

An answer has `kind` and `suspect_ranks`. It may add other acceptable `kinds` and `suspect_ranks_also`, words that must
or must not appear (`advice_mentions`, `advice_avoids`, `summary_mentions`), and `most_processes`.

A log that diagnose_real_logs.json lists needs no such file: its answer is found there, by the log's checksum.
"""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

from unstall import UnstallError
from unstall.diagnose import Kind, Report, gather

_REAL_LOGS = Path(__file__).with_name("diagnose_real_logs.json")
_NO_FAULT = {Kind.HEALTHY.value, Kind.ENDED_BY_SCHEDULER.value}


def mistakes(report: Report, expected: dict[str, Any]) -> list[str]:
    """Return what is wrong with a report. A harmful mistake sends the user the wrong way, and starts with HARMFUL."""
    kind, kinds = report.verdict.kind.value, {expected["kind"], *expected.get("kinds", ())}
    suspects = [sorted(ranks) for ranks in (expected["suspect_ranks"], *expected.get("suspect_ranks_also", ()))]
    advice, summary = " ".join(report.advice).lower(), report.verdict.summary.lower()
    found = []
    if kind not in kinds:
        hides_a_fault = kind in _NO_FAULT and not kinds & {*_NO_FAULT, Kind.INSUFFICIENT_EVIDENCE.value}
        invents_a_fault = kinds <= _NO_FAULT and kind not in {*_NO_FAULT, Kind.INSUFFICIENT_EVIDENCE.value}
        found.append(f"{'HARMFUL: ' if hides_a_fault or invents_a_fault else ''}expected {expected['kind']}")
    if report.suspect_ranks not in suspects:
        innocent = set(report.suspect_ranks).difference(*suspects)
        found.append(f"{'HARMFUL: ' if innocent else ''}expected ranks {expected['suspect_ranks']}")
    found += [f"HARMFUL: advice has {word!r}" for word in expected.get("advice_avoids", ()) if word.lower() in advice]
    found += [f"advice lacks {word!r}" for word in expected.get("advice_mentions", ()) if word.lower() not in advice]
    found += [f"summary lacks {word!r}" for word in expected.get("summary_mentions", ()) if word.lower() not in summary]
    if len(report.evidence.processes) > expected.get("most_processes", float("inf")):
        found.append(f"found {len(report.evidence.processes)} processes")
    return found


def label_of(log: Path) -> dict[str, Any] | None:
    if (beside := log.with_suffix(".expected.json")).exists():
        return json.loads(beside.read_bytes())
    checksum = hashlib.sha256(log.read_bytes()).hexdigest()
    listed = json.loads(_REAL_LOGS.read_bytes())["logs"]
    return next((entry["label"] for entry in listed if entry["sha256"] == checksum), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    logs = sorted(parser.parse_args().folder.glob("*.log"))
    labels = {log: label for log in logs if (label := label_of(log))}
    unlabelled = [log.name for log in logs if log not in labels]
    if unlabelled or not logs:
        parser.error(f"no .expected.json for {', '.join(unlabelled)}" if logs else "the folder has no .log file")
    right = harmful = 0
    print("| Log | Verdict | Suspects | Result |\n|---|---|---|---|")
    for log in logs:
        try:
            report = Report.of(gather([log]))
        except UnstallError as error:
            print(f"| {log.stem} | | | refused: {error} |")
            continue
        found = mistakes(report, labels[log])
        right += not found
        harmful += any(mistake.startswith("HARMFUL") for mistake in found)
        print(f"| {log.stem} | {report.verdict.kind.value} | {report.suspect_ranks} | {'; '.join(found) or 'right'} |")
    print(f"\n{right} of {len(logs)} right ({right / len(logs):.0%}), {harmful} harmful")


if __name__ == "__main__":
    main()
