"""The `nullgpu` command."""

import math
import os
import signal

import click

from nullgpu.activate import environment

_SECONDS = click.FloatRange(min=0)


@click.command(context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]})
@click.option("--devices", type=click.IntRange(1, 64), default=8, show_default=True, help="How many GPUs to emulate.")
@click.option("--values/--no-values", default=True, help="Compute large float tensors. Off is faster.")
@click.option("--kernel-time", type=_SECONDS, default=0.0, metavar="SECONDS", help="Device time for each kernel.")
@click.option(
    "--grace",
    type=_SECONDS,
    default=math.inf,
    metavar="SECONDS",
    help="Let a collective return, with its stream stuck, when a peer is this late.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def main(devices: int, values: bool, kernel_time: float, grace: float, command: tuple[str, ...]) -> None:
    """Run COMMAND, and every Python process that it starts, on emulated GPUs."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | environment(devices, values, kernel_time, grace))
    except OSError as error:
        raise click.ClickException(f"cannot run {command[0]!r}: {error.strerror}") from None
