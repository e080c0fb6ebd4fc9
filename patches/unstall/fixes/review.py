"""`python -m unstall.fixes.review [--accept]`: show the bodies in this environment that nobody has reviewed."""

import json

import click

from unstall.engine.review import unreviewed_bodies
from unstall.fixes import PATCHES, reviewed


@click.command()
@click.option("--accept", is_flag=True, help="Record them. Do so only after reading each against its patch.")
def main(accept: bool) -> None:
    for body in unreviewed_bodies(PATCHES):
        click.echo(f"# {body.path} in {body.release}" + ("" if accept else f"\n{body.source}"))
        reviewed.BODIES.setdefault(body.path, {})[body.fingerprint] = body.release
    if accept:
        reviewed.FILE.write_text(json.dumps(dict(sorted(reviewed.BODIES.items())), indent=1) + "\n")


if __name__ == "__main__":
    main()
