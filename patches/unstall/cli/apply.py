import sys

import click

from unstall.startup.environment import hook_file, install_hook


@click.command()
def apply() -> None:
    """Switch the patches on for every program that this Python environment runs."""
    change = f"Wrote {hook_file()}" if install_hook() else "Nothing changed"
    click.echo(f"The patches are on for {sys.executable}. {change}.\n`unstall status` shows which ones fit.")
