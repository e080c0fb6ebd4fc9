import sys

import click

from unstall.startup.environment import hook_file, remove_hook


@click.command()
def revert() -> None:
    """Undo `unstall apply`."""
    change = f"Removed {hook_file()}" if remove_hook() else "Nothing changed"
    click.echo(f"{sys.executable} has no start-up hook of ours. {change}.")
