"""The manual's table of patches, made from their records: `python -m unstall.fixes.table`."""

from unstall.fixes import PATCHES


def markdown() -> str:
    rows = [("Patch", "Without it", "For", "Needs", "Can go when"), ("---",) * 5]
    for patch in PATCHES:
        library = f"{patch.library.packages[0]} `{patch.needed_in or patch.library.versions}`"
        needs = ", ".join(f"`{needed.name}`" for needed in patch.requires)
        rows.append((f"[`{patch.name}`]({patch.upstream})", patch.why, library, needs, patch.drop_when))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(markdown())
