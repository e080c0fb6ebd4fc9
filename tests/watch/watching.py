"""Run one of `watched_jobs` under the monitor, and read what came of it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import watched_jobs
from watched_jobs import LIMIT, fit

import unstall
from injecting import faults
from ranks import launch


def _rank(rank, name, folder, settings):
    os.chdir(folder)
    unstall.apply(**{"stall_after": LIMIT, "on_stall": "exit", "report_dir": "reports"} | settings)
    try:
        fit(name)
    except LookupError:
        return "handled"


@dataclass
class Watched:
    outcomes: list
    reports: list

    @property
    def statuses(self):
        return [outcome.exit_code for outcome in self.outcomes]

    @property
    def output(self):
        return "".join(outcome.output for outcome in self.outcomes)

    @property
    def verdict(self):
        (report,) = self.reports
        return report["kind"], report["suspect_ranks"]


def reports_under(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).rglob("report.json"))]


def watch(name, folder, **settings):
    return Watched(launch(_rank, 3, name, folder, settings), reports_under(folder))


def line_of(comment):
    """`FILE:NUMBER` of the line that ends in this comment, in a job or in one of the injector's faults."""
    (found,) = [
        f"{path.name}:{number}"
        for path in (Path(watched_jobs.__file__), Path(faults.__file__))
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if line.endswith(f"# {comment}")
    ]
    return found
