import json
import sys
from pathlib import Path

import click

from unstall.doctor import job_config
from unstall.doctor.report import as_text, examine
from unstall.engine import Settings
from unstall.errors import UnstallError
from unstall.fixes import PATCHES
from unstall.startup.environment import how_armed

CANNOT_CHECK = 2


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--nccl", "libnccl", type=Path, metavar="LIB", help="Check this libnccl, not the one that torch loads.")
@click.option("--config", type=Path, metavar="FILE", help="Check this training config too, with any OVERRIDES.")
@click.argument("overrides", nargs=-1)
def doctor(as_json: bool, libnccl: Path | None, config: Path | None, overrides: tuple[str, ...]) -> None:
    """Look for the known causes of hangs. Exits with 1 if one can hang a job, and with 2 on bad input."""
    if overrides and (not config or any("=" not in override for override in overrides)):
        raise click.UsageError("name the config with --config FILE, and write each override as KEY=VALUE.")
    try:
        job = job_config.read(config, overrides) if config else None
        report = examine(libnccl, job, Settings.choose(PATCHES, (), None, 1), hooked=bool(how_armed()))
    except UnstallError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(CANNOT_CHECK)
    click.echo(json.dumps(report, indent=2) if as_json else as_text(report))
    sys.exit(0 if report["ok"] else 1)
