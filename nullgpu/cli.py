"""The `nullgpu` command."""

import math
import os
from pathlib import Path

import click

_SECONDS = click.FloatRange(min=0)


@click.command(context_settings={"allow_interspersed_args": False})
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
    search_path = [str(Path(__file__).parent / "boot"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "NULLGPU_DEVICES": str(devices),
        "NULLGPU_VALUES": str(int(values)),
        "NULLGPU_KERNEL_TIME": str(kernel_time),
        "NULLGPU_GRACE": str(grace),
        "NULLGPU_JOB_PID": str(os.getpid()),  # COMMAND takes over this process
        "PYTORCH_JIT": "0",  # TorchScript's fused kernels bypass the dispatcher, where values are computed
        "USE_PYTORCH_KERNEL_CACHE": "0",  # keep kernels built for our fake device out of the user's cache
    }
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise click.ClickException(f"cannot run {command[0]!r}: {error.strerror}") from None
