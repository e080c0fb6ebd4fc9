"""`python -m unstall.fixes.table`: print the manual's tables of patches."""

from unstall.engine.table import tables_by_layer
from unstall.fixes import PATCHES


def markdown() -> str:
    return tables_by_layer(PATCHES)


if __name__ == "__main__":
    print(markdown())
