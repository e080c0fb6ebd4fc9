"""The `unstall` command with nothing installed and no variable set: `python /path/to/patches/unstall ARGUMENTS`."""

import os
import sys

if not __package__:  # Python has put this folder on the path, where its modules would hide others
    sys.path[0] = os.path.dirname(os.path.abspath(sys.path[0]))

from unstall.cli import main

main(prog_name="unstall")
