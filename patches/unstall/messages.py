"""The one way in which unstall tells the user something while a job runs."""

import sys
from contextlib import suppress


def say(text: str) -> None:
    """Write `unstall: text` to standard error, in one write so that ranks do not interleave.

    Not through `logging` or `warnings`: a program may silence those, or turn a warning into an error.
    """
    with suppress(AttributeError, OSError, ValueError):  # the program has removed or closed the stream
        sys.stderr.write(f"unstall: {text}\n")
        sys.stderr.flush()


def warn(text: str) -> None:
    say(f"warning: {text}")
