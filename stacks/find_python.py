"""`find_python.py UV VERSIONS [PYTHON]`: print the Python with which the Makefile builds a stack.

It must be one of VERSIONS, for which the stack's pins have wheels, and have its headers, since NeMo compiles a helper.
This file runs on whatever `python3` is, so it keeps to old syntax.
"""

import subprocess
import sys
from collections.abc import Iterator

PROBE = """\
import os, sys, sysconfig
print("%d.%d" % sys.version_info[:2], os.path.isfile(os.path.join(sysconfig.get_path("include"), "Python.h")))
"""


def output_of(*command: str) -> str:
    """Empty if the command fails."""
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except OSError:
        return ""
    return "" if result.returncode else result.stdout.strip()


def fits(python: str, versions: "list[str]") -> bool:
    return output_of(python, "-c", PROBE) in [f"{version} True" for version in versions]


def candidates(uv: str, versions: "list[str]") -> "Iterator[str]":
    find = (uv, "python", "find", "--no-project", "--system")
    yield "python3"
    for version in versions:
        yield output_of(*find, version)
    print(f"Found no Python {' or '.join(versions)} with headers. Asking uv to fetch {versions[0]}.", file=sys.stderr)
    subprocess.run([uv, "python", "install", "--no-bin", versions[0]], stdout=sys.stderr)
    yield output_of(*find, "--managed-python", versions[0])


def main(uv: str, listed: str, named: str = "") -> None:
    versions = listed.split()
    for python in [named] if named else candidates(uv, versions):
        if fits(python, versions):
            return print(python)
    problem = f"PYTHON={named} is not one" if named else "none was found or could be fetched"
    sys.exit(
        f"This stack needs Python {' or '.join(versions)} with its headers, and {problem}.\n"
        f"Install one, for example with `apt install python{versions[0]}-dev`, `dnf install python{versions[0]}-devel` "
        f"or `conda create -n unstall python={versions[0]}`.\nIf it is not on PATH, add PYTHON=/path/to/python to make."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
