import shlex
import sys
from pathlib import Path

import click
from packaging.version import Version

from unstall.cli import main
from unstall.nccl import install
from unstall.nccl.library import SONAME
from unstall.nccl.pin import VARIABLE, default_folder, named, switched_off_by
from unstall.startup.environment import how_armed


@click.group()
def nccl() -> None:
    """Put a fixed NCCL in place of the one that came with torch."""


@nccl.command()
@click.option("--from", "source", type=Path, help="A wheel, a libnccl or its folder. Needs no network.")
@click.option("--version", type=Version, help="The release to fetch, if not the recommended one.")
@click.option("--into", type=Path, metavar="FOLDER", help=f"Install there, for jobs that set {VARIABLE}=FOLDER.")
def pin(source: Path | None, version: Version | None, into: Path | None) -> None:
    """Install a fixed NCCL in a folder of its own, to be loaded before torch. No package changes."""
    if source and version:
        raise click.UsageError("give --from or --version, not both.")
    folder = into.expanduser().resolve() if into else default_folder()
    version, changed = install.install(folder, source, version)
    if not changed and not (folder / SONAME).exists():
        click.echo(f"torch's own NCCL, {version}, needs no pin. Nothing changed.")
        return
    if not changed:
        click.echo(f"NCCL is already at {version}, and {folder} holds a pin. Nothing changed.")
    else:
        click.echo(f"Installed NCCL {version} in {folder}. In a trial, torch loaded it.")
    if into:
        click.echo(f"Jobs get it only with: export {VARIABLE}={shlex.quote(str(folder))}")
    elif overruled := switched_off_by() or (named() and VARIABLE):
        click.echo(f"It is not in force while {overruled} is set.")
    if not how_armed():
        click.echo("It holds under `unstall run` and the training script. `unstall apply` extends it to every program.")
    click.echo("`unstall doctor` shows the NCCL that jobs load, and whether a net plugin could undo the fix.")


@nccl.command()
def unpin() -> None:
    """Undo `unstall nccl pin`."""
    change = f"Removed {default_folder() / SONAME}" if install.remove(default_folder()) else "Nothing changed"
    click.echo(f"{sys.executable} has no pin of its own. {change}.")
    if named() and not switched_off_by():
        click.echo(f"{VARIABLE} still names one. Unset it.")


if __name__ == "__main__":  # a bare checkout has no `unstall` command
    main(["nccl", *sys.argv[1:]])
