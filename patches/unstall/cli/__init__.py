"""The `unstall` command. Each module here holds one subcommand, under the module's own name."""

import importlib
import pkgutil
from typing import Any

import click

from unstall import __version__
from unstall.errors import UnstallError

HELP_FLAGS = {"help_option_names": ["-h", "--help"]}


class _Commands(click.Group):
    """Imports only the subcommand that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(m.name.replace("_", "-") for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        name = cmd_name.replace("-", "_")
        return getattr(importlib.import_module(f"{__name__}.{name}"), name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UnstallError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings=HELP_FLAGS)
@click.version_option(__version__)
def main() -> None:
    """Keep long NeMo and Lightning training jobs moving."""
