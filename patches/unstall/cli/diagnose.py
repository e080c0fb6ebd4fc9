import click

from unstall.diagnose import Report, gather


@click.command("diagnose")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON, with the evidence.")
def diagnose(paths: tuple[str, ...], as_json: bool) -> None:
    """Say why a job hung or ended, from the logs, stack dumps and flight-recorder dumps that it left.

    Each PATH is a file, a gzip file, a folder, or - for standard input.
    """
    report = Report.of(gather(paths, progress=True))
    click.echo(report.to_json() if as_json else report.to_text())
