"""`python -m unstall.fixes.review [--accept]`: show the bodies in this environment that nobody has reviewed."""

import inspect
import json
from collections.abc import Iterator
from typing import Any

import click

from unstall import api
from unstall.engine import engine
from unstall.engine.binding import Slot
from unstall.engine.fingerprint import fingerprint
from unstall.engine.fit import loaded_version, version_misfit
from unstall.fixes import PATCHES, reviewed


def _unreviewed() -> Iterator[tuple[str, Any, str]]:
    for patch in PATCHES:
        for package, target in ((package, target) for package in patch.library.packages for target in patch.targets):
            try:
                function = Slot.find(target.path_in(package)).stock_function()
            except Exception:  # not installed, or gone: `unstall status` says which
                continue
            known = reviewed.BODIES.get(target.path, {})
            if (
                target.fingerprints is not None
                and not version_misfit(patch, package)
                and fingerprint(function) not in known
            ):
                yield target.path, function, f"{package} {loaded_version(package)}"


@click.command()
@click.option("--accept", is_flag=True, help="Record them. Do so only after reading each against its patch.")
def main(accept: bool) -> None:
    api.apply()
    engine.import_targets()
    for path, function, release in _unreviewed():
        click.echo(f"# {path} in {release}" + ("" if accept else f"\n{inspect.getsource(function)}"))
        reviewed.BODIES.setdefault(path, {})[fingerprint(function)] = release
    if accept:
        reviewed.FILE.write_text(json.dumps(dict(sorted(reviewed.BODIES.items())), indent=1) + "\n")


if __name__ == "__main__":
    main()
