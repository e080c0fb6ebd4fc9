import sys

import click

from unstall.errors import UnstallError
from unstall.startup.environment import hook_file, install_hook, is_installed


@click.command()
def apply() -> None:
    """Switch the patches on for every program that this Python environment runs."""
    if not is_installed():
        raise UnstallError(
            f"unstall is not installed for {sys.executable}, so its jobs would run as stock. Install it with "
            "`pip install /path/to/unstall`, or put `unstall run --` before your command, which needs no install."
        )
    change = f"Wrote {hook_file()}" if install_hook() else "Nothing changed"
    click.echo(f"The patches are on for {sys.executable}. {change}.\n`unstall status` shows which ones fit.")
