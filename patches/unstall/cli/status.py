import json

import click

from unstall.startup.survey import as_text, survey


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(as_json: bool) -> None:
    """Show whether the patches are on, what each does, and how it fits the installed libraries."""
    report = survey()
    click.echo(json.dumps(report, indent=2) if as_json else as_text(report))
