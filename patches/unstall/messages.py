"""The one way in which unstall tells the user something while a job runs."""

import sys
from contextlib import suppress


def say(text: str, *, after_blank: bool = False) -> None:
    """Write `unstall: text` to standard error, in one write so that ranks do not interleave.

    Not through `logging` or `warnings`: a program may silence those, or turn a warning into an error.
    `after_blank` starts with a line break, to get clear of a progress bar.
    """
    start = "\n" if after_blank else ""
    with suppress(AttributeError, OSError, ValueError):  # the program has removed or closed the stream
        sys.stderr.write(f"{start}unstall: {text}\n")
        sys.stderr.flush()


def warn(text: str) -> None:
    say(f"warning: {text}")
