import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from unstall.doctor import job_config
from unstall.doctor.report import Watchdog, as_text, examine
from unstall.engine import Settings
from unstall.errors import UnstallError
from unstall.fixes import PATCHES
from unstall.fixes.torch.orderly_exit import teardown_limit
from unstall.startup import hook
from unstall.startup.environment import how_armed
from unstall.train import settings as keys
from unstall.watch.settings import WatchSettings
from unstall.watch.summary import describe_action, describe_limits

CANNOT_CHECK = 2


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--nccl", "libnccl", type=Path, metavar="LIB", help="Check this libnccl, not the one that torch loads.")
@click.option("--config", type=Path, metavar="FILE", help="Check this training config too, with any OVERRIDES.")
@click.argument("overrides", nargs=-1)
def doctor(as_json: bool, libnccl: Path | None, config: Path | None, overrides: tuple[str, ...]) -> None:
    """Look for the known causes of hangs, and show whether the hook, the pin and the watchdog are in force.

    Start it as you start the job, such as through the same srun line. It exits with 1 if a finding can hang a job, and
    with 2 on bad input or a bad setting.
    """
    if overrides and (not config or any("=" not in override for override in overrides)):
        raise click.UsageError("name the config with --config FILE, and write each override as KEY=VALUE.")
    try:
        job = job_config.read(config, overrides) if config else None
        settings, watchdog = _settings_of(job or {})
        report = examine(libnccl, job, settings, how_armed() if hook.is_armed() else None, watchdog)
    except UnstallError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(CANNOT_CHECK)
    click.echo(json.dumps(report, indent=2) if as_json else as_text(report))
    sys.exit(0 if report["ok"] else 1)


def _settings_of(job: dict[str, Any]) -> tuple[Settings, Watchdog | None]:
    """What the variables and the config's keys choose. Raises for a bad one, as the job would."""
    section = job.get("unstall") or {}
    keys.check_keys(section)
    settings = Settings.choose(PATCHES, only=None, **keys.for_the_patches(section))
    if "orderly_exit" not in settings.switched_off:
        teardown_limit()
    if "watchdog" in settings.switched_off:
        return settings, None
    chosen = WatchSettings.choose(**(keys.for_the_watchdog(section, job.get("exp_manager") or {}) if job else {}))
    folder = chosen.report_dir or os.path.abspath("unstall_reports")  # a trainer's root folder is this one by default
    return settings, Watchdog(describe_action(chosen), describe_limits(chosen), folder)
