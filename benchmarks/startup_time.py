"""What the start-up hook adds to `python -c pass`, after `unstall apply` and through the boot folder."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

import unstall

RUNS = 200
LIMIT_MS = 2.0


def make_python(folder: Path) -> Path:
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    compileall.compile_dir(shutil.copytree(Path(unstall.__file__).parent, site / "unstall"), quiet=1)  # as pip does
    return folder / "bin" / "python"


def milliseconds(python: Path, variables: dict[str, str]) -> float:
    start = time.perf_counter()
    subprocess.run([python, "-c", "pass"], env=variables, check=True)
    return (time.perf_counter() - start) * 1000


def main() -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        stock, applied = make_python(Path(folder, "stock")), make_python(Path(folder, "applied"))
        switch_on = "from unstall.startup.environment import install_hook; install_hook()"
        subprocess.run([applied, "-c", switch_on], env=variables, check=True)
        (boot,) = Path(folder, "stock").glob("lib/*/site-packages/unstall/startup/boot")
        routes = {"unstall apply": (applied, variables), "unstall run": (stock, variables | {"PYTHONPATH": str(boot)})}
        added = {
            name: statistics.median(milliseconds(*route) - milliseconds(stock, variables) for _ in range(RUNS))
            for name, route in routes.items()
        }
    for name, cost in added.items():
        print(f"{name}: {cost:+.2f} ms (median of {RUNS} interleaved pairs)")
    sys.exit(max(added.values()) > LIMIT_MS)


if __name__ == "__main__":
    main()
