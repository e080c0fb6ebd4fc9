"""Does one InfiniBand connection of this libnccl survive its 2,147,483,648th send?

Exits with 0 if it does, 1 if it stalls, and 2 if the library cannot be probed.
"""

import sys
import tempfile
import time
from pathlib import Path

import click

from ib_connection import LIMIT, CannotProbe, Connection, build_fabric
from unstall.errors import UnstallError
from unstall.nccl import library

GOAL = 2**31 + 1000
QUICK_SENDS = 100_000


def probe(libnccl: Path, quick: bool) -> bool:
    version = library.load(libnccl).version
    with tempfile.TemporaryDirectory() as folder:
        connection = Connection(libnccl, build_fabric(Path(folder)))
    if quick:
        connection.age(LIMIT - QUICK_SENDS)
    method = f"aged to {connection.sends:,}" if quick else "full count"
    start = time.monotonic()
    survived = connection.send(GOAL - connection.sends)
    seconds = time.monotonic() - start
    outcome = "no stall" if survived else "STALLED with no error"
    print(f"NCCL {version}: {connection.sends:,} of {GOAL:,} sends, {outcome} ({method}, {seconds:.1f} s)")
    return survived


@click.command(help=__doc__)
@click.argument("libnccl", type=Path)
@click.option("--quick", is_flag=True, help="First move the connection's counters to just under the limit.")
def main(libnccl: Path, quick: bool) -> None:
    try:
        sys.exit(0 if probe(library.locate(libnccl), quick) else 1)
    except (CannotProbe, UnstallError) as error:
        print(f"cannot probe {libnccl}: {error}")
        sys.exit(2)


if __name__ == "__main__":
    main()
