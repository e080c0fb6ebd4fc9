import os
import sys

import click

from unstall.startup.environment import is_installed, run_with_hook


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def train(arguments: tuple[str, ...]) -> None:
    """Pretrain a GPT. Takes the arguments of NeMo's script."""
    # A process of its own, because Hydra reads sys.argv and Lightning runs it again for each rank.
    command = (sys.executable, "-m", "unstall.train", *arguments)
    if not is_installed():
        run_with_hook(command, {})  # the hook makes the package importable
    os.execv(sys.executable, command)
