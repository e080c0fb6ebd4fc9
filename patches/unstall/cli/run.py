import click

from unstall.api import check_environment
from unstall.startup.environment import run_with_hook
from unstall.trace import sync_trace


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--trace-syncs", is_flag=True, help="List the lines that wait for the GPU in a few steady steps.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(trace_syncs: bool, command: tuple[str, ...]) -> None:
    """Run COMMAND, and every Python process that it starts, with the patches on."""
    check_environment()
    run_with_hook(command, {sync_trace.SWITCH: "1"} if trace_syncs else {})
