"""The `unstall` command."""

import click

from unstall.cli.prepare_data import prepare_data
from unstall.cli.train import train


@click.group(commands=[train, prepare_data])
@click.version_option(package_name="unstall")
def main() -> None:
    """Keep long NeMo and Lightning training jobs moving."""
